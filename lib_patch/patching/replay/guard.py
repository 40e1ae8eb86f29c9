"""Tell whether a captured graph is still valid, by checking that nothing that the call can read has changed.

A graph reads weights by address, so it sees a write to a weight. Everything else is baked into the graph, and must
still be the same object. The check runs before each replay, so it runs no Python for each layer.
"""

import ctypes
import gc
import operator
from collections.abc import Iterable
from itertools import chain, compress, repeat
from typing import Any

from torch import Tensor, nn

from ...runtime import torch_compat
from .. import edits
from .arguments import is_value
from .reach import ABSENT, Reach
from .tracing import Trace


class Guard:
    """A snapshot of everything that a traced call can read. `holds` compares the present with that snapshot."""

    def __init__(self, module: nn.Module, trace: Trace, arguments: Iterable[object]) -> None:
        reach = Reach(module, trace, arguments)
        self._holders, self._tables, self._bystanders = tuple(reach.holders), reach.tables, reach.bystanders
        self._layers = [(operator.itemgetter(*names), dicts) for names, dicts in reach.layers.items()]
        self._own_dicts = [*chain.from_iterable(reach.layers.values())]
        self._globals = [*zip(*reach.globals.values(), strict=True)]
        self._attributes = [*zip(*reach.attributes.values(), strict=True)]
        self._remember(self._objects_now(module))
        self._dicts, self._copies, self._names = reach.dicts, [*map(dict.copy, reach.dicts)], self._names_now(module)

        entries = self._entries_now()
        self._types, self._is_tensor = [*map(type, entries)], [entry is not None for entry in entries]
        tensors = [*compress(entries, self._is_tensor)]
        self._addresses = [*map(Tensor.data_ptr, tensors)]
        self._has_twins = len(_distinct(tensors)) < len(tensors)  # as tied weights are
        self._matches = torch_compat.matcher(*_distinct(tensors))

    def holds(self, module: nn.Module) -> bool:
        return (
            self._objects_hold(module)
            and self._dicts == self._copies  # their values are the same by now, so this compares their keys
            and self._names_now(module) == self._names
            and self._tensors_hold()
            and not (self._bystanders and None in [bystander() for bystander in self._bystanders])
        )

    def _remember(self, objects: tuple[Any, ...]) -> None:
        self._objects, self._ids = objects, _ids_of(objects)

    def _objects_hold(self, module: nn.Module) -> bool:
        now = self._objects_now(module)
        if _ids_of(now) == self._ids:
            return True
        if len(now) != len(self._objects):
            return False
        changed = compress(zip(now, self._objects, strict=True), map(operator.is_not, now, self._objects))
        if not all(_is_equal_value(new, old) for new, old in changed):
            return False
        self._remember(now)  # hosts write the same numbers again before each picture
        return True

    def _tensors_hold(self) -> bool:
        entries = self._entries_now()
        if [*map(type, entries)] != self._types:
            return False
        tensors = [*compress(entries, self._is_tensor)]
        if [*map(Tensor.data_ptr, tensors)] != self._addresses:
            return False
        try:
            return self._matches(*(_distinct(tensors) if self._has_twins else tensors))
        except TypeError:  # tied weights have been parted
            return False

    def _objects_now(self, module: nn.Module) -> tuple[Any, ...]:
        """Return every watched object. The garbage collector lists what any holder refers to, in one native loop."""
        found = gc.get_referents(*self._holders)
        for entries_of, dicts in self._layers:
            found += chain.from_iterable(map(entries_of, dicts))
        found += map(len, self._own_dicts)
        found += type(module), *{**vars(module), edits.STATE: None}.values()
        found += map(dict.get, *self._globals, repeat(ABSENT))
        found += map(getattr, *self._attributes, repeat(ABSENT))
        return tuple(found)

    def _names_now(self, module: nn.Module) -> list[Any]:
        return [*vars(module), *chain.from_iterable(map(dict.keys, self._tables))]

    def _entries_now(self) -> list[Any]:
        """Return the weights through `dict`'s own method, as a usual access would restore a converted filter."""
        return [*chain.from_iterable(map(dict.values, self._tables))]


def _ids_of(objects: tuple[Any, ...]) -> bytes:
    """Return the tuple's own array of addresses.

    Comparing two such arrays takes a twentieth of the time of an `is` for each item.
    """
    return ctypes.string_at(id(objects) + tuple.__basicsize__, len(objects) * tuple.__itemsize__)


def _is_equal_value(new: object, old: object) -> bool:
    return type(new) is type(old) is not list and is_value(new) and is_value(old) and new == old


def _distinct(tensors: list[Tensor]) -> list[Tensor]:
    return [*dict(zip(map(id, tensors), tensors, strict=True)).values()]
