"""Turn the dict that earlier releases kept on a patched module into a `PatchState`.

The dict lies under another key, so until it is converted, today's rules take the module for a stock one.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from ...runtime import torch_compat
from .. import edits, pickles
from ..state import STATE, Options, PatchState

OLD_STATE = "_fastnorm"
OPTION_NAMES = tuple(field.name for field in dataclasses.fields(Options))


class _ConvertingHook:
    """Stands in for a hook until its first call, because pickle gives no notice when it loads a stock class."""

    def __init__(self, hook: edits.Hook) -> None:
        self.hook, self.__name__ = hook, hook.__name__

    def __call__(self, module: nn.Module, *args: object) -> object:
        if not torch_compat.is_tracing():
            convert_all(module)
        return self.hook(module, *args)

    def __reduce__(self) -> tuple[object, ...]:
        return pickles.revive, (self.hook.name,)


def revive(name: str, stock: type | None = None) -> object:
    """Return what an earlier release meant by a rule's name: its hook, or a blank instance of its subclass."""
    rule: Any = pickles.rule_named(name)
    return _ConvertingHook(rule) if stock is None else once_loaded(object.__new__(rule.of(stock)), convert_all)


def once_loaded(module: nn.Module, action: Callable[[nn.Module], None]) -> nn.Module:
    """Have `action` run once pickle has filled the blank module. Pickle looks for `__setstate__` on the instance."""
    vars(module)["__setstate__"] = functools.partial(_set_state, module, action)
    return module


def _set_state(module: nn.Module, action: Callable[[nn.Module], None], state: dict[str, object]) -> None:
    del vars(module)["__setstate__"]
    module.__setstate__(state)
    action(module)


def convert_all(model: nn.Module | None) -> None:
    """Convert the model and all its layers, because a fused block does not call its layers' hooks."""
    if model is not None and "training" in vars(model):  # or else pickle has yet to fill it
        convert(model)
        for child in torch_compat.children(model).values():
            convert_all(child)


def convert(module: nn.Module) -> None:
    """Convert one module's dict, if it has one, and give the module its real hooks."""
    own = vars(module)
    if old := own.pop(OLD_STATE, None):
        options = Options(**{name: old[name] for name in OPTION_NAMES if name in old})
        own.setdefault(STATE, PatchState(options=options, rules=old.get("rules", ()), least_input=old.get("least", 0)))
    for name in torch_compat.HOOK_TABLES.values():
        table = getattr(module, name)
        table.update({key: each.hook for key, each in table.items() if type(each) is _ConvertingHook})
