"""Keep a convolution's filters channels-last on a card, for as long as nobody else looks at them.

cuDNN would otherwise transpose them at every call, and a second copy would take a gigabyte. Every way to a parameter
leads through its module's table. Ours puts the weight back before it hands it out. So others only ever hold stock's
weight, their writes reach it, and while they hold it, it is left alone.
"""

import contextlib
import sys
from threading import RLock, get_ident
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime import torch_compat

_LAST, _lock = torch.channels_last, RLock()


class _Table(dict[str, Any]):
    filters: Tensor | None = None
    """An alias of the weight while that is converted. Putting the weight back does not disturb a call that has this."""
    borrower: int | None = None
    """The thread that is running known code on this layer."""

    def __getitem__(self, name: str) -> Any:
        if name != "weight" or torch_compat.is_compiling():  # which reads either layout, and cannot follow a lock
            return dict.__getitem__(self, name)
        if (filters := self.filters) is not None and self.borrower == get_ident():
            return filters
        return self.put_back()[name]

    def __setitem__(self, name: str, value: Any) -> None:
        with _lock:
            self.filters = None if name == "weight" else self.filters
            super().__setitem__(name, value)

    def put_back(self) -> dict[str, Any]:
        """Return a plain copy of the table. While that lives, it counts as holding the weight."""
        with _lock:
            plain, was_converted, self.filters = dict(super().items()), self.filters is not None, None
            if was_converted and "weight" in plain:
                with torch.inference_mode(plain["weight"].is_inference()), torch_compat.without_function_modes():
                    _make_contiguous(plain["weight"])
            return plain

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        return dict, (self.put_back(),)


for _name in ("get", "items", "values", "copy", "__iter__"):
    setattr(_Table, _name, lambda self, *args, name=_name: getattr(self.put_back(), name)(*args))


def _make_contiguous(weight: Tensor) -> None:
    try:
        weight.data = weight.data.contiguous()
    except torch.cuda.OutOfMemoryError:  # a host looks at the weights in order to unload them from a full card
        moved = weight.data.cpu().contiguous()
        weight.data = weight.data.as_strided(moved.shape, moved.stride()).copy_(moved)


def peek(layer: nn.Module) -> Any:
    """The weight, in whichever layout it has now. Only its shape, dtype and device may be used."""
    return dict.get(torch_compat.parameters(layer), "weight")


def is_contiguous_in_stock(conv: nn.Module) -> bool:
    is_converted = getattr(torch_compat.parameters(conv), "filters", None) is not None
    return is_converted or peek(conv) is None or peek(conv).is_contiguous()


def borrow(conv: nn.Module) -> bool:
    """Until `give_back`, this thread gets channels-last filters, if that can be. Return whether it does."""
    table: Any = torch_compat.parameters(conv)
    if type(table) is not _Table or table.filters is None:
        with _lock, contextlib.suppress(torch.cuda.OutOfMemoryError):
            if _may_convert(table := torch_compat.parameters(conv)):
                weight, table = peek(conv), table if type(table) is _Table else _Table(table)
                torch_compat.set_parameters(conv, table)
                with torch.inference_mode(weight.is_inference()):  # or the weight could no longer be trained
                    weight.data = weight.data.contiguous(memory_format=_LAST)
                    table.filters = weight.detach()
        if getattr(table, "filters", None) is None:
            return False
    table.borrower = get_ident()
    return True


def give_back(conv: nn.Module) -> None:
    if type(table := torch_compat.parameters(conv)) is _Table:
        table.borrower = None


def restore(conv: nn.Module) -> None:
    with _lock:
        if type(table := torch_compat.parameters(conv)) is _Table:
            torch_compat.set_parameters(conv, table.put_back())


def _may_convert(table: dict[str, Any]) -> bool:
    """A CPU's engines read either layout, and a weight that waits in RAM may be pinned to its place."""
    is_held = _holders(table) > _holders({"weight": object()})
    weight: Any = dict.get(table, "weight")
    is_usual = type(weight) is nn.Parameter and weight.is_cuda and weight.is_contiguous()
    return is_usual and not (is_held or torch.is_grad_enabled() or torch_compat.shares_memory(weight))


def _holders(table: dict[str, Any]) -> int:
    return sys.getrefcount(dict.get(table, "weight"))
