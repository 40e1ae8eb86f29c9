"""Recognise a function by its digest, which is a hash of its syntax tree."""

import ast
import functools
import hashlib
import inspect
import linecache
from collections.abc import Iterator
from types import CodeType
from typing import Any

_NO_EFFECT = ("annotation", "returns", "type_comment", "kind", "decorator_list")


@functools.lru_cache(1024)
def of_code(code: CodeType, file: str) -> str | None:
    """Comments, layout and annotations do not change it; all else does. None if the running code has no source."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return None
    if code not in _code_in(compile(tree, file, "exec", dont_inherit=True)):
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
