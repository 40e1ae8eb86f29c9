"""Keep each weight as it was when the model used it, although the graph runs later.

A LoRA wrapper may put another weight back after its call, and an offloading host may free the copy that it moved to the
card. The graph holds an alias of the weight, or of the original in RAM, and copies that only before somebody writes.
"""

import weakref
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ..runtime.torch_compat import memory_of

PLAIN = (Tensor, torch.nn.Parameter)


class Held:
    def __init__(self, tensor: Tensor, used: Tensor, packer: object = None) -> None:
        """`used` is what the model passed to torch: `tensor`, or a moved copy of it."""
        self.tensor, self.packer = tensor.detach(), packer
        self.shape, self._device, self._dtype = used.shape, used.device, used.dtype

    def get(self, dtype: torch.dtype | None = None, factor: float = 1.0) -> Tensor:
        """With no `dtype`, only FP8 is widened."""
        x, dtype = self.tensor, dtype or (self._dtype if self._dtype.itemsize > 1 else torch.float32)
        if x.dtype is not dtype or x.device != self._device or self._dtype is not dtype:
            x = x.to(self._device, self._dtype).to(dtype)
        return x if factor == 1 else x * factor

    def before_write(self, is_certain: bool) -> bool:
        """Return whether it still cares about that memory."""
        self.tensor, self.packer = self.tensor.clone(), None
        return False


class Taps(Held):
    """Some of a 3-D filter's taps in time, side by side as a 2-D one."""

    def __init__(self, whole: Held, taps: list[int]) -> None:
        self._whole, self._taps, self.tensor, self.packer = whole, taps, whole.tensor, None
        self.shape = torch.Size((whole.shape[0], whole.shape[1] * len(taps), *whole.shape[3:]))

    def get(self, dtype: torch.dtype | None = None, factor: float = 1.0) -> Tensor:
        whole = self._whole.get(dtype, factor)
        return torch.cat([whole[:, :, tap] for tap in self._taps], 1)


class Keeper:
    """Knows who has an interest in each tensor's memory."""

    def __init__(self, lasting: Collection[int] | None = None) -> None:
        self._lasting = lasting
        self._copies: dict[Any, weakref.WeakSet[Held]] = {}
        self._watchers: dict[int, list[weakref.ref[Any]]] = {}
        self._unsorted: list[weakref.ref[Held]] = []  # most models write to nothing
        self._originals: dict[int, tuple[Any, Held, StorageWeakRef]] = {}  # the last keeps the key from being reused

    def hold(self, tensor: Tensor, packer: object = None) -> Held:
        if self._originals and (found := self._originals.get(memory_of(tensor))) and found[0] == _form(tensor):
            return found[1]
        if self._lasting is not None and memory_of(tensor) not in self._lasting:
            return self._copy_of(tensor)
        self._unsorted.append(weakref.ref(held := Held(tensor, tensor, packer)))
        return held

    def _copy_of(self, tensor: Tensor) -> Held:
        """In RAM, as the host may have no room for it on the card. A video's weights come anew for every few frames."""
        copy = tensor.to("cpu", copy=True)
        copies = self._copies.setdefault((tensor.shape, tensor.dtype, tensor.device), weakref.WeakSet())
        same = (held for held in copies if tensor.dim() == 5 and torch.equal(held.tensor, copy))
        copies.add(held := next(same, None) or Held(copy, tensor))
        return held

    def watch(self, tensor: Tensor, watcher: Any) -> Any:
        self._watchers.setdefault(memory_of(tensor), []).append(weakref.ref(watcher))
        return watcher

    def note_move(self, source: Tensor, moved: Any) -> None:
        if _is_plain(source) and _is_plain(moved) and source.is_cpu and not (moved.is_cpu or moved.is_meta):
            original = self.watch(source, Held(source, moved))
            self._originals[memory_of(moved)] = _form(moved), original, StorageWeakRef(moved.untyped_storage())

    def before_write(self, tensor: Any, is_certain: bool = True) -> None:
        """A write is not certain where the memory is only handed out, as to NumPy."""
        while self._unsorted:
            if held := self._unsorted.pop()():
                self.watch(held.tensor, held)
        if _is_plain(tensor):
            self._originals.pop(memory_of(tensor), None)
            for reference in self._watchers.pop(memory_of(tensor), ()):
                if (watcher := reference()) and watcher.before_write(is_certain):
                    self.watch(tensor, watcher)


def _is_plain(thing: Any) -> bool:
    return type(thing) in PLAIN and thing.layout is torch.strided


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
