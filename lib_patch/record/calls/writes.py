"""Record the calls that write to a tensor. The buffer gets a new node, which all its views then follow."""

from typing import Any

from torch import Tensor

from ...runtime import torch_compat
from ..keeper import is_plain
from ..lazy import Buffer, Handle, handle_of, own_handle, rebind
from ..nodes.graph import Node
from ..nodes.moves import joined, taken
from ..nodes.output import Output, Result
from ..tape import Tape
from . import views
from .common import HANDLERS, Function, are_usual, handles, meta_of

NAMES = ("copy_", "__setitem__")
"""The writes that have handlers of their own. Any other is recorded as its twin that returns a new tensor."""
_TWINS = {"pointwise"}
_HARMLESS = {*views.ASKS_FORM.split(), *views.ASKS_PLACE.split(), "__getitem__", "narrow"}
"""The calls that may take `Options.output` while copies into it are waiting."""


def in_place(tape: Tape, name: str, function: Function, args: Any, kwargs: Any) -> Tensor:
    x, name = args[0], name.removesuffix("_")
    handler, before = HANDLERS[name], own_handle(x).meta
    if handler.__module__.rpartition(".")[2] not in _TWINS:
        return NotImplemented
    twin = function if "inplace" in kwargs else getattr(Tensor, name)
    y = handler(tape, twin, *args, **{key: value for key, value in kwargs.items() if key != "inplace"})
    if y is NotImplemented or y is x:
        return y
    fits = (meta_of(y).shape, meta_of(y).dtype) == (before.shape, before.dtype)
    return _written(tape, x, tape.node(y)) if fits else NotImplemented


@handles("copy_")
def _copy(tape: Tape, _: Function | None, x: Tensor, src: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(src, Tensor) or meta_of(x).shape != meta_of(src).shape:
        return NotImplemented
    if handle_of(x):
        fits = are_usual(x, src) and meta_of(x).dtype is meta_of(src).dtype
        return _written(tape, x, tape.node(src)) if fits else NotImplemented
    if not _is_in_the_output(tape, x):
        return NotImplemented
    tape.copies.append(Output(source := tape.node(src), Result(source.shape, destination=x.detach())))
    return x


@handles("__setitem__")
def _assign(tape: Tape, _: Function, x: Tensor, index: Any, value: Tensor) -> Any:
    part = views.index(tape, None, x, index)
    is_taken = handle_of(part) and _copy(tape, None, part, value) is not NotImplemented
    return None if is_taken else NotImplemented


def _written(tape: Tape, x: Tensor, node: Node) -> Tensor:
    """Make the node the value of a placeholder, and return that."""
    buffer, view, moves = own_handle(x)
    if moves and (found := _slice_in(buffer.meta, view)):
        (axis, places), whole = found, tape.node(tape.view(Handle(buffer, buffer.meta)))
        before, after = range(places.start), range(places.stop, whole.shape[axis])
        parts = [[taken(whole, axis, side)] if side else [] for side in (before, after)]
        node = joined([*parts[0], node, *parts[1]], axis)
    elif moves:
        if not _is_the_only_view(tape, x):
            return NotImplemented
        rebind(x, Handle(Buffer(node, view, tape), view))
        return x
    buffer.update(node)
    if buffer.real is not None:  # somebody may hold that, and must see the change
        tape.compute([node])
        tape.keeper.before_write(buffer.real)
        buffer.fill()
    return x


def _slice_in(whole: Tensor, view: Tensor) -> tuple[int, range] | None:
    """Return the axis and the places if the view is some of a tensor's samples, channels or frames."""
    if view.dim() != whole.dim() or whole.dim() < 4 or view.stride() != whole.stride():
        return None
    axes = [axis for axis in range(whole.dim()) if view.shape[axis] != whole.shape[axis]] or [0]
    first, rest = divmod(int(view.storage_offset()) - int(whole.storage_offset()), whole.stride(axes[0]))
    places = range(first, first + view.shape[axes[0]])
    fits = (
        len(axes) == 1 and axes[0] < whole.dim() - 2 and not rest and 0 <= first <= places.stop <= whole.shape[axes[0]]
    )
    return (axes[0], places) if fits else None


def _is_the_only_view(tape: Tape, x: Tensor) -> bool:
    """Return whether nobody else would see a write to this view, so that the write can be recorded as a new tensor."""
    buffer, view, _ = own_handle(x)
    holders = sum(own_handle(each).buffer is buffer for each in tape.alive())
    return holders == 1 and buffer.real is None and not view.storage_offset()


def _is_in_the_output(tape: Tape, x: Any) -> bool:
    output = tape.options.output
    return output is not None and is_plain(x) and torch_compat.memory_of(x) == torch_compat.memory_of(output)


def reads_the_output(tape: Tape, name: str, args: Any, kwargs: Any) -> bool:
    """Return whether a call that is not recorded could notice that copies into `Options.output` are still waiting."""
    return name not in _HARMLESS and any(
        _is_in_the_output(tape, x) for x in torch_compat.tree_flatten((args, kwargs))[0]
    )
