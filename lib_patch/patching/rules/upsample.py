"""Upsamplers that double a picture and then convolve it, without building the doubled picture.

A card convolves the small picture with four filters. A CPU's Winograd kernel multiplies less, and reads pixels twice.
"""

from typing import Any

from torch import Tensor
from torch.nn import functional

from ...ops.dispatch import is_recorded
from ...ops.upsample import UPSAMPLE, double_and_convolve
from ...runtime import torch_compat
from .. import edits, known
from ..stand_in import Interception, Steps
from . import layers

FEW_PIXELS = 1024
"""With fewer in the batch, making the four filters moves more bytes than they save."""

FORMULAS = {
    **{"bfec3e8d6924a5dd": "UNet", "05cfcd93a92b552a": "UNet", "4c98bdfb42176755": "UNet", "a2846e970e9ab6b9": "UNet"},
    **{"a87f6bc2f3fb5ce5": "VAE", "e6fbd8a8347a2f30": "VAE"},
}
DIFFUSERS_FORMULAS = {
    **{"24a7b9f90d097f14": "0.27 to 0.30", "8d326fb4c661a5ec": "0.31"},
    **{"7bc04856df04fb57": "0.32 to 0.42", "c1f11aed76c565c3": "0.43"},
}
_BORDERS = {(): 1, ((1, 1, 1, 1),): 0}  # what the convolution must pad by, after these steps of its forward


def run(conv: Any, x: Tensor) -> Tensor:
    """`conv` of `x` doubled. That is built only if the convolution's forward wants more than to convolve it."""
    return _Doubling.run(conv.forward, layers.enter(conv, x), None)[0]


class _Doubling(Interception):
    def fused(self, function: Any, steps: Steps, *args: Any, **kwargs: Any) -> Tensor | None:
        if function is not torch_compat.CONV2D or len(args) != 6 or steps not in _BORDERS or is_recorded(*args[:2]):
            return None
        weight, bias, *geometry = args
        pairs, padding = [(n, n) if isinstance(n, int) else tuple(n) for n in geometry], _BORDERS[steps]
        if weight.shape[1:] != (self.x.shape[1], 3, 3) or pairs != [(1, 1), (padding, padding), (1, 1), (1, 1)]:
            return None
        return double_and_convolve(self.after(steps, self.x), weight, bias, padding)

    def make_input(self) -> Tensor:
        return functional.interpolate(self.x, scale_factor=2.0)


def _try(conv: Any, stock: Any, x: Tensor, size: Any) -> Any:
    suits = (
        edits.may_fuse(x)
        and isinstance(conv, layers.Conv2d)
        and x.dim() == 4
        and x.shape[1] == conv.in_channels
        and (size is None or tuple(size)[-2:] == (2 * x.shape[2], 2 * x.shape[3]))
        and torch_compat.is_unwatched(conv)
        and known.uses_torchs(stock, "interpolate")
    )
    if suits and UPSAMPLE.suits(x):
        return run(conv, x) if x.numel() >= FEW_PIXELS * x.shape[1] else NotImplemented
    return layers.run_doubled(conv, x) if suits and layers.gains(conv, x) else NotImplemented


def _forward(module: Any, stock: Any, x: Tensor, output_shape: Any = None) -> Any:
    convolves = module.use_conv if FORMULAS[known.formula(stock) or ""] == "UNet" else module.with_conv
    return _try(module.conv, stock, x, output_shape) if convolves else NotImplemented


def _diffusers_forward(
    module: Any, stock: Any, hidden_states: Tensor, output_size: Any = None, *args: Any, **kwargs: Any
) -> Any:
    is_usual = module.use_conv and module.interpolate and module.norm is None and not module.use_conv_transpose
    if args or kwargs or not is_usual or isinstance(output_size, int):
        return NotImplemented
    return _try(module.conv if module.name == "conv" else module.Conv2d_0, stock, hidden_states, output_size)


def _wanted(_: Any, options: edits.Options) -> bool:
    return options.fuse and options.channels_last and options.backend != "naive"


RULES = (
    edits.override("upsampler", "Upsample.forward", FORMULAS, _forward, _wanted),
    edits.override("diffusers upsampler", "Upsample2D.forward", DIFFUSERS_FORMULAS, _diffusers_forward, _wanted),
)
