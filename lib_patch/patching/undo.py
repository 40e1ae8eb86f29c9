"""The undo log. Every patch is made through it, so `remove` cannot drift from `apply`."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

_ABSENT = ...  # survives deepcopy and pickle by identity
_LOG = "_fastnorm_undo"


class UndoLog:
    """Steps to run in reverse. They take the owner as an argument and hold no reference to it, so a
    log kept on a module makes no cycle, and a deep copy of the module gets a log that works on the copy.
    """

    def __init__(self) -> None:
        self._steps: list[Callable[[Any], None]] = []

    def record(self, step: Callable[..., None], **arguments: Any) -> None:
        self._steps.append(functools.partial(step, **arguments))

    def undo(self, owner: Any = None) -> None:
        while self._steps:
            self._steps.pop()(owner)

    def replace(self, target: Any, name: str, value: Any) -> None:
        """Set an attribute of something that outlives the log: a Python module, a class, the host's options."""
        self.record(lambda _, **change: _put_back(target, **change), **_change(target, name, value))
        setattr(target, name, value)

    def wrap(self, target: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Route calls of `target.name` through `wrapper(original, *args, **kwargs)`."""
        original = getattr(target, name)
        active = True

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs) if active else original(*args, **kwargs)

        def switch_off(_: Any) -> None:  # whoever wraps it after us keeps our function in their chain
            nonlocal active
            active = False

        self.record(switch_off)
        self.replace(target, name, wrapped)


def _change(target: Any, name: str, value: Any) -> dict[str, Any]:
    return {"name": name, "ours": value, "previous": vars(target).get(name, _ABSENT)}


def _put_back(target: Any, name: str, ours: Any, previous: Any) -> None:
    if vars(target).get(name, _ABSENT) is not ours:
        return  # someone else's patch now
    if previous is _ABSENT:
        delattr(target, name)
    else:
        setattr(target, name, previous)


def log_of(module: nn.Module) -> UndoLog:
    return vars(module).setdefault(_LOG, UndoLog())


def is_patched(module: nn.Module) -> bool:
    return _LOG in vars(module)


def restore(module: nn.Module) -> None:
    """Undo every change to this one module."""
    if is_patched(module):
        vars(module).pop(_LOG).undo(module)


def set_attribute(module: nn.Module, name: str, value: Any) -> None:
    log_of(module).record(_put_back, **_change(module, name, value))
    setattr(module, name, value)


def keep_hook(module: nn.Module, handle: Any) -> None:
    log_of(module).record(_remove_hook, handle=handle)


def _remove_hook(module: nn.Module, handle: Any) -> None:
    handle.remove()
