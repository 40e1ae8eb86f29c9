"""`revive` is the one internal name that FastNorm puts into a pickle. It must never move."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from typing import Any

from .registry import RULES

_GONE = (
    "blocks channels_last classes forwards graphs layers model norm response_norm spatial_transformer state_dict undo"
)
_FIRST_RELEASE = {"cpu", "cpu.packs", "ops._group_norm", *(f"patching.{name}" for name in _GONE.split())}
"""The modules that its pickles name."""


def revive(rule: str, stock: Any = None, *outer_rules: str) -> Any:
    """A hook, or a blank instance of the rule's subclass of `stock`, with any further rules' subclasses on top."""
    if stock is None:
        return named(rule)
    for name in (rule, *outer_rules):
        stock = named(name).of(stock)
    return object.__new__(stock)


def named(rule: str) -> Any:
    if rule not in RULES:
        migrations()
    return RULES[rule]


def migrations() -> Any:
    """The migrations, which are loaded only when an old pickle is met."""
    return importlib.import_module(".migrations", __package__)


class _Finder:
    @staticmethod
    def find_spec(name: str, *rest: Any) -> ModuleSpec | None:
        package, _, path = name.partition(".")
        return (
            ModuleSpec(name, migrations(), is_package=True)
            if package == "lib_patch" and path in _FIRST_RELEASE
            else None
        )


sys.meta_path.append(_Finder)
