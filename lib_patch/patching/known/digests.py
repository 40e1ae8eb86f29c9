"""Recognise a function by its formula: a digest of its syntax tree."""

import ast
import hashlib
import inspect
import linecache
import weakref
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

UNKNOWN = "FastNorm does not know "
CHOSEN: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()
"""A host's wrappers that do something only because of a flag, and that flag."""
_NO_EFFECT = ("annotation", "returns", "type_comment", "kind", "decorator_list")
_formulas: dict[int, tuple[CodeType, str | None]] = {}  # by id, as a weak dictionary costs a Python call


def formula(function: Any) -> str | None:
    """Comments, layout and annotations do not change it; all else does.

    A wrapper has its own, whatever `functools.wraps` says.
    None if the running code has no source.
    """
    found = _formulas.get(id(function))
    if found is not None and found[0] is function.__code__:
        return found[1]
    if type(function) is not FunctionType:
        return None
    return _remember(function, _digest(function.__code__))


def vouch(wrapper: Any, original: Any) -> None:
    """A host's adapter knows that this wrapper computes just what the original does."""
    _remember(wrapper, formula(original))


def _remember(function: Any, digest: str | None) -> str | None:
    weakref.finalize(function, _formulas.pop, id(function), None)
    _formulas[id(function)] = function.__code__, digest
    return digest


def _digest(code: CodeType) -> str | None:
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:
        return None
    if code not in _code_in(compile(tree, code.co_filename, "exec", dont_inherit=True)):
        return None  # the file has changed since it was imported
    found = [node for node in ast.walk(tree) if _first_line(node) == code.co_firstlineno]
    return digest_of(found[0]) if len(found) == 1 else None


def digest_of(node: Any) -> str:
    """Of a function's or a lambda's node."""
    body = [node.body] if isinstance(node, ast.Lambda) else node.body[bool(ast.get_docstring(node)) :]
    return hashlib.sha256(repr(_spelled([node.args, *body])).encode()).hexdigest()[:16]


def _first_line(node: ast.AST) -> int | None:
    if isinstance(node, ast.FunctionDef):
        return node.decorator_list[0].lineno if node.decorator_list else node.lineno
    return node.lineno if isinstance(node, ast.Lambda) else None


def _code_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _code_in(inner)


def _spelled(node: Any) -> Any:
    """Unlike `ast.dump`, the same in every version of Python."""
    if isinstance(node, list):
        return [*map(_spelled, node)]
    if not isinstance(node, ast.AST):
        return node
    fields = [(name, value) for name, value in ast.iter_fields(node) if value not in (None, [])]
    return type(node).__name__, [(name, _spelled(value)) for name, value in fields if name not in _NO_EFFECT]


def globals_of(function: Any) -> dict[str, Any]:
    """Of a function with a known formula, which may be inside a wrapper that has the same."""
    return getattr(function, "__wrapped__", function).__globals__


def origin(function: Any) -> str:
    """The module in which a function was written, whatever `functools.wraps` says."""
    return getattr(function, "__globals__", {}).get("__name__") or type(function).__module__


def unknown(function: Any, setting: str = "") -> str:
    """Why a fast path leaves the layers that run this function. `setting` is the user's choice that is the cause."""
    if setting := setting or (CHOSEN.get(function, "") if type(function) is FunctionType else ""):
        return f"they run under {setting}"
    return f"{UNKNOWN}{getattr(function, '__name__', type(function).__name__)} in {origin(function)}"
