"""Turn tensors into what a raw kernel can take, on any device."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from . import layout

KINDS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}  # the kernels call these FP32, FP16 and BF16
ALL_KINDS = {**KINDS, torch.float64: 3}


def widened(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which sums of this dtype are kept."""
    return dtype if dtype == torch.float64 else torch.float32


def allocator_for(x: Tensor) -> tuple[Callable[[Tensor], Tensor], bool, bool]:
    """Return a function that makes an empty result like `x`, and two flags.

    The first says whether the result is channels-last, and the second whether a kernel can read `x` as it is. If it
    cannot, copy `x` to the result, and work in place.
    """
    channels_last, dense = layout.inspect(x)
    allocate = torch.empty_like if dense else functools.partial(layout.empty_like, channels_last=channels_last)
    return allocate, channels_last, dense and not x.is_neg()


def resized(x: Tensor, height: int, width: int) -> tuple[Tensor, Tensor, int]:
    """Return pictures that a kernel can read, an empty result in their layout, and the elements of a pixel there."""
    channels_last, _ = layout.inspect(x)
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    y = torch.empty((*x.shape[:2], height, width), dtype=x.dtype, device=x.device, memory_format=memory_format)
    return x.resolve_neg().contiguous(memory_format=memory_format), y, x.shape[1] if channels_last else 1


def is_readable(parameter: Tensor | None) -> bool:
    return parameter is None or (parameter.dtype in KINDS and parameter.is_contiguous() and not parameter.is_neg())


def readable(parameter: Tensor | None) -> Tensor | None:
    """Return a small optional tensor, or a copy that a kernel can read. The caller keeps the result alive."""
    if parameter is None or is_readable(parameter):
        return parameter
    return parameter.to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def kind_of(parameter: Tensor | None) -> int:
    """Return the kernels' number for the dtype of `readable(parameter)`."""
    return KINDS[parameter.dtype] if parameter is not None and is_readable(parameter) else KINDS[torch.float32]


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
