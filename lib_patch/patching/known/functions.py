"""Tell whether a running function is one that has been read, and whether what it calls is still the original.

A function's digest (see `digests`) covers only its own text. Its verified digest also requires that nobody has replaced
a function that it calls by name. Rules ask on every call, so the answers are cached.
"""

import contextlib
import dis
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any

from . import digests
from .table import FAMILIES, TABLE

UNKNOWN = "FastNorm does not know "
CHOSEN: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()
"""This maps a host's wrappers that act only because of a flag to that flag, so that a report can name the flag."""
_EVERYONES = {"torch", "einops", "numpy", "xformers", "lib_patch"}


class _Facts:
    """What is cached about one function.

    The facts hold while the function keeps its code and each of `guards`, a namespace with a name and a value, is
    unchanged.
    """

    def __init__(self, function: FunctionType, original: Any) -> None:
        self.code, self.original = function.__code__, original
        self.guards: list[tuple[Any, str, Any]] = []
        self.callees = [] if type(original) is str else list(self._callees(original or function))

    @functools.cached_property
    def digest(self) -> str | None:
        if self.original is None:
            return digests.of_code(self.code, self.code.co_filename)
        return self.original if type(self.original) is str else digest(self.original)

    @functools.cached_property
    def verified_digest(self) -> str | None:
        as_it_is = {name for family in FAMILIES for name in family.called_as_it_is}
        replaced = (
            callee
            for name, callee, home in self.callees
            if name not in as_it_is
            and (getattr(callee, "__name__", None) != name or not (origin(callee) == home or is_own(callee)))
        )
        return None if next(replaced, None) else self.digest

    @functools.cached_property
    def suspects(self) -> list[Any]:
        return [callee for _, callee, _ in self.callees if not is_own(callee)]

    def _callees(self, function: FunctionType) -> Iterator[tuple[str, Any, str]]:
        """Yield each function that is reached through a global name, with its last name and the caller's module."""
        value, guards = None, []
        for step in dis.get_instructions(function):
            if step.opname == "LOAD_GLOBAL":
                value = function.__globals__.get(step.argval)
                guards = [(function.__globals__, step.argval, value)]
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and hasattr(value, "__dict__") and not callable(value):
                guards.append((vars(value), step.argval, vars(value).get(step.argval)))
                value = getattr(value, step.argval, None)
            else:
                value = None
            if callable(value):
                self.guards += guards
                yield step.argval, value, origin(function)


_facts: dict[int, _Facts] = {}  # by id, as a weak dictionary costs a Python call


def _facts_of(function: Any, original: Any = None) -> _Facts | None:
    """Return the function's facts, renewed if they are stale, or None if it is not a plain Python function."""
    found = _facts.get(id(function))
    if found is not None and original is None and found.code is function.__code__:
        for names, name, value in found.guards:
            if names.get(name) is not value:
                original = found.original
                break
        else:
            return found
    if type(function) is not FunctionType:
        return None
    if found is None:
        weakref.finalize(function, _facts.pop, id(function), None)
    _facts[id(function)] = found = _Facts(function, original)
    return found


def digest(function: object) -> str | None:
    """Return the function's digest. A wrapper has a digest of its own, whatever `functools.wraps` says."""
    return found.digest if (found := _facts_of(function)) else None


def verified_digest(function: object) -> str | None:
    """Return the function's digest, or None if somebody has replaced a function that it calls by name."""
    return found.verified_digest if (found := _facts_of(function)) else None


def was_examined(function: object) -> bool:
    """Return whether a rule has asked what this function is, and so may be standing in for it."""
    return id(function) in _facts


def vouch(wrapper: object, original: object) -> None:
    """Declare that the wrapper computes exactly what the original does, so that it gets the original's digest.

    `original` is a function or a digest.
    """
    _facts_of(wrapper, getattr(_facts_of(original), "original", None) or original)


def origin(function: object) -> str:
    """Return the name of the module in which the function was written, whatever `functools.wraps` says."""
    if type(function) is FunctionType:
        return function.__globals__.get("__name__") or ""
    if isinstance(function, functools.partial | MethodType):
        return origin(function.func if isinstance(function, functools.partial) else function.__func__)
    is_native = isinstance(function, type) or type(function).__module__ in ("builtins", "functools")
    return (getattr(function, "__module__", None) or "builtins") if is_native else f"{type(function).__module__}:object"


def is_own(function: object) -> bool:
    """Return whether the function comes with Python, torch or a host, and not from an extension."""
    return _is_own(origin(function))


@functools.lru_cache(1024)
def _is_own(place: str) -> bool:
    home, _, is_object = place.partition(":")
    package = home.partition(".")[0]
    is_pythons = package in sys.stdlib_module_names and not is_object
    return is_pythons or package in _EVERYONES or any(package in family.packages for family in FAMILIES)


def unknown_code(function: object, depth: int = 4) -> Any:
    """Return code that may depend on the tensors' memory layout, or None if there is none.

    The search covers the function itself, and the functions that it wraps or calls by name.
    """
    function = function.__func__ if type(function) is MethodType else function
    if (place := origin(function)).startswith("lib_patch."):
        return None
    if isinstance(function, functools.partial):
        inner = [function.func, *filter(callable, function.keywords.values())]
    elif _is_own(place):
        inner = facts.suspects if (facts := _facts_of(function)) else []
    elif any(digest(function) in role for role in TABLE.values()):
        inner = []
    else:
        return function
    for each in (*inner, *_closure(function)) if depth else ():
        if found := unknown_code(each, depth - 1):
            return found
    return None


def _closure(function: object) -> Iterator[object]:
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # it is empty
            if isinstance(cell.cell_contents, FunctionType | functools.partial):
                yield cell.cell_contents


def globals_of(function: Callable[..., object]) -> dict[str, Any]:
    """Return the global names of a known function, looking through a wrapper that has been vouched for."""
    return getattr(function, "__wrapped__", function).__globals__


def named(function: object) -> str:
    """Return the function's name and module, for a message to the user."""
    return f"{getattr(function, '__name__', type(function).__name__)} in {origin(function).partition(':')[0]}"


def unknown(function: object, setting: str = "") -> str:
    """Return why a fast path leaves alone the layers that run this function.

    `setting` names the user's choice that is the cause, if there is such a choice.
    """
    if setting := setting or (CHOSEN.get(function, "") if type(function) is FunctionType else ""):
        return f"they run under {setting}"
    return f"{UNKNOWN}{named(function)}"
