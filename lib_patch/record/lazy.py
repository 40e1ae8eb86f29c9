"""What the model holds in place of a tensor that has not been computed yet.

A *placeholder* is a plain `torch.Tensor` of the right dtype and device, so that no test of its type can tell it from
stock's. It has no values: torch tells the recorder of each call on it, and the recorder answers from its `Handle`. Code
that goes round the recorder, as TorchScript and other threads do, gets an error and never a wrong value.
An old torch cannot have such a tensor. There it is of a subclass, with a dtype that torch cannot compute with.
"""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime import torch_compat
from .nodes.graph import Node, Value, blank

_HANDLE = "fastnorm_handle"
_MESSAGE = "FastNorm has not computed this tensor yet"
_OLD_SIGNS = "bits8|unknown.scalar|ScalarType::Undefined|TorchScript"
_SIGNS = re.compile(_MESSAGE if torch_compat.HAS_PLAIN_PLACEHOLDERS else _OLD_SIGNS, re.I)


class _OnOldTorch(Tensor):
    pass


_CLASS = Tensor if torch_compat.HAS_PLAIN_PLACEHOLDERS else _OnOldTorch


class Buffer:
    """Stands for one allocation of stock's, which its views share. A call in place gives it another node."""

    def __init__(self, node: Node, meta: Tensor, owner: object) -> None:
        self.node, self.meta, self.owner = node, meta, owner
        self.real: Tensor | None = None
        """Stock's tensor, once code that we do not record has asked for it. That code may write to it."""
        self._is_written = False

    def before_write(self, is_certain: bool) -> bool:
        self._is_written |= is_certain
        return True

    def is_stale(self) -> bool:
        """Return whether `real` has changed. Until then the graph keeps its own values, which may be scaled."""
        return self.real is not None and (self._is_written or not torch.equal(self.real, self._as_stock()))

    def update(self, node: Node) -> None:
        self.node, self._is_written = node, False

    def fill(self, taken: set[int] | None = None) -> Tensor:
        """Write the node, which has been computed, to `real`.

        Once the graph is done with, a value may itself become `real`, unless its memory is among the `taken`.
        """
        node, meta = self._value(), self.meta
        x, self._is_written = node.value, False
        is_as_stock = (node.scale, x.dtype, x.stride()) == (1, meta.dtype, meta.stride())
        is_whole = taken is not None and is_as_stock and x.untyped_storage().nbytes() == x.nbytes
        if taken is not None and is_whole and torch_compat.memory_of(x) not in taken:
            taken.add(torch_compat.memory_of(x))
            self.real = x
            return x
        if self.real is None:
            self.real = torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype, device=node.device)
        return self.real.copy_(self._as_stock())

    def _value(self) -> Value:
        assert type(self.node) is Value
        return self.node

    def _as_stock(self) -> Tensor:
        return self._value().unscaled(self.meta.dtype)


class Handle(NamedTuple):
    """What the recorder knows of one placeholder."""

    buffer: Buffer
    meta: Tensor
    """A tensor on the meta device with the shape, strides and dtype of stock's."""
    moves: tuple[Callable[[Node], Node], ...] = ()
    """The way from the buffer's node to this view of it."""

    def real(self) -> Tensor:
        """Return stock's tensor. The buffer must have been filled."""
        whole, meta = self.buffer.real, self.meta
        assert whole is not None
        return whole if meta is self.buffer.meta else whole.as_strided(meta.shape, meta.stride(), meta.storage_offset())

    def blank(self) -> Tensor:
        """Return an empty tensor of this dtype, on this device."""
        return blank(self.meta.dtype, self.buffer.node.device)


def placeholder(handle: Handle) -> Tensor:
    with torch_compat.without_dispatch_modes():  # a profiler would stumble over a tensor that has no storage
        x = _carrier(handle.meta.shape, handle.meta.dtype, handle.buffer.node.device).data  # a new tensor
    x.__class__ = _CLASS
    rebind(x, handle)
    return x


@functools.lru_cache(256)
def _carrier(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    strides = [0] * len(shape)
    with torch.inference_mode(False):  # an inference tensor could not become one that has a version
        if not torch_compat.HAS_PLAIN_PLACEHOLDERS:
            return torch.empty_strided(shape, strides, dtype=torch.uint8, device=device).view(torch.bits8)
        return torch_compat.drop_storage(torch.empty_strided(shape, strides, dtype=dtype, device=device), _MESSAGE)


def handle_of(thing: object) -> Handle | None:
    """Return the handle of a placeholder, or None for anything else."""
    return getattr(thing, _HANDLE, None) if type(thing) is _CLASS else None


def own_handle(x: Tensor) -> Handle:
    """Return the handle of what must be a placeholder."""
    return getattr(x, _HANDLE)


def rebind(x: Tensor, handle: Handle) -> None:
    setattr(x, _HANDLE, handle)


def become(x: Tensor, real: Tensor) -> None:
    """Turn a placeholder into a real tensor, for whoever holds that very object, as torch's lazy parameters do."""
    x.__class__ = Tensor
    x.data = real
    delattr(x, _HANDLE)


def placeholders_in(things: Any) -> list[Tensor]:
    """Return the placeholders among some arguments, and inside their lists and tuples."""
    found = []
    for thing in things:
        if type(thing) is _CLASS:
            if hasattr(thing, _HANDLE):
                found.append(thing)
        elif type(thing) in (list, tuple):
            found += placeholders_in(thing)
    return found


def is_about_a_placeholder(error: BaseException | None) -> bool:
    """Return whether the error, or one that led to it, comes from code that went round the recorder."""
    return error is not None and (bool(_SIGNS.search(str(error))) or is_about_a_placeholder(error.__context__))
