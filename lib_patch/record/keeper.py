"""Keep each weight as it was when the model used it, although the graph runs later.

A LoRA wrapper may put another weight back after its call, and an offloading host may free the copy that it moved to the
card. The graph holds an alias of the weight, or of the original in RAM, and copies that only before somebody writes.
"""

import weakref
from collections.abc import Collection
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ..runtime.torch_compat import memory_of
from .lazy import handle_of
from .nodes.weights import Weight


class Watcher(Protocol):
    def before_write(self, is_certain: bool) -> bool:
        """Get ready for a write to the watched memory, and return whether to go on watching it."""


class _Moved(NamedTuple):
    """A tensor on the card that is a copy of one in RAM."""

    form: tuple[object, ...]
    original: Weight
    storage: StorageWeakRef
    """Holding this keeps the copy's `memory_of` from being given to another tensor."""


class Keeper:
    """Knows who has an interest in each tensor's memory. `lasting` is as in `Options`."""

    def __init__(self, lasting: Collection[int] | None = None) -> None:
        self._lasting = lasting
        self._copies: dict[tuple[object, ...], weakref.WeakSet[Weight]] = {}
        self._watchers: dict[int, list[weakref.ref[Watcher]]] = {}
        self._unwatched: list[weakref.ref[Weight]] = []  # most models write to nothing, so these are sorted in late
        self._moved: dict[int, _Moved] = {}

    def hold(self, tensor: Tensor, packer: object = None) -> Weight:
        if self._moved and (moved := self._moved.get(memory_of(tensor))) and moved.form == _form(tensor):
            return moved.original
        if self._lasting is not None and memory_of(tensor) not in self._lasting:
            return self._copy_of(tensor)
        self._unwatched.append(weakref.ref(weight := Weight(tensor, tensor, packer)))
        return weight

    def _copy_of(self, tensor: Tensor) -> Weight:
        """Copy to RAM, as the host may have no room on the card. A video's weights come anew for every few frames."""
        copy = tensor.to("cpu", copy=True)
        copies = self._copies.setdefault((tensor.shape, tensor.dtype, tensor.device), weakref.WeakSet())
        same = (weight for weight in copies if tensor.dim() == 5 and torch.equal(weight.tensor, copy))
        copies.add(weight := next(same, None) or Weight(copy, tensor))
        return weight

    def watch(self, tensor: Tensor, watcher: Watcher) -> None:
        self._watchers.setdefault(memory_of(tensor), []).append(weakref.ref(watcher))

    def note_move(self, source: Tensor, moved: Tensor) -> None:
        if is_plain(source) and is_plain(moved) and source.is_cpu and not (moved.is_cpu or moved.is_meta):
            self.watch(source, original := Weight(source, moved))
            self._moved[memory_of(moved)] = _Moved(_form(moved), original, StorageWeakRef(moved.untyped_storage()))

    def before_write(self, tensor: Tensor, is_certain: bool = True) -> None:
        """Protect what the graph still has to read from a coming write to this tensor's memory.

        A write is not certain where the memory is only handed out, as to NumPy.
        """
        while self._unwatched:
            if weight := self._unwatched.pop()():
                self.watch(weight.tensor, weight)
        if is_plain(tensor):
            self._moved.pop(memory_of(tensor), None)
            for reference in self._watchers.pop(memory_of(tensor), ()):
                if (watcher := reference()) and watcher.before_write(is_certain):
                    self.watch(tensor, watcher)


def is_plain(thing: object) -> bool:
    """Return whether it is an ordinary tensor with values: no subclass, no sparse one, and no placeholder."""
    is_tensor = type(thing) in (Tensor, torch.nn.Parameter) and isinstance(thing, Tensor)
    return is_tensor and thing.layout is torch.strided and not handle_of(thing)  # type: ignore[attr-defined]


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
