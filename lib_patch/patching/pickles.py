"""How patched models are pickled. `revive` is the one internal name that a pickle holds, so it must never move.

Whatever an earlier release pickled is handed on to the package `migrations`.
"""

import copyreg
import dataclasses
import importlib
import sys
from importlib.machinery import ModuleSpec
from typing import Any

from .registry import RULES, Rule
from .state import Options, PatchState

OLD_KEYS = frozenset({"_fastnorm", "_fastnorm_undo"})
"""A module that has one of these attributes was patched by an earlier release, and is not migrated yet."""
_GONE = (
    "blocks channels_last classes forwards graphs layers model norm response_norm spatial_transformer state_dict undo"
)
_FIRST_RELEASE = {"cpu", "cpu.packs", "ops._group_norm", *(f"patching.{name}" for name in _GONE.split())}
"""The modules that the first release's pickles name, and that no longer exist."""


def revive(kind: str, *details: Any) -> object:
    """Rebuild a rule's "hook", a module's "state", or a blank "instance" of the subclass that rules made of a class.

    Earlier releases wrote a rule's name in place of the kind.
    """
    if kind == "hook":
        return rule_named(*details)
    if kind == "state":
        options, rules, least_input = details
        return PatchState(options=Options(**options), rules=rules, least_input=least_input)
    if kind == "instance":
        cls, *names = details
        for rule in map(rule_named, names):
            cls = rule.of(cls)  # type: ignore[attr-defined]
        return object.__new__(cls)
    return migrations().revive(kind, *details)


def _reduce_state(state: PatchState) -> tuple[Any, ...]:
    options = {field.name: getattr(state.options, field.name) for field in dataclasses.fields(Options)}
    return revive, ("state", options, state.rules, state.least_input)


def rule_named(name: str) -> Rule:
    """Return the rule of that name, which may be one that only earlier releases made."""
    if name not in RULES:
        migrations()
    return RULES[name]


def migrations() -> Any:
    """Import the migrations and return them. They are loaded only when an old pickle is met."""
    return importlib.import_module(".migrations", __package__)


class _Finder:
    """Lets pickle import the first release's modules, whose contents the migrations supply."""

    @staticmethod
    def find_spec(name: str, *_: object) -> ModuleSpec | None:
        package, _dot, path = name.partition(".")
        is_gone = package == "lib_patch" and path in _FIRST_RELEASE
        return ModuleSpec(name, migrations().Loader(), is_package=True) if is_gone else None


copyreg.pickle(PatchState, _reduce_state)
sys.meta_path.append(_Finder)
