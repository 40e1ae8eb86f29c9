"""Find modules, classes and functions by name in a WebUI whose version may not have them."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn


def module_at(root: object, *paths: str) -> nn.Module | None:
    """Return the module at the first of these dotted paths that leads to a module, or None."""
    return next((found for path in paths if isinstance(found := _walk(root, path.split(".")), nn.Module)), None)


def locate(names: Iterable[str]) -> Iterator[tuple[Any, str]]:
    """Yield the owner and the last name of each "module:dotted.name" that this version of the host has imported."""
    for name in names:
        module, _, path = name.partition(":")
        *steps, last = path.split(".")
        if hasattr(owner := _walk(sys.modules.get(module), steps), last):
            yield owner, last


def _walk(root: object, steps: Iterable[str]) -> Any:
    for step in steps:
        root = getattr(root, step, None)
    return root
