"""Turn tensors into what a raw kernel can take, on any device."""

import torch
from torch import Tensor

from . import layout

KINDS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}  # the kernels call these FP32, FP16 and BF16


def output_for(x: Tensor) -> tuple[Tensor, bool, bool]:
    """Return an empty result, whether it is channels-last, and whether a kernel can read `x` as it is.

    If it cannot, copy `x` to the result, and work in place.
    """
    channels_last, dense = layout.inspect(x)
    y = torch.empty_like(x) if dense else layout.empty_like(x, channels_last)
    return y, channels_last, dense and not x.is_neg()


def parameter(tensor: Tensor | None) -> tuple[Tensor | None, int, int]:
    """Return a tensor that a kernel can read, for the caller to keep alive, with its address and kind."""
    if tensor is None:
        return None, 0, 0
    if tensor.dtype not in KINDS or not tensor.is_contiguous() or tensor.is_neg():
        tensor = tensor.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    return tensor, tensor.data_ptr(), KINDS[tensor.dtype]
