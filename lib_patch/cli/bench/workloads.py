"""Build Stable Diffusion's models on seeded weights, as the WebUI runs them with its SDP attention."""

import contextlib
import functools
import io
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...patching import known
from ...runtime.undo import UndoLog
from . import libraries

Workload = tuple[nn.Module, tuple[Tensor, ...]]

_UNET = {"in_channels": 4, "out_channels": 4, "model_channels": 320, "num_res_blocks": 2}
_UNET_ATTENTION = {"use_spatial_transformer": True, "legacy": False}
_SD15 = {"image_size": 32, "channel_mult": (1, 2, 4, 4), "attention_resolutions": (4, 2, 1), "num_heads": 8}
_SDXL = {"channel_mult": (1, 2, 4), "attention_resolutions": (4, 2), "num_head_channels": 64}
_SDXL_EXTRAS = {"use_linear_in_transformer": True, "num_classes": "sequential", "adm_in_channels": 2816}
_VAE = {"ch_mult": (1, 2, 4, 4), "attn_resolutions": (), "resolution": 256, "in_channels": 3, "out_ch": 3}
_TINY_UNET = {"model_channels": 32, "num_res_blocks": 1}


def _sd15(tiny: bool, side: int = 64) -> Workload:
    sizes = {**_UNET, **_UNET_ATTENTION, **_SD15, **(_TINY_UNET if tiny else {}), "context_dim": 768}
    model = libraries.load("ldm", "diffusionmodules.openaimodel").UNetModel(**sizes)
    return model, _step(16 if tiny else side, 768)


def _sdxl(tiny: bool) -> Workload:
    sizes = {**_UNET, **_UNET_ATTENTION, **_SDXL, **_SDXL_EXTRAS, **(_TINY_UNET if tiny else {}), "context_dim": 2048}
    depths = [1, 1, 1] if tiny else [1, 2, 10]
    model = libraries.load("sgm", "diffusionmodules.openaimodel").UNetModel(**sizes, transformer_depth=depths)
    return model, (*_step(16 if tiny else 128, 2048), torch.randn(2, 2816))


def _step(side: int, context_width: int) -> tuple[Tensor, ...]:
    """Return a UNet's inputs for one picture with classifier-free guidance."""
    return torch.randn(2, 4, side, side), torch.full((2,), 500.0), torch.randn(2, 77, context_width)


def _decoder(tiny: bool, side: int) -> Workload:
    sizes = {**_VAE, "ch": 32 if tiny else 128, "num_res_blocks": 1 if tiny else 2, "z_channels": 4}
    side = max(side // 32, 2) if tiny else side
    return libraries.load("ldm", "diffusionmodules.model").Decoder(**sizes), (torch.randn(1, 4, side, side),)


def _esrgan(tiny: bool) -> Workload:
    model = libraries.esrgan()(num_blocks=1 if tiny else 23)
    return model, (torch.rand(1, 3, 8, 8) if tiny else torch.rand(1, 3, 128, 128),)


WORKLOADS: dict[str, Callable[[bool], Workload]] = {
    "SD 1.5 UNet step, 512 px": _sd15,
    "SDXL UNet step, 1024 px": _sdxl,
    "VAE decode, 512 px": functools.partial(_decoder, side=64),
    "VAE decode, 1024 px": functools.partial(_decoder, side=128),
}
IN_HALF: dict[str, Callable[[bool], Workload]] = {"VAE decode, 64 px": functools.partial(_decoder, side=8)}
CPU_WORKLOADS: dict[str, Callable[[bool], Workload]] = {
    "SD 1.5 UNet step, 256 px": functools.partial(_sd15, side=32),
    "VAE decode, 256 px": functools.partial(_decoder, side=32),
    "ESRGAN, 128 px": _esrgan,
    **IN_HALF,
}


def build(name: str, tiny: bool, device: torch.device, dtype: torch.dtype, log: UndoLog) -> Workload:
    """Return the named model and its inputs. Changes to the library's classes go into `log`."""
    torch.manual_seed(0)
    with device, contextlib.redirect_stdout(io.StringIO()):  # ldm narrates
        model: Any
        model, inputs = (WORKLOADS | CPU_WORKLOADS)[name](tiny)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.reset_parameters()  # some start as zeros, which hide mistakes and multiply faster
        if hasattr(layer, "checkpoint"):
            layer.checkpoint = False
    if hasattr(model, "time_embed"):
        model.dtype = dtype
        model.time_embed.register_forward_pre_hook(lambda _, embedding: embedding[0].to(dtype))
    if type(model).__module__.startswith("ldm."):  # sgm uses SDP attention by itself
        speed_up_ldm(log)
    return model.eval().requires_grad_(False).to(dtype), tuple(tensor.to(dtype) for tensor in inputs)


def speed_up_ldm(log: UndoLog) -> None:
    """Replace ldm's slow attention, SiLU and copies, as the WebUI does. Racing those would flatter us."""
    attention, vae = libraries.load("ldm", "attention"), libraries.load("ldm", "diffusionmodules.model")
    log.replace(attention.CrossAttention, "forward", cross_attention)
    known.vouch(_transformer, attention.SpatialTransformer.forward)
    log.replace(attention.SpatialTransformer, "forward", _transformer)
    log.replace(vae.AttnBlock, "forward", _pixel_attention)
    log.replace(vae, "nonlinearity", functional.silu)


def cross_attention(self: Any, x: Tensor, context: Tensor | None = None) -> Tensor:
    source = x if context is None else context
    projections = self.to_q(x), self.to_k(source), self.to_v(source)
    q, k, v = (tokens.unflatten(2, (self.heads, -1)).transpose(1, 2) for tokens in projections)
    return self.to_out(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def _transformer(self: Any, x: Tensor, context: Tensor) -> Tensor:
    tokens = self.proj_in(self.norm(x)).flatten(2).mT
    for block in self.transformer_blocks:
        tokens = block(tokens, context=context)
    return self.proj_out(tokens.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)) + x


def _pixel_attention(self: Any, x: Tensor) -> Tensor:
    normed = self.norm(x)
    q, k, v = (layer(normed).flatten(2).mT.contiguous() for layer in (self.q, self.k, self.v))
    attended = functional.scaled_dot_product_attention(q, k, v)
    return x + self.proj_out(attended.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2))
