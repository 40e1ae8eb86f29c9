"""The root-mean-square norm in plain torch operations."""

import torch
from torch import Tensor
from torch.nn import functional

from ...runtime import layout
from ...runtime.operands import widened


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, silu: bool) -> Tensor:
    h = x.to(widened(x.dtype))
    mean_square = h.square().mean(1, keepdim=True)
    h = h * torch.rsqrt(mean_square + 0 * mean_square + eps)  # an overflow must show as NaN, not as zeros
    h = h if weight is None else h * layout.per_pixel(weight.to(h.dtype)[None], x)
    return layout.match((functional.silu(h) if silu else h).to(x.dtype), x)


def is_by_pixels(x: Tensor) -> bool:
    """Return whether `x` is dense and channels-last, so that a kernel can read it."""
    return x.movedim(1, -1).is_contiguous() and not x.is_neg()
