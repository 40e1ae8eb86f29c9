"""Record the calls that give a view or a plain copy, and answer those that ask nothing of the values."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...runtime import torch_compat
from .. import meta
from ..lazy import Handle, own_handle
from ..nodes.graph import Node
from ..nodes.moves import Take, permuted, reshaped, taken
from ..tape import Tape
from .common import Function, handles

_MARKS = (2, 3, 5, 7, 11, 13, 17, 19)
"""Sizes by which each axis can be found again after a permutation."""
ASKS_FORM = (
    "shape size dim ndim ndimension numel nelement __len__ stride is_contiguous storage_offset dtype layout itemsize "
    "is_floating_point is_complex element_size nbytes requires_grad grad_fn is_sparse is_nested is_quantized"
)
ASKS_PLACE = "device get_device is_cpu is_cuda is_meta is_mps is_xpu new_empty new_zeros new_ones new_full"


def _viewed(tape: Tape, x: Tensor, result: Tensor, *moves: Callable[[Node], Node]) -> Tensor:
    """Return the placeholder for a view of `x`, whose node is made by applying `moves`.

    `result` is what the call made of the placeholder's meta tensor. Where that is a copy, so is ours.
    """
    buffer, before, earlier = handle = own_handle(x)
    if result is before:
        return x
    if not result.numel():
        return handle.blank().new_empty_strided(result.shape, result.stride())
    if torch_compat.share_memory(result, before):
        return tape.view(Handle(buffer, result, earlier + moves))
    return _copied(tape, functools.reduce(lambda node, move: move(node), moves, tape.node(x)), result)


def _copied(tape: Tape, node: Node, result: Tensor) -> Tensor:
    return tape.new(node.replace(copies=True) if type(node) is Take else node, result)


@handles("contiguous detach data")
def _same(tape: Tape, function: Function, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _viewed(tape, x, function(own_handle(x).meta, *args, **kwargs))


@handles("clone")
def _clone(tape: Tape, function: Function, x: Tensor, **kwargs: Any) -> Tensor:
    before = own_handle(x).meta
    return _copied(tape, tape.node(x), function(before, **kwargs) if kwargs else meta.cast(before, before.dtype))


@handles("view reshape flatten unflatten squeeze unsqueeze")
def _reshape(tape: Tape, function: Function, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    before = own_handle(x).meta
    result = function(before, *args, **kwargs)
    if result.dtype is not before.dtype:
        return NotImplemented
    return _viewed(tape, x, result, functools.partial(reshaped, shape=result.shape))


@handles("permute transpose swapaxes movedim mT")
def _permute(tape: Tape, function: Function, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    before = own_handle(x).meta
    marked = function(meta.dense(_MARKS[: before.dim()], torch.uint8), *args, **kwargs)
    if marked.dim() != before.dim():
        return NotImplemented
    move = functools.partial(permuted, order=tuple(map(_MARKS.index, marked.shape)))
    return _viewed(tape, x, function(before, *args, **kwargs), move)


@handles("__getitem__")
def index(tape: Tape, _: Function | None, x: Tensor, index: Any) -> Tensor:
    items, before = index if type(index) is tuple else (index,), own_handle(x).meta
    moves, axis = [], 0
    for item in items:
        if item is ...:
            axis += before.dim() - sum(each is not None and each is not ... for each in items)
        elif type(item) is int or (
            type(item) is slice and {type(item.start), type(item.stop), type(item.step)} <= _BOUNDS
        ):
            everything = range(before.shape[axis])
            places = everything[item] if type(item) is slice else range(everything[item], everything[item] + 1)
            moves += [functools.partial(taken, along=axis, indices=places)] * (places != everything)
            axis += 1
        elif item is not None:
            return NotImplemented
    result = before[index]
    return _viewed(tape, x, result, *moves, functools.partial(reshaped, shape=result.shape))


_BOUNDS = {int, type(None)}


@handles("narrow")
def _narrow(tape: Tape, function: Function, x: Tensor, dim: int, start: int, length: int) -> Tensor:
    before = own_handle(x).meta
    result, first = function(before, dim, start, length), start + before.shape[dim] * (start < 0)
    return _viewed(
        tape, x, result, functools.partial(taken, along=dim % before.dim(), indices=range(first, first + length))
    )


@handles("split chunk")
def _split(tape: Tape, function: Function, x: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    dim = args[1] if args[1:] else kwargs.get("dim", 0)
    lengths = [part.shape[dim] for part in function(own_handle(x).meta, *args, **kwargs)]
    starts = itertools.accumulate(lengths, initial=0)
    return tuple(_narrow(tape, Tensor.narrow, x, dim, *part) for part in zip(starts, lengths, strict=False))


@handles(ASKS_FORM)
def _ask_form(_: Tape, function: Function, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return function(own_handle(x).meta, *args, **kwargs)


@handles(ASKS_PLACE)
def _ask_place(_: Tape, function: Function, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return function(own_handle(x).blank(), *args, **kwargs)


@handles("__eq__ __ne__")
def _compare(_: Tape, function: Function, x: Tensor, other: object) -> bool:
    """Answer a comparison with a string, since a cache of frames may hold a word in place of a tensor."""
    return function.__name__ == "__ne__" if type(other) is str else NotImplemented


@handles("empty_like zeros_like ones_like full_like rand_like randn_like")
def _like(_: Tape, function: Function, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Run a call such as `randn_like`, which needs the placeholder's form and not its values.

    The call gets a tensor with stock's strides, so that random numbers fall as they would in stock.
    """
    handle = own_handle(x)
    return function(handle.blank().new_empty_strided(handle.meta.shape, handle.meta.stride()), *args, **kwargs)
