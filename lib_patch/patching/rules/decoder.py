"""The VAE's last norm takes in its SiLU. The decoder's own code runs up to there, as it does for `give_pre_end`."""

from typing import Any

import torch
from torch import Tensor

from .. import edits, known
from .norm import is_silu_function, norm_silu


def _forward(decoder: Any, stock: Any, z: Tensor, **kwargs: Any) -> Any:
    if (
        kwargs
        or decoder.give_pre_end
        or not (edits.may_fuse(z) and is_silu_function(known.globals_of(stock)["nonlinearity"]))
    ):
        return NotImplemented
    twin: Any = object.__new__(type(decoder))  # a live preview may be in the decoder itself, on another thread
    vars(twin).update(vars(decoder), give_pre_end=True)
    h = norm_silu(decoder.norm_out, stock(twin, z))
    if "last_z_shape" in vars(twin):
        decoder.last_z_shape = twin.last_z_shape
    h = decoder.conv_out(h)
    return torch.tanh(h) if decoder.tanh_out else h


RULE = edits.override(
    "VAE decoder", "Decoder.forward", known.of("VAE decoder"), _forward, lambda _, options: options.fuse
)
