"""Turn tensors into what a raw kernel can take, on any device."""

import torch
from torch import Tensor

from . import layout

KINDS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}  # the kernels call these FP32, FP16 and BF16
ALL_KINDS = {**KINDS, torch.float64: 3}


def widened(dtype: torch.dtype) -> torch.dtype:
    """What sums are kept in."""
    return dtype if dtype == torch.float64 else torch.float32


def output_for(x: Tensor) -> tuple[Tensor, bool, bool]:
    """Return an empty result, whether it is channels-last, and whether a kernel can read `x` as it is.

    If it cannot, copy `x` to the result, and work in place.
    """
    channels_last, dense = layout.inspect(x)
    y = torch.empty_like(x) if dense else layout.empty_like(x, channels_last)
    return y, channels_last, dense and not x.is_neg()


def resized(x: Tensor, height: int, width: int) -> tuple[Tensor, Tensor, int]:
    """Return pictures that a kernel can read, an empty result in their layout, and the elements of a pixel there."""
    channels_last, _ = layout.inspect(x)
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    y = torch.empty((*x.shape[:2], height, width), dtype=x.dtype, device=x.device, memory_format=memory_format)
    return x.resolve_neg().contiguous(memory_format=memory_format), y, x.shape[1] if channels_last else 1


def parameter(tensor: Tensor | None) -> tuple[Tensor | None, int, int]:
    """Return a tensor that a kernel can read, for the caller to keep alive, with its address and kind."""
    if tensor is None:
        return None, 0, 0
    if tensor.dtype not in KINDS or not tensor.is_contiguous() or tensor.is_neg():
        tensor = tensor.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    return tensor, tensor.data_ptr(), KINDS[tensor.dtype]
