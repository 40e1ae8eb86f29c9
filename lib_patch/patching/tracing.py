"""Record one module's forward as a torch.fx graph, with no effect on the module and nothing assumed about it.

fx's usual tracer patches nn.Module for every thread, and freezes whatever Python it runs through. Here the forward's
code runs on stand-ins that hold only a `Description`, and can reach nothing else but torch, whose calls are recorded.
So a graph is right for every module with that description, and code that needs more fails to trace.
"""

import dis
import itertools
import operator
import re
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import fx, nn

_CONSTANTS = (bool, int, float, str, type(None))
_BUILTINS = {"len": len, "range": range, "enumerate": enumerate, "zip": zip}
# What a graph would lose: writes, nested functions, `try` and `with`.
_UNRECORDED = re.compile("(STORE|DELETE)_(ATTR|GLOBAL)|MAKE_FUNCTION|YIELD|SETUP_|EXC_INFO")


class Description(NamedTuple):
    forward: Any
    children: tuple[tuple[str, type], ...]
    is_sequence: bool
    tensors: tuple[str, ...]
    constants: tuple[tuple[str, Any], ...]


def describe(module: nn.Module) -> Description:
    forward, attributes = type(module).forward, vars(module)
    names = getattr(getattr(forward, "__code__", None), "co_names", ())
    tensors = module._parameters | module._buffers
    known = {name: value for name, value in (module._modules | tensors).items() if value is None} | attributes
    return Description(
        forward,
        tuple((name, type(child)) for name, child in module._modules.items()),
        getattr(type(module), "__iter__", None) is nn.Sequential.__iter__,
        tuple(name for name in names if tensors.get(name) is not None),
        tuple((name, known[name]) for name in names if name in known and type(known[name]) in _CONSTANTS),
    )


def trace(description: Description) -> fx.Graph | None:
    """The graph of a call with every argument given, or None. Children are called, not entered."""
    forward = description.forward
    if not isinstance(forward, FunctionType) or forward.__closure__ or not _is_recordable(forward):
        return None
    tracer, code = _Tracer(fx.Graph()), forward.__code__
    scope: dict[str, Any] = {
        name: _Namespace(tracer, forward.__globals__[name])
        for name in code.co_names
        if _is_torch(forward.__globals__.get(name))
    }
    inputs = [tracer.create_proxy("placeholder", name, (), {}) for name in code.co_varnames[1 : code.co_argcount]]
    try:
        result = FunctionType(code, scope | {"__builtins__": _BUILTINS})(_StandIn(tracer, description), *inputs)
        _check_unshared(result if type(result) is tuple else [result])
        tracer.graph.output(tracer.create_arg(result))
    except Exception:
        return None
    return tracer.graph


def _is_recordable(forward: FunctionType) -> bool:
    """`is` cannot be intercepted, so it may test only an attribute, as in `self.skip is None`."""
    steps = [step.opname for step in dis.get_instructions(forward) if step.opname != "LOAD_CONST"]
    return not any(
        _UNRECORDED.search(step) or ((step == "IS_OP" or "NONE" in step) and before != "LOAD_ATTR")
        for before, step in itertools.pairwise(steps)
    )


def _is_torch(value: Any) -> bool:
    return isinstance(value, ModuleType) and value.__name__.partition(".")[0] == "torch"


def _check_unshared(values: Any) -> None:
    if not all(isinstance(value, (fx.Proxy, *_CONSTANTS)) for value in values):
        raise TypeError("whoever gets a list may change it")


class _Value(fx.Proxy):
    """fx would record `a += b` as `a + b`."""

    def __getattr__(self, name: str) -> Any:
        return _Attribute(self, name)


class _Attribute(_Value, fx.proxy.Attribute):
    pass


def _record_in_place(name: str) -> None:
    def method(self: _Value, other: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", getattr(operator, name), (self, other), {})

    setattr(_Value, f"__{name}__", method)


for _name in (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
):
    _record_in_place(f"i{_name}")


class _Tracer(fx.proxy.GraphAppendingTracer):
    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Value(node, self)


class _Callable:
    def __init__(self, tracer: _Tracer, kind: str, target: Any) -> None:
        self.__tracer, self.__kind, self.__target = tracer, kind, target

    def __call__(self, *args: Any, **kwargs: Any) -> fx.Proxy:
        if self.__kind == "call_module":
            _check_unshared([*args, *kwargs.values()])
        return self.__tracer.create_proxy(self.__kind, self.__target, args, kwargs)

    def __bool__(self) -> bool:
        raise TypeError("an empty Sequential is false")


class _Namespace:
    def __init__(self, tracer: _Tracer, module: ModuleType) -> None:
        self.__tracer, self.__module = tracer, module

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.__module, name)
        if _is_torch(value):
            return _Namespace(self.__tracer, value)
        return _Callable(self.__tracer, "call_function", value) if callable(value) else value


class _StandIn:
    def __init__(self, tracer: _Tracer, description: Description) -> None:
        children = {name: _Callable(tracer, "call_module", name) for name, _ in description.children}
        self.__sequence: Any = list(children.values()) if description.is_sequence else None
        tensors = {name: tracer.create_proxy("get_attr", name, (), {}) for name in description.tensors}
        vars(self).update(children | tensors | dict(description.constants))

    def __iter__(self) -> Iterator[_Callable]:
        return iter(self.__sequence)
