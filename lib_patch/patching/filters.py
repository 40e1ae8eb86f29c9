"""Keep a convolution's filters channels-last on a card, for as long as nobody else accesses them.

cuDNN would otherwise transpose the filters at every call, and a second copy would take a gigabyte. Every way to a
parameter leads through its module's table of parameters. Our table puts the weight back into stock's layout before
handing it out. So other code only ever holds stock's weight, writes reach that weight, and a held weight is left alone.
"""

import contextlib
import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime import torch_compat
from ..runtime.cuda.graphs import LOCK

MOST_MOVES, CALM_CALLS = 2, 8
"""A weight that was put back `MOST_MOVES` times keeps stock's layout until `CALM_CALLS` calls pass with no access."""


class _Table(dict[str, Any]):
    """A convolution's table of parameters, which notices every access to the weight."""

    filters: Tensor | None = None
    """An alias of the weight while that is converted. Putting the weight back does not disturb a call that has this."""
    borrower: FrameType | None = None
    """The call that is running known code on this layer. The loan ends with that call, even if Ctrl+C ends it."""
    moves = calm_calls = 0

    def __getitem__(self, name: str) -> Any:
        if name != "weight" or torch_compat.is_compiling():  # which reads either layout, and cannot follow a lock
            return dict.__getitem__(self, name)
        if not _is_running(self.borrower):
            return self.put_back()[name]
        with LOCK:  # or another thread might be converting the weight, which would then move under this call
            return dict.__getitem__(self, name) if self.filters is None else self.filters

    def put_back(self) -> dict[str, Any]:
        """Restore stock's layout, and return a plain copy of the table. The copy counts as holding the weight."""
        with LOCK:
            plain, self.calm_calls, self.borrower = dict(super().items()), 0, None
            if self.filters is not None:
                self.moves += 1
                _move(self, torch.contiguous_format)
            return plain

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return dict, (self.put_back(),)


def _on_a_copy(name: str) -> Callable[..., Any]:
    return lambda table, *args: getattr(table.put_back(), name)(*args)


def _after_putting_back(name: str) -> Callable[..., Any]:
    def method(table: _Table, *args: object, **kwargs: object) -> Any:
        with LOCK:
            table.put_back()
            return getattr(dict, name)(table, *args, **kwargs)

    return method


for _name in ("get", "items", "values", "copy", "__iter__", "__or__", "__ror__"):
    setattr(_Table, _name, _on_a_copy(_name))
for _name in ("__setitem__", "__delitem__", "__ior__", "update", "setdefault", "pop", "popitem", "clear"):
    setattr(_Table, _name, _after_putting_back(_name))


def _move(table: _Table, layout: torch.memory_format) -> None:
    """Give the weight that layout. The whole card is awaited, because any stream may be using the weight."""
    weight = dict.__getitem__(table, "weight")
    wait = functools.partial(torch.cuda.synchronize, weight.device) if weight.is_cuda else lambda: None
    # Outside its own inference mode, the weight could no longer be trained.
    with torch.inference_mode(weight.is_inference()), torch_compat.without_function_modes():
        wait()
        try:
            moved = weight.data.contiguous(memory_format=layout)
        except torch.cuda.OutOfMemoryError:
            if layout is torch.channels_last:
                raise
            in_ram = weight.data.cpu().contiguous()  # a host accesses the weights in order to unload a full card
            _assign(table, map(Tensor.copy_, [weight.data.as_strided(in_ram.shape, in_ram.stride())], [in_ram]), None)
        else:
            wait()
            _assign(table, [moved], moved if layout is torch.channels_last else None)


def _assign(table: _Table, data: Iterable[Tensor], filters: Tensor | None) -> None:
    """Take the weight's new data from `data`, and set it and the filters with no Python, and so no Ctrl+C, between."""
    owners = dict.__getitem__(table, "weight"), table
    list(map(setattr, owners, ("data", "filters"), itertools.chain(data, [filters])))


def peek(layer: nn.Module) -> Any:
    """Return the weight in whichever layout it has now. Only its shape, dtype and device may be used."""
    return dict.get(torch_compat.parameters(layer), "weight")


def is_contiguous_in_stock(conv: nn.Module) -> bool:
    is_converted = getattr(torch_compat.parameters(conv), "filters", None) is not None
    return is_converted or peek(conv) is None or peek(conv).is_contiguous()


def borrow(conv: nn.Module, during: FrameType) -> bool:
    """Lend channels-last filters to the running call `during`, until `give_back`. Return whether there are any."""
    if type(torch_compat.parameters(conv)) is not _Table and not _replace_table(conv):
        return False
    table: Any = torch_compat.parameters(conv)
    table.calm_calls += 1
    if table.calm_calls > CALM_CALLS:
        table.moves = 0
    if table.filters is None:
        with LOCK, contextlib.suppress(torch.cuda.OutOfMemoryError):
            if table.filters is None and table.moves < MOST_MOVES and _may_convert(table):
                _move(table, torch.channels_last)
    table.borrower = during
    return table.filters is not None


def give_back(conv: nn.Module) -> None:
    if type(table := torch_compat.parameters(conv)) is _Table:
        table.borrower = None


def restore(conv: nn.Module) -> None:
    """Give the convolution stock's weight and a plain table again."""
    with LOCK:
        if type(table := torch_compat.parameters(conv)) is _Table:
            torch_compat.set_parameters(conv, table.put_back())


def _is_running(call: FrameType | None) -> bool:
    """Return whether this thread is inside the given call."""
    frame = call and sys._getframe().f_back
    while frame is not None and frame is not call:
        frame = frame.f_back
    return frame is not None


def _replace_table(conv: nn.Module) -> bool:
    """Install our table and return True, unless someone holds the plain one and could reach the weight unnoticed."""
    with LOCK:
        if type(torch_compat.parameters(conv)) is _Table:
            return True
        is_free = not _is_held(vars(conv), torch_compat.PARAMETERS) and _may_convert(torch_compat.parameters(conv))
        if is_free:
            torch_compat.set_parameters(conv, _Table(torch_compat.parameters(conv)))
        return is_free


def _may_convert(table: dict[str, Any]) -> bool:
    """Return whether the weight may be converted now.

    A weight in RAM never is: a CPU's engines read either layout, and an offloaded weight may be pinned to its place.
    """
    is_held = _is_held(table, "weight")
    weight: Any = dict.get(table, "weight")
    if is_held or not (type(weight) is nn.Parameter and weight.is_cuda and weight.is_contiguous()):
        return False
    return not (
        torch.is_grad_enabled() or torch_compat.shares_memory(weight) or torch.cuda.is_current_stream_capturing()
    )


def _is_held(table: dict[str, Any], name: str) -> bool:
    """Return whether anything but the table refers to the entry, even weakly."""
    return _references(table, name) > _references({name: object()}, name)


def _references(table: dict[str, Any], name: str) -> int:
    return sys.getrefcount(dict.get(table, name)) + weakref.getweakrefcount(dict.get(table, name))
