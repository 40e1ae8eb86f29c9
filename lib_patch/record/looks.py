"""A *look* is a tensor on the meta device with the shape, strides and dtype that stock's tensor would have.

The meta device is slow, and a look never changes, so looks are cached.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime import torch_compat

META = torch.device("meta")
_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@functools.lru_cache(256)
def dense(shape: tuple[int, ...], dtype: torch.dtype, channels_last: bool = False) -> Tensor:
    layout = _LAST[len(shape)] if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=dtype, device=META, memory_format=layout)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return _cast(x.shape, x.stride(), dtype)


@functools.lru_cache(256)
def _cast(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_like(torch.empty_strided(shape, strides, dtype=dtype, device=META))


def elementwise(dtype: torch.dtype, *operands: Any) -> Tensor:
    """Of a call on one or two operands, which are looks, tensors or numbers."""
    return _elementwise(dtype, *[(x.shape, x.stride()) if isinstance(x, Tensor) else ((), ()) for x in operands])


@functools.lru_cache(256)
def _elementwise(dtype: torch.dtype, *forms: Any) -> Tensor:
    """Torch's choice of layout has many cases, so this asks torch, with tensors that have at most two of each axis."""
    operands = []
    for shape, strides in forms:
        small = [min(side, 2) for side in shape]
        operands.append(torch.ones(2 ** len(shape), device="cpu").as_strided(small, _in_order(strides, small)))
    y = operands[0].neg() if len(operands) == 1 else operands[0] + operands[1]
    shape = torch.broadcast_shapes(*(shape for shape, _ in forms))
    return torch.empty_strided(shape, _in_order(y.stride(), shape), dtype=dtype, device=META)


def _in_order(strides: Sequence[int], shape: Sequence[int]) -> list[int]:
    """Dense strides for that shape, with the axes in the order of these."""
    pairs = list(zip(strides, shape, strict=True))
    return [stride and math.prod(side for other, side in pairs if 0 < other < stride) for stride in strides]


def is_last(x: Tensor) -> bool:
    """Whether torch's convolution would take it for channels-last. Even the stride of a batch of one counts."""
    return _is_last(x.shape, x.stride())


@functools.lru_cache(256)
def _is_last(shape: torch.Size, strides: tuple[int, ...]) -> bool:
    return torch_compat.suggest_memory_format(torch.empty_strided(shape, strides, device=META)) in _LAST.values()
