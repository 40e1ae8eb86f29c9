"""Work out the *meta tensor* of a call's result: a tensor with no values, and with stock's shape, strides and dtype.

The meta device is slow, and a meta tensor never changes, so they are cached.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime import torch_compat
from .nodes.graph import CHANNELS_LAST

META = torch.device("meta")


@functools.lru_cache(1024)
def dense(shape: tuple[int, ...], dtype: torch.dtype, channels_last: bool = False) -> Tensor:
    layout = CHANNELS_LAST.get(len(shape) * channels_last, torch.contiguous_format)
    return torch.empty(shape, dtype=dtype, device=META, memory_format=layout)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return _cast(x.shape, x.stride(), dtype)


@functools.lru_cache(1024)
def _cast(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_like(torch.empty_strided(shape, strides, dtype=dtype, device=META))


def elementwise(dtype: torch.dtype, *operands: Tensor | float) -> Tensor:
    """Return the meta tensor of an elementwise call on one or two operands."""
    return _elementwise(dtype, *[(x.shape, x.stride()) if isinstance(x, Tensor) else ((), ()) for x in operands])


@functools.lru_cache(1024)
def _elementwise(dtype: torch.dtype, *forms: tuple[Sequence[int], Sequence[int]]) -> Tensor:
    """Return the meta tensor of an elementwise result, for operands with these shapes and strides.

    Torch's choice of layout has many cases, so this asks torch, with tensors that have at most two of each axis.
    """
    operands = []
    for shape, strides in forms:
        small = [min(side, 2) for side in shape]
        operands.append(torch.ones(2 ** len(shape), device="cpu").as_strided(small, in_order(strides, small)))
    y = operands[0].neg() if len(operands) == 1 else operands[0] + operands[1]
    shape = torch.broadcast_shapes(*(shape for shape, _ in forms))
    return torch.empty_strided(shape, in_order(y.stride(), shape), dtype=dtype, device=META)


def in_order(strides: Sequence[int], shape: Sequence[int]) -> list[int]:
    """Return dense strides for that shape, with the axes in the order of these."""
    pairs = list(zip(strides, shape, strict=True))
    return [stride and math.prod(side for other, side in pairs if 0 < other < stride) for stride in strides]


def is_channels_last(x: Tensor) -> bool:
    """Return whether torch's convolution would take `x` for channels-last. Even the stride of a batch of one counts."""
    return _is_channels_last(x.shape, x.stride())


@functools.lru_cache(1024)
def _is_channels_last(shape: torch.Size, strides: tuple[int, ...]) -> bool:
    return (
        torch_compat.suggest_memory_format(torch.empty_strided(shape, strides, device=META)) in CHANNELS_LAST.values()
    )
