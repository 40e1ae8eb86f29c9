"""Run a stage on one picture that is held as a queue of row strips, each freed as it is used.

A norm takes the moments of all strips, and a convolution borrows a row from each neighbour, so the result is the whole
picture's. Nothing is computed twice. Strips are dense and channels-last, so that any of their rows are dense too.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .arithmetic import Arithmetic, Conv, Norm

Strips = deque[Tensor]


def split(x: Tensor, count: int, multiple: int) -> Strips:
    """Each strip but the last has a `multiple` of rows, so that it can be halved by itself."""
    rows = -(-x.shape[2] // (count * multiple)) * multiple
    return deque(strip.clone(memory_format=torch.channels_last) for strip in x.split(rows, 2))


def join(strips: Strips) -> Tensor:
    x = torch.cat(list(strips), 2)
    strips.clear()
    return x


def first(how: Arithmetic, strips: Strips, layer: Any) -> Strips:
    conv = Conv(how, layer, how.scale)
    return _each(lambda x: conv(x, True), _with_halos(strips, conv, lambda x, y: torch.mul(x, how.scale, out=y)))


def block(how: Arithmetic, strips: Strips, norm1: Any, conv1: Any, norm2: Any, conv2: Any, shortcut: Any) -> Strips:
    inner, outer = Conv(how, conv1), Conv(how, conv2, how.scale, scales_input=True)
    skip, skipped = shortcut and Conv(how, shortcut, how.scale), deque[Tensor]()

    def keep(x: Tensor) -> None:
        skipped.append(skip.without_bias(x) if skip else x)

    normed = _with_halos(strips, inner, Norm(how, norm1, how.scale).over(strips), keep)
    h = _each(lambda x: inner.without_bias(x, True), normed)
    normed = _with_halos(h, outer, Norm(how, norm2, 1).over(h, inner.left_out))
    return _each(lambda x: outer.plus(x, skipped.popleft(), skip and skip.left_out, True), normed)


def double(how: Arithmetic, strips: Strips, layer: Any) -> Strips:
    conv = Conv(how, layer, how.scale)
    return _each(lambda x: conv.doubled(x, True), _with_halos(strips, conv, _copy))


def halve(how: Arithmetic, strips: Strips, layer: Any) -> Strips:
    """It pads only below and on the right. A last strip of one row is the halo of the one before, and gives no row."""
    conv = Conv(how, layer, how.scale)
    padded = (functional.pad(x[:, :, 1:], (0, 1)) for x in _with_halos(strips, conv, _copy) if x.shape[2] > 3)
    return _each(conv, padded)


def last(how: Arithmetic, strips: Strips, norm: Any, layer: Any) -> Strips:
    conv = Conv(how, layer)
    return _each(lambda x: conv(x, True), _with_halos(strips, conv, Norm(how, norm, how.scale).over(strips)))


def _each(function: Callable[[Tensor], Tensor], strips: Iterator[Tensor]) -> Strips:
    return deque(y.contiguous(memory_format=torch.channels_last) for y in map(function, strips))


def _copy(x: Tensor, y: Tensor) -> None:
    y.copy_(x)


def _with_halos(
    strips: Strips, conv: Conv, write: Callable[[Tensor, Tensor], Any], keep: Any = None
) -> Iterator[Tensor]:
    """Empty the queue. Yield what `write` makes of each strip, between what it makes of the rows above and below.

    Beyond the picture's edge lies the convolution's padding: zeros, or with Tiling the other edge.
    """
    top, bottom = (strips[0][:, :, :1].clone(), strips[-1][:, :, -1:].clone()) if conv.wraps else (None, None)
    above = bottom

    def take() -> Tensor:  # a function, so that no strip stays alive in this generator
        nonlocal above
        x = strips.popleft()
        y = torch.empty(
            (1, x.shape[1], x.shape[2] + 2, x.shape[3]),
            dtype=x.dtype,
            device=x.device,
            memory_format=torch.channels_last,
        )
        write(x, y[:, :, 1:-1])
        for row, halo in ((above, y[:, :, :1]), (strips[0][:, :, :1] if strips else top, y[:, :, -1:])):
            halo.zero_() if row is None else write(row, halo)
        above = x[:, :, -1:].clone()
        if keep:
            keep(x)
        return y

    while strips:
        yield take()
