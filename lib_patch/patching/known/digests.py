"""Compute a function's digest: a hash of its syntax tree, which identifies the function across hosts and versions."""

import ast
import functools
import hashlib
import inspect
import linecache
from collections.abc import Iterator
from types import CodeType

_NO_EFFECT = ("annotation", "returns", "type_comment", "kind", "decorator_list")


@functools.lru_cache(1024)
def of_code(code: CodeType, file: str) -> str | None:
    """Return the digest of running code, or None if its source cannot be found.

    Comments, docstrings, formatting, annotations and decorators do not change a digest. Every other edit does.
    """
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return None
    if code not in _code_in(compile(tree, file, "exec", dont_inherit=True)):
        return None  # the file has changed since it was imported
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda))
    found = [node for node in functions if _first_line(node) == code.co_firstlineno]
    return digest_of(found[0]) if len(found) == 1 else None


def digest_of(node: ast.FunctionDef | ast.Lambda) -> str:
    """Return the digest of a function's or a lambda's syntax tree."""
    body = [node.body] if isinstance(node, ast.Lambda) else node.body[bool(ast.get_docstring(node)) :]
    return hashlib.sha256(repr(_spelled([node.args, *body])).encode()).hexdigest()[:16]


def _first_line(node: ast.FunctionDef | ast.Lambda) -> int:
    return node.decorator_list[0].lineno if isinstance(node, ast.FunctionDef) and node.decorator_list else node.lineno


def _code_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _code_in(inner)


def _spelled(node: object) -> object:
    """Return a syntax tree as nested tuples which, unlike `ast.dump`, are the same in every version of Python."""
    if isinstance(node, list):
        return [*map(_spelled, node)]
    if not isinstance(node, ast.AST):
        return node
    fields = [(name, value) for name, value in ast.iter_fields(node) if value not in (None, [])]
    return type(node).__name__, [(name, _spelled(value)) for name, value in fields if name not in _NO_EFFECT]
