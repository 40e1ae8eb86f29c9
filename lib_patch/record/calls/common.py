"""The table of handlers, and the questions about their arguments that many of them ask."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...runtime import torch_compat
from ..keeper import is_plain
from ..lazy import handle_of
from ..nodes.graph import Node
from ..nodes.moves import Permute, permuted

Function = Callable[..., Any]
"""The function of torch's that the model has called."""
H = TypeVar("H", bound=Callable[..., Any])
HANDLERS: dict[str, Callable[..., Any]] = {}
"""Each handler, by the name of torch's function. A handler takes the tape, that function, and its arguments."""
BEGINNINGS: set[str] = set()
"""The calls that are recorded on plain tensors too. The others only extend a record."""
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
NUMBERS = (int, float)


def handles(names: str, *, begins: bool = False) -> Callable[[H], H]:
    """Enter a handler for the functions and methods of those names."""

    def enter(handler: H) -> H:
        HANDLERS.update(dict.fromkeys(names.split(), handler))
        BEGINNINGS.update(names.split() * begins)
        return handler

    return enter


def meta_of(x: Tensor) -> Tensor:
    """Return a tensor with the shape, strides and dtype that stock would see in `x`."""
    return handle.meta if (handle := handle_of(x)) else x


def device_of(x: Tensor) -> torch.device:
    return handle.buffer.node.device if (handle := handle_of(x)) else x.device


def device_of_draw(args: Any, kwargs: Any) -> torch.device:
    """Return the device on which a call draws its random numbers."""
    first = args[0] if args else None
    return torch.device(kwargs.get("device") or (device_of(first) if isinstance(first, Tensor) else "cpu"))


def are_usual(x: Tensor, *others: Tensor | None) -> bool:
    """Return whether the arguments are placeholders or ordinary tensors on one device. The others may be None."""
    places = set()
    for tensor in (x, *others):
        if handle := handle_of(tensor):  # which is never empty
            places.add(handle.buffer.node.device)
        elif tensor is not None:
            if not (is_plain(tensor) and tensor.numel() and not tensor.is_meta):
                return False
            places.add(tensor.device)
    return len(places) == 1 and meta_of(x).dtype in DTYPES


def product_dtype(x: Tensor, *others: Tensor | None) -> torch.dtype | None:
    """Return the dtype of a product of the tensors, or None where torch would refuse the mixture."""
    dtypes = {meta_of(tensor).dtype for tensor in (x, *others) if tensor is not None}
    cast = torch_compat.autocast_on(device_of(x))
    if cast and torch.float64 not in dtypes and all(dtype.is_floating_point for dtype in dtypes):
        return cast
    return dtypes.pop() if len(dtypes) == 1 else None


def widened_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype of a norm or a softmax of `x`, which autocast makes float32 on a card."""
    is_cast = device_of(x).type != "cpu" and torch_compat.autocast_on(device_of(x))
    return torch.promote_types(meta_of(x).dtype, torch.float32) if is_cast else meta_of(x).dtype


def tried_dtype(x: Tensor, function: Function, *args: Any, axes: int = 4, **kwargs: Any) -> torch.dtype:
    """Return the dtype of `function(x, ...)`. What autocast does to a call differs between devices and versions."""
    dtype, cast = meta_of(x).dtype, torch_compat.autocast_on(device_of(x))
    return _tried(device_of(x), dtype, cast, axes, function, *args, **kwargs) if cast else dtype


@functools.lru_cache(256)
def _tried(
    device: torch.device, dtype: torch.dtype, _: torch.dtype, axes: int, function: Function, *args: Any, **kwargs: Any
) -> torch.dtype:
    return function(torch.empty((2,) * axes, dtype=dtype, device=device), *args, **kwargs).dtype


def promoted(a: Tensor | Node, b: Tensor | Node) -> torch.dtype:
    """Return the dtype of arithmetic on both. An operand with no axes does not count beside one that has some."""
    if a.dtype is b.dtype or (a.shape and not b.shape):
        return a.dtype
    return b.dtype if b.shape and not a.shape else torch.promote_types(a.dtype, b.dtype)


def sides(value: Any, count: int = 2) -> tuple[int, ...]:
    """Return a stride, a padding or a size as one whole number for each axis."""
    numbers = (value,) if type(value) is int else tuple(value)
    if len(numbers) not in (1, count) or {*map(type, numbers)} != {int}:
        raise ValueError(value)
    return numbers * (count // len(numbers))


def has_channels_at_the_end(node: Node) -> bool:
    """Return whether the node is a picture or a video whose channels a model has moved to the last axis, for a norm."""
    return type(node) is Permute and node.order in ((0, 2, 3, 1), (0, 2, 3, 4, 1))


def channels_first(build: Callable[..., Node], *nodes: Node) -> Node:
    """Return `build(*nodes)`. If the channels are at the end, build on the picture, and move them afterwards."""
    if not any(map(has_channels_at_the_end, nodes)):
        return build(*nodes)
    last = max(len(node.shape) for node in nodes) - 1
    pictures = [permuted(node, (0, last, *range(1, last))) if node.shape else node for node in nodes]
    return permuted(build(*pictures), (0, *range(2, last + 1), 1))
