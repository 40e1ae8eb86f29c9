"""upfirdn2d in plain torch operations."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...runtime import layout
from ...runtime.operands import widened
from ..dispatch import without_autocast
from .axis import Axis

_MOST_STUFFING = 4  # beyond this factor, gathering costs less than convolving zeros


def naive(x: Tensor, kernel: Tensor, vertical: Axis, horizontal: Axis) -> Tensor:
    """Compute upfirdn2d by its definition, in float32 or better."""
    samples, channels, height, width = x.shape
    h = x.to(widened(x.dtype)).reshape(samples * channels, 1, height, 1, width, 1)
    h = functional.pad(h, (0, horizontal.up - 1, 0, 0, 0, vertical.up - 1)).flatten(4).flatten(2, 3)
    pads = (horizontal.before, horizontal.after, vertical.before, vertical.after)
    h = functional.pad(functional.pad(h, [max(pad, 0) for pad in pads]), [min(pad, 0) for pad in pads])
    flipped = kernel.to(h.dtype).flip(tuple(range(kernel.dim())))
    with without_autocast(x):
        for weights in (flipped[None, :], flipped[:, None]) if kernel.dim() == 1 else (flipped,):
            h = functional.conv2d(h, weights[None, None])
    h = h[:, :, :: vertical.down, :: horizontal.down]
    return layout.match(h.to(x.dtype).reshape(samples, channels, vertical.out, horizontal.out), x)


def fastest(x: Tensor, kernel: Tensor, vertical: Axis, horizontal: Axis) -> Tensor:
    factor = max(vertical.up, vertical.down, horizontal.up, horizontal.down)
    return (gathering if factor > _MOST_STUFFING and x.numel() else naive)(x, kernel, vertical, horizontal)


def gathering(x: Tensor, kernel: Tensor, vertical: Axis, horizontal: Axis) -> Tensor:
    """Compute upfirdn2d by visiting only the real pixels, since `resample` has factors in the thousands."""
    h = functional.pad(x.to(widened(x.dtype)), (0, 1, 0, 1))  # a zero pixel, for what lies outside
    flipped = kernel.to(h.dtype).flip(tuple(range(kernel.dim())))
    flipped = functional.pad(torch.outer(flipped, flipped) if kernel.dim() == 1 else flipped, (0, 1, 0, 1))
    total: Any = 0
    for rows, taps_y in _reads(vertical, x.device):
        band = h.index_select(2, rows)
        for columns, taps_x in _reads(horizontal, x.device):
            total = total + band.index_select(3, columns) * flipped[taps_y[:, None], taps_x]
    return layout.match(total.to(x.dtype), x)


def _reads(axis: Axis, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """Return every output's input and tap, for each step of the reach. An index past the last stands for none."""
    inputs, taps = axis.first(torch.arange(axis.out, device=device))
    steps = torch.arange(axis.reach, device=device)[:, None]
    inputs, taps = inputs + steps, (taps + steps * axis.up).clamp(max=axis.taps)
    unused = (inputs < 0) | (inputs >= axis.size) | (taps == axis.taps)
    return list(zip(inputs.masked_fill(unused, axis.size), taps, strict=True))
