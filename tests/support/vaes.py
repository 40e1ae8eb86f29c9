"""Small seeded VAEs, and what other people's code does to them."""

import copy
import functools

import accelerate
import peft
import torch
from diffusers import AutoencoderKL
from torch import nn

from . import models

LEVEL = 2 / 255


def blocks(widths):
    return {
        "down_block_types": ("DownEncoderBlock2D",) * len(widths),
        "up_block_types": ("UpDecoderBlock2D",) * len(widths),
    }


@functools.cache
def _seeded(widths):
    torch.manual_seed(0)
    return models.seeded(
        AutoencoderKL(block_out_channels=[32 * n for n in widths], layers_per_block=1, **blocks(widths))
    )


def in_diffusers(widths=(1, 2), overflows=False):
    vae = copy.deepcopy(_seeded(widths))
    if overflows:
        vae.load_state_dict(models.overflowing(vae.state_dict(), "mid_block.resnets.0"))
    return vae


def _hooked(vae, hook):
    for layer in vae.modules():
        layer.register_forward_hook(hook)


def _read(layer, inputs, output):
    if torch.is_tensor(output):
        layer.mean = output.float().mean().item()


def _with_adapters(vae):
    """They stay in float32 under a half model, as PEFT likes them."""
    targets = ["conv1", "conv2", "conv_shortcut", "conv", "to_q", "to_k", "to_v", "to_out.0"]
    torch.manual_seed(0)
    peft.inject_adapter_in_model(peft.LoraConfig(r=4, lora_alpha=2, target_modules=targets), vae)
    for name, parameter in vae.named_parameters():
        if "lora_" in name:
            parameter.data = (torch.randn(parameter.shape) * 0.02).half().float().to(parameter.device)
    vae.eval()


def _subclassed(vae):
    def unseen(cls):
        return type(f"Unseen{cls.__name__}", (cls,), {"forward": lambda *args, **kwargs: cls.forward(*args, **kwargs)})

    for layer in vae.modules():
        if not isinstance(layer, nn.ModuleList):
            layer.__class__ = unseen(type(layer))


CHANGES = {
    "none": lambda vae: None,
    "a hook on one layer": lambda vae: [
        _hooked(part.mid_block.resnets[0].conv2, _read) for part in vae.children() if hasattr(part, "mid_block")
    ],
    "an idle hook on every layer": lambda vae: _hooked(vae, lambda *_: None),
    "a hook that reads every layer": lambda vae: _hooked(vae, _read),
    "PEFT's adapters": _with_adapters,
    "sequential offload": lambda vae: accelerate.cpu_offload(vae, vae.device),
    "fused QKV": lambda vae: vae.fuse_qkv_projections(),
    "unseen subclasses": _subclassed,
}


def rescaled(vae, factor):
    """Return a copy of diffusers' VAE that computes the same function, with its residual stream times `factor`."""
    vae = copy.deepcopy(vae)
    for name, layer in vae.named_modules():
        if name.endswith(("norm1", "group_norm", "conv_norm_out")):
            layer.eps *= factor**2
        if name.endswith(("conv_in", "conv2", "to_out.0")):
            layer.weight.data *= factor
        if name.endswith(("conv_in", "conv2", "to_out.0", "conv_shortcut", "samplers.0.conv")):
            layer.bias.data *= factor
    return vae


def with_fp16_rounding(model):
    """Return a float32 copy that rounds as stock does in fp16 on a card, which a CPU would take minutes for."""
    model = copy.deepcopy(model).half().float()
    for layer in model.modules():
        if not [*layer.children()] or type(layer).__name__ in ("ResnetBlock2D", "Attention"):
            layer.register_forward_hook(lambda _, __, y: y.half().float())
    return model
