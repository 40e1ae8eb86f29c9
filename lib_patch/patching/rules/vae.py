"""Hand a whole encoder or decoder to the runner in `vae/`. Where that declines, its blocks keep their own rules."""

from typing import Any

import torch
from torch import Tensor

from .. import edits, known
from ..vae import runner, stages
from .norm import is_silu_function, norm_silu


def _encode(encoder: Any, stock: Any, x: Tensor) -> Any:
    return runner.run(encoder, stock, x)


def _decode(decoder: Any, stock: Any, z: Tensor, **kwargs: Any) -> Any:
    if kwargs:
        return NotImplemented
    y = runner.run(decoder, stock, z)
    if y is NotImplemented:
        return _with_last_norm_fused(decoder, stock, z)
    if known.of("VAE decoder")[known.formula(stock)].host in known.LIBRARIES:
        decoder.last_z_shape = z.shape
    return y


def _with_last_norm_fused(decoder: Any, stock: Any, z: Tensor) -> Any:
    """The decoder's own code runs up to that norm, as it does for `give_pre_end`."""
    if decoder.give_pre_end or not (edits.may_fuse(z) and is_silu_function(known.globals_of(stock)["nonlinearity"])):
        return NotImplemented
    twin: Any = object.__new__(type(decoder))  # a live preview may be in the decoder itself, on another thread
    vars(twin).update(vars(decoder), give_pre_end=True)
    h = norm_silu(decoder.norm_out, stock(twin, z))
    if "last_z_shape" in vars(twin):
        decoder.last_z_shape = twin.last_z_shape
    h = decoder.conv_out(h)
    return torch.tanh(h) if decoder.tanh_out else h


def _in_diffusers(model: Any, stock: Any, sample: Tensor, latent_embeds: Any = None) -> Any:
    return runner.run(model, stock, sample) if latent_embeds is None else NotImplemented


def _obstacle(model: Any, stock: Any) -> str | None:
    try:
        stages.of(model, stock)
    except stages.Declined as reason:
        return str(reason)
    return None


RULES = tuple(
    edits.override(name, method, known.of(name), forward, lambda _, options: options.fuse, obstacle=_obstacle)
    for name, method, forward in (
        ("VAE encoder", "Encoder.forward", _encode),
        ("VAE decoder", "Decoder.forward", _decode),
        ("diffusers encoder", "Encoder.forward", _in_diffusers),
        ("diffusers decoder", "Decoder.forward", _in_diffusers),
    )
)
