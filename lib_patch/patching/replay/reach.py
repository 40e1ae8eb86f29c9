"""Find everything that a module's call can read, so that `guard` knows what to watch.

That is the module's layers, their classes, and the names that the traced code looks up, which are found in its
bytecode.
"""

import dis
import functools
import gc
import inspect
import weakref
from collections.abc import Collection, Iterable, Iterator
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...runtime import torch_compat
from .. import edits, known, layer_calls
from .arguments import VALUES
from .tracing import Trace, is_library

ABSENT = object()
_ATTRIBUTE_DEPTH, _GLOBAL_DEPTH = 3, 2
"""Known code reads at most this many containers deep from a layer's attribute, and from a global name."""
_HEAP_TYPE = 1 << 9  # any other class cannot be changed


class Reach:
    """Everything that one call can read, sorted by the way in which a guard checks it.

    Nothing here refers to the module itself or to its patch state, so the module is freed like a stock module.
    """

    def __init__(self, module: nn.Module, trace: Trace, arguments: Iterable[object]) -> None:
        self.holders: list[object] = []
        """These dicts, lists, cells, functions, classes and instances must go on referring to the same objects."""
        self.dicts: list[dict[Any, Any]] = []
        """These dicts must also keep their keys."""
        self.layers: dict[tuple[str, ...], list[dict[str, Any]]] = {}
        """These are the inner modules' `__dict__`s, grouped by the names in them that a call can read."""
        self.tables: list[dict[str, Tensor | None]] = []
        """These are the dicts of parameters and of buffers, and last a dict of all other tensors on the card.

        A guard holds the dicts, and not the parameters and buffers themselves.
        """
        self.globals: dict[tuple[int, str], tuple[dict[str, Any], str]] = {}
        self.attributes: dict[tuple[int, str], tuple[object, str]] = {}
        self.bystanders: list[weakref.ref[Any]] = []
        """These functions among the arguments did not run. They may hold much memory, and need only stay alive."""
        self._trace, self._depths = trace, {id(module): _ATTRIBUTE_DEPTH}
        self._loose: dict[str, Tensor | None] = {}
        self._class(Tensor)
        self._contents(module, unread=torch_compat.HOOK_TABLES.values())  # its own hooks run outside the graph
        for code, scope in trace.scopes.values():
            self._names(code, scope, {})
        self.attributes |= {(id(owner), name): (owner, name) for owner, name in layer_calls.facts()}
        for argument in arguments:
            if callable(argument) and type(argument).__weakrefoffset__ and not self._may_have_run(argument):
                self.bystanders.append(weakref.ref(argument))
            else:
                self.holders.append([argument])
                self._value(argument, _ATTRIBUTE_DEPTH)
        self.tables += filter(None, [self._loose])

    def _may_have_run(self, function: object) -> bool:
        function = getattr(function, "__func__", function)
        code = getattr(function if type(function) is FunctionType else type(function).__call__, "__code__", None)
        return code is None or id(code) in self._trace.scopes

    def _is_new(self, thing: object, depth: int = _ATTRIBUTE_DEPTH) -> bool:
        is_new = self._depths.get(id(thing), 0) < depth
        if is_new:
            self._depths[id(thing)] = depth
        return is_new

    def _contents(self, module: nn.Module, unread: Collection[str] = ()) -> None:
        self._class(type(module))
        for name, value in vars(module).items():
            if type(value) in VALUES or name in torch_compat.IDLE_TABLES or name == edits.STATE or name in unread:
                continue
            if name not in (torch_compat.PARAMETERS, torch_compat.BUFFERS):
                self._value(value, _ATTRIBUTE_DEPTH)
            elif self._is_new(value):
                (self.tables if value else self.holders).append(value)

    def _value(self, value: Any, depth: int) -> None:
        kind = type(value)
        if kind in VALUES or isinstance(value, ModuleType | edits.Rule):
            return
        if isinstance(value, Tensor):
            if value.is_cuda:
                self._loose[str(id(value))] = value
        elif isinstance(value, nn.Module):
            if self._is_new(value):
                names = (name for name in vars(value) if name not in torch_compat.IDLE_TABLES)
                self.holders.append(value)
                self.layers.setdefault(tuple(names), []).append(vars(value))
                self._contents(value)
        elif isinstance(value, type):
            self._class(value)
        elif kind is FunctionType:
            self._function(value)
        elif kind is MethodType or kind is functools.partial:
            if self._may_have_run(value):
                self._inside(value, depth + 1)
        elif isinstance(value, dict | list | tuple | set):
            self._inside(value, depth)
        elif not is_library(kind.__module__) or kind.__name__ in ("SimpleNamespace", "Namespace"):
            self._inside(value, depth + hasattr(value, "__dict__"))  # which has made it keep them in a dict

    def _inside(self, holder: object, depth: int) -> None:
        if self._is_new(holder, depth):
            if type(holder) is not tuple:
                self.holders.append(holder)
            if isinstance(holder, dict) and holder:
                self.dicts.append(holder)
            for value in gc.get_referents(holder):
                self._value(value, depth - 1)

    def _class(self, cls: type) -> None:
        if not (cls.__flags__ & _HEAP_TYPE and self._is_new(cls)):
            return
        (members,) = gc.get_referents(vars(cls))
        self.holders += cls, members
        for name, value in [*members.items()]:
            if type(value) is FunctionType:
                self._function(value, is_stood_in_for="forward" in name)
            elif isinstance(value, dict | list | set) and not name.startswith("__"):
                self._inside(value, 1)
        for base in cls.__bases__:
            self._class(base)

    def _function(self, function: FunctionType, is_stood_in_for: bool = False) -> None:
        """Watch a function that has run.

        A function for which a rule stands in counts as having run, since the rule reads what the function would have
        read.
        """
        matters = is_stood_in_for or id(function.__code__) in self._trace.scopes or known.was_examined(function)
        if not (matters and self._is_new(function)):
            return
        is_a_librarys = is_library(known.origin(function))
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        closure = {name: value for name, cell in cells.items() for value in gc.get_referents(cell)}
        self.holders += [] if is_a_librarys else [function, *cells.values(), *filter(None, [function.__kwdefaults__])]
        for value in closure.values():
            if type(value) is FunctionType:
                self._function(value, is_stood_in_for)
            elif not is_a_librarys:
                self._value(value, _GLOBAL_DEPTH)
        self._names(function.__code__, function.__globals__, closure)

    def _names(self, code: CodeType, scope: dict[str, Any], closure: dict[str, Any]) -> None:
        """Watch each global name and each chain of attributes that the code looks up."""
        module = scope.get("__name__") or ""
        if is_library(module):
            self._torchs_functions(code, scope, module)
            return
        for is_global, first, *rest in _lookups(code):
            value = self._entry(scope, first) if is_global else closure.get(first, ABSENT)
            for name in rest if value is not ABSENT else ():
                found = getattr(value, name, ABSENT)
                if isinstance(value, Tensor | nn.Module) or _is_bound(found):
                    break
                if type(value) is ModuleType and name in vars(value):
                    self._entry(vars(value), name)
                else:
                    self.attributes[id(value), name] = value, name
                value = found
            self._value(value, _GLOBAL_DEPTH)

    def _torchs_functions(self, code: CodeType, scope: dict[str, Any], module: str) -> None:
        """Watch the functions of torch that torch's layers and FastNorm's rules call, since extensions replace them.

        A library's other global names are not watched.
        """
        for is_global, first, *rest in _lookups(code) if module.startswith(("torch.nn.", "lib_patch.")) else ():
            value = scope.get(first) if is_global else None
            for name in rest:
                if value is torch or value is functional:
                    value = self._entry(vars(value), name)
                    self._value(value if type(value) is FunctionType else None, _GLOBAL_DEPTH)

    def _entry(self, scope: dict[str, Any], name: str) -> Any:
        self.globals[id(scope), name] = scope, name
        return scope.get(name, ABSENT)


def _is_bound(value: object) -> bool:
    """Return whether the value is a bound method.

    Each access makes a new method object, so the method's owner must be watched in its place.
    """
    return isinstance(value, MethodType | BuiltinMethodType) and not isinstance(value.__self__, ModuleType | None)


@functools.lru_cache(4096)
def _lookups(code: CodeType) -> frozenset[tuple[Any, ...]]:
    """Return each chain of names in the code, such as `shared.opts.upcast_attn`.

    A chain is a tuple: whether it starts with a global name, and then the names.
    """

    def chains() -> Iterator[tuple[Any, ...]]:
        chain: tuple[Any, ...] = ()
        for step in dis.get_instructions(code):
            if chain and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                chain += (step.argval,)
            elif step.opname != "EXTENDED_ARG":
                yield from filter(None, [chain])
                is_start = step.opname in ("LOAD_GLOBAL", "LOAD_DEREF")
                chain = (step.opname == "LOAD_GLOBAL", step.argval) if is_start else ()

    return frozenset(chains()).union(*map(_lookups, filter(inspect.iscode, code.co_consts)))
