"""Group norm of one sample that is held in parts, such as row strips, with the moments of the whole.

A part is a dense channels-last tensor of one sample. Each kernel module has the two functions that stand first here.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...runtime.operands import widened

Normalise = Callable[[Tensor, Tensor], Any]
"""Writes its first argument, normalised, into its second."""


def measure(x: Tensor, channel_add: Any, num_groups: int) -> Tensor:
    """The part's moments, in a form that the same module's `normaliser` reads. Here: count, mean and variance."""
    h = x.to(widened(x.dtype)) if channel_add is None else x + channel_add.to(widened(x.dtype))[:, None, None]
    variance, mean = torch.var_mean(h.reshape(num_groups, -1), 1, correction=0)
    return torch.stack([torch.full_like(mean, h.numel() // num_groups), mean, variance])


def normaliser(
    moments: list[Tensor],
    like: Tensor,
    weight: Any,
    bias: Any,
    channel_add: Any,
    num_groups: int,
    eps: float,
    silu: bool,
) -> Normalise:
    """`like` is any one of the parts."""
    mean, variance = (value.repeat_interleave(like.shape[1] // num_groups) for value in merged(moments))
    centre = (mean if channel_add is None else mean - channel_add)[:, None, None]
    scale = torch.rsqrt(variance + 0 * variance + eps)  # an overflow must show as NaN
    scale, shift = (
        (scale if weight is None else weight * scale)[:, None, None],
        0 if bias is None else bias[:, None, None],
    )

    def normalise(x: Tensor, y: Tensor) -> None:
        h = (x - centre).mul_(scale).add_(shift)
        y.copy_(functional.silu(h, inplace=True) if silu else h)

    return normalise


def merged(moments: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Each group's mean and variance over all parts."""
    counts, means, variances = torch.stack(moments, 1)
    shares = counts / counts.sum(0)
    mean = (shares * means).sum(0)
    return mean, (shares * (variances + (means - mean).square())).sum(0)


def module_for(operation: Any, backend: str, x: Tensor) -> Any:
    """The kernel's module where the group norm has one for such tensors, and otherwise this one."""
    return operation.kernels[x.device.type] if backend != "naive" and operation.suits(x) else sys.modules[__name__]
