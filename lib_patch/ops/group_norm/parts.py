"""Normalise one sample that is held in parts, such as row strips, by the *moments* of the whole.

The moments are each group's count, mean and variance. This file's `measure`, `condensed` and `normaliser` take any
layout on any device. cpu.py and cuda.py have the same three functions, for parts that are dense and channels-last.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ...runtime.operands import widened

Normalise = Callable[[Tensor, Tensor], object]
"""A function that writes its first argument, normalised, into its second."""
CHUNK = 2**22
"""This many elements are widened to float32 at once, or a sixteenth of the part if that is more."""


def measure(x: Tensor, channel_add: Tensor | None, num_groups: int) -> Tensor:
    """Return the part's moments, in the form that the same module's `normaliser` reads."""
    moments = []
    for chunk in _chunks(x):
        h = chunk.to(widened(x.dtype), memory_format=torch.contiguous_format, copy=True)
        h = h if channel_add is None else h.add_(channel_add[:, None, None])
        variance, mean = torch.var_mean(h.view(num_groups, -1), 1, correction=0)
        moments.append(torch.stack([torch.full_like(mean, h.numel() // num_groups), mean, variance]))
        del h
    return moments[0] if len(moments) == 1 else merged(moments)


def condensed(moments: list[Tensor]) -> list[Tensor]:
    """Return the same moments in a form that stays small however many parts there are, as these already do."""
    return moments


def normaliser(
    moments: list[Tensor],
    like: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    channel_add: Tensor | None,
    num_groups: int,
    eps: float,
    silu: bool,
) -> Normalise:
    """Return a function that normalises a part by the moments of all parts. `like` is any of the parts."""
    mean, variance = (value.repeat_interleave(like.shape[1] // num_groups) for value in merged(moments)[1:])
    centre = (mean if channel_add is None else mean - channel_add)[:, None, None]
    scale = torch.rsqrt(variance + 0 * variance + eps)  # an overflow must show as NaN
    scale, shift = (
        (scale if weight is None else weight * scale)[:, None, None],
        0 if bias is None else bias[:, None, None],
    )

    def normalise(x: Tensor, y: Tensor) -> None:
        for source, target in zip(_chunks(x), _chunks(y), strict=True):
            h = (source - centre).mul_(scale).add_(shift)
            target.copy_(functional.silu(h, inplace=True) if silu else h)
            del h

    return normalise


def merged(moments: list[Tensor]) -> Tensor:
    """Return each group's count, mean and variance over all parts."""
    counts, means, variances = torch.stack(moments, 1)
    shares = counts / counts.sum(0)
    mean = (shares * means).sum(0)
    return torch.stack([counts.sum(0), mean, (shares * (variances + (means - mean).square())).sum(0)])


def workspace(elements: int) -> int:
    """Return the bytes that these functions take besides a part of that size."""
    return 4 * min(elements, max(CHUNK, elements // 16))


def _chunks(x: Tensor) -> tuple[Tensor, ...]:
    return x.split(max(CHUNK // (x.shape[1] * x.shape[3]), x.shape[2] // 16, 1), 2)
