"""What the model holds in place of a tensor that has not been computed yet."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.torch_compat import memory_of
from .graph import Node, Value


class Buffer:
    """Stands for one allocation of stock's, which its views share. A call in place gives it another node."""

    def __init__(self, node: Node, look: Tensor, recorder: Any) -> None:
        self.node, self.look, self.recorder = node, look, recorder
        self.real: Tensor | None = None
        """Stock's tensor, once code that we do not record has asked for it. That code may write to it."""
        self._is_written = False

    def before_write(self, is_certain: bool) -> bool:
        self._is_written |= is_certain
        return True

    def current(self) -> Node:
        """While `real` has only been read, the graph goes on from its own values, which hold what fp16 cannot."""
        if self.real is not None and (self._is_written or not torch.equal(self.real, self._as_stock())):
            self.node, self._is_written = self.recorder.snapshot(self.real), False
        return self.node

    def fill(self, taken: set[int] | None = None) -> Tensor:
        """Write the node, which has been computed, to `real`.

        Once the graph is done with, a value may itself become `real`, unless its memory is among the `taken`.
        """
        node: Any = self.node
        x, look = node.value, self.look
        is_as_stock = (node.scale, x.dtype, x.stride()) == (1, look.dtype, look.stride())
        if taken is not None and is_as_stock and x.untyped_storage().nbytes() == x.nbytes and memory_of(x) not in taken:
            taken.add(memory_of(x))
            self.real = x
            return x
        if self.real is None:
            self.real = torch.empty_strided(
                self.look.shape, self.look.stride(), dtype=self.look.dtype, device=node.device
            )
        self._is_written = False
        return self.real.copy_(self._as_stock())

    def _as_stock(self) -> Tensor:
        node: Any = self.node
        return unscaled(node, self.look.dtype)


def unscaled(node: Value, dtype: torch.dtype) -> Tensor:
    """What does not fit `dtype` becomes infinite, as in stock. A largest finite number would hide the overflow."""
    if node.scale == 1:
        return node.value.to(dtype)
    return (node.value.to(torch.promote_types(node.dtype, dtype)) * (1 / node.scale)).to(dtype)


class Handle(NamedTuple):
    buffer: Buffer
    look: Tensor
    """See `looks`."""
    views: Sequence[dict[str, Any]] = ()
    """The way from the buffer to this view of it, as arguments for `View`."""

    def node(self) -> Node:
        node = self.buffer.current()
        for facts in self.views:
            node = node.viewed(**facts)
        return node

    def real(self) -> Tensor:
        whole: Any = self.buffer.real
        if self.look is self.buffer.look:
            return whole
        return whole.as_strided(self.look.shape, self.look.stride(), self.look.storage_offset())

    def blank(self) -> Tensor:
        """An empty tensor of this dtype, on this device."""
        return torch.empty(0, dtype=self.look.dtype, device=self.buffer.node.device)


class Later(Tensor):
    """Torch tells the recorder of every call on it. It becomes a plain tensor when the recording ends.

    Underneath it is one byte of a dtype that torch cannot compute with. So compiled code that goes round the recorder,
    such as TorchScript, gets an error and never a wrong value.
    """

    fastnorm_handle: Handle

    @staticmethod
    def of(handle: Handle) -> "Later":
        later: Any = _carrier(handle.look.shape).data  # a new tensor, with a version of its own
        later.__class__, later.fastnorm_handle = Later, handle
        return later

    def become(self, real: Tensor) -> None:
        """As torch's lazy parameters do. Whoever holds this object then holds a plain tensor."""
        del self.fastnorm_handle
        self.__class__ = Tensor  # type: ignore[assignment]
        self.data = real

    def as_subclass(self, cls: Any) -> Any:
        """Torch tells nobody of this call. `view_as` is not recorded, so it gives a plain tensor."""
        return self.view_as(self).as_subclass(cls)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Only another thread comes here, as the recorder's own sees each call first."""
        args, kwargs = plain((args, kwargs or {}))
        return function(*args, **kwargs)


@functools.lru_cache(256)
def _carrier(shape: torch.Size) -> Tensor:
    with torch.inference_mode(False):  # an inference tensor could not become one that has a version
        return torch.empty_strided(shape, [0] * len(shape), dtype=torch.uint8, device="cpu").view(torch.bits8)


def plain(thing: Any) -> Any:
    """With stock's tensors in place of any that are still to be computed."""
    if type(thing) is Later and (handle := vars(thing).get("fastnorm_handle")):
        return handle.buffer.recorder.show(handle)
    if type(thing) in (list, tuple):
        return type(thing)(map(plain, thing))
    return {key: plain(value) for key, value in thing.items()} if type(thing) is dict else thing
