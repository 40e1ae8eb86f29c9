"""Convolve a strip in pieces of a few fixed shapes. MIOpen and cuDNN tune or plan anew for each shape they meet."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

WIDTHS = (1024, 256, 64)
"""The widths that a piece of the result may have. Each convolution therefore has three shapes for all pictures."""


class Axis(NamedTuple):
    """How a convolution reads one axis. With `doubles`, each position of its window gives two results."""

    stride: int
    padding: int
    span: int
    doubles: bool

    def origin(self, first: int) -> int:
        """Return the place in the input, or outside it, at which the window of that result begins."""
        return first // (1 + self.doubles) * self.stride - self.padding

    def length(self, results: int) -> int:
        return (results // (1 + self.doubles) - 1) * self.stride + self.span


def across(width: int) -> Iterator[tuple[int, int]]:
    """Yield each piece's first column and width. Any but the narrowest piece is at least three quarters full."""
    first = 0
    while first < width:
        size = next((size for size in WIDTHS if 3 * size < 4 * (width - first)), WIDTHS[-1])
        yield first, size
        first += size


def fill(
    y: Tensor,
    start: int,
    rows: int,
    strips: list[Tensor],
    low: int,
    axes: list[Axis],
    layout: torch.memory_format,
    convolve: Callable[[Tensor], Tensor],
) -> Tensor:
    """Fill `y`, which is the result from its row `start`, from strips that are the input from its row `low`.

    `convolve` adds no padding, and makes `rows` rows. Pieces of one shape share a buffer.
    """
    (vertical, horizontal), buffers = axes, {}
    for top in range(-(start % 2) * vertical.doubles, y.shape[2], rows):
        for left, width in across(y.shape[3]):
            if width not in buffers:
                shape = *strips[0].shape[:2], vertical.length(rows), horizontal.length(width)
                buffers[width] = torch.empty(shape, dtype=y.dtype, device=y.device, memory_format=layout)
            _gather(buffers[width], strips, low - vertical.origin(start + top), -horizontal.origin(left))
            _paste(y, convolve(buffers[width]), top, left)
    return y


def _gather(buffer: Tensor, strips: list[Tensor], top: int, left: int) -> None:
    """Paste the strips into the buffer, from `top` and `left` on, and fill the rest with zeros.

    Some algorithms mix in even what lies outside a result's window.
    """
    bottom = top
    for strip in strips:
        _paste(buffer, strip, bottom, left)
        bottom += strip.shape[2]
    for axis, first, last in ((2, top, bottom), (3, left, left + strips[0].shape[3])):
        size = buffer.shape[axis]
        for start, stop in ((0, min(first, size)), (max(last, 0), size)):
            if start < stop:
                buffer.narrow(axis, start, stop - start).zero_()


def _paste(target: Tensor, source: Tensor, top: int, left: int) -> None:
    """Copy as much of `source` as lies on `target`, with its corner at that place."""
    (y, x), (rows, columns) = (max(top, 0), max(left, 0)), source.shape[2:]
    bottom, right = min(top + rows, target.shape[2]), min(left + columns, target.shape[3])
    if y < bottom and x < right:
        target[:, :, y:bottom, x:right].copy_(source[:, :, y - top : bottom - top, x - left : right - left])
