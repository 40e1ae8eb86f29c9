"""Group norm in plain torch operations."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ...runtime import layout
from ...runtime.operands import widened


def naive(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    add: Tensor | None,
    channel_add: Tensor | None,
    num_groups: int,
    eps: float,
    silu: bool,
) -> Tensor:
    """Compute group norm by its definition, in float32 or better, since a variance overflows float16 from |x| = 256."""
    samples, channels = x.shape[:2]
    width = channels // num_groups
    h = x.to(widened(x.dtype)).reshape(samples, num_groups, width, math.prod(x.shape[2:]))
    if add is not None:
        h = h + add.to(h.dtype).reshape(samples, num_groups, width, 1)
    if channel_add is not None:
        h = h + channel_add.to(h.dtype).reshape(num_groups, width, 1)
    # The first mean is rounded at the size of x; the second takes out what that left.
    h = h - _group_mean(h.detach())
    h = h - _group_mean(h)
    variance = _group_mean(h.square())
    h = h * torch.rsqrt(variance + 0 * variance + eps)  # an overflow must show as NaN, not as a group of zeros
    if weight is not None:
        h = h * weight.to(h.dtype).reshape(num_groups, width, 1)
    if bias is not None:
        h = h + bias.to(h.dtype).reshape(num_groups, width, 1)
    if silu:
        h = functional.silu(h)
    return layout.match(h.to(x.dtype).reshape(x.shape), x)


def _group_mean(h: Tensor) -> Tensor:
    return h.mean(3, keepdim=True).mean(2, keepdim=True)  # both axes at once loses digits when channels-last


def with_torchs_kernel(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    add: Tensor | None,
    channel_add: Tensor | None,
    num_groups: int,
    eps: float,
    silu: bool,
) -> Tensor:
    # Torch's CPU kernels lose digits on channels-last or half input, and its GPU ones refuse mixed dtypes.
    mixed = any(t is not None and t.dtype != x.dtype for t in (weight, bias, add))
    dtype = widened(x.dtype) if mixed or x.is_cpu else x.dtype
    h = x.to(dtype)
    for values in (add, channel_add):
        if values is not None:
            h = h + layout.per_pixel(values.to(dtype).reshape(-1, x.shape[1]), x)
    if weight is None and bias is not None:  # torch's backward fails on a bias alone
        weight = torch.ones_like(bias)
    weight, bias = (t if t is None else t.to(dtype) for t in (weight, bias))
    h = torch.group_norm(h.contiguous(), num_groups, weight, bias, eps)
    return layout.match((functional.silu(h) if silu else h).to(x.dtype), x)
