"""Find the patterns in any module's traced forward, nn.Sequential's too, and run its graph with them fused."""

import functools
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from ..ops import backends
from . import forwards, layers, patterns, tracing

_FUNCTIONS = {  # torch's functions, and the names of tensors' methods
    spelling: cls
    for cls, (name, *_) in patterns.ACTIVATIONS.items()
    for spelling in (getattr(functional, name), getattr(torch, name, name), name)
}
_JOINS = {torch.add: operator.add, "add": operator.add, torch.sub: operator.sub, "sub": operator.sub}


class _Plan(NamedTuple):
    inputs: list[fx.Node]
    steps: list[tuple[fx.Node, list[fx.Node]]]  # each with the values that it is the last to need
    output: Any
    fusions: list[str]


def patch(module: nn.Module) -> None:
    if any(isinstance(child, layers.TYPES) for child in module.children()) and _plan(tracing.describe(module)):
        forwards.install(module, _forward)


def fusions(module: nn.Module) -> list[str]:
    """Such as "conv1 + LeakyReLU"."""
    plan = _plan(tracing.describe(module)) if forwards.installed(module) is _forward else None
    return plan.fusions if plan else []


def _forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """The module is described on every call, so the graph follows whatever is done to it."""
    plain = not kwargs and not backends.is_recorded(*args) and all(isinstance(x, Tensor) and x.is_cpu for x in args)
    plan = _plan(tracing.describe(module)) if plain else None
    if plan is None or len(args) != len(plan.inputs):
        return type(module).forward(module, *args, **kwargs)
    values = dict(zip(plan.inputs, args, strict=True))
    for node, finished in plan.steps:
        values[node] = _run(module, node, *fx.map_arg((node.args, node.kwargs), values.__getitem__))
        for other in finished:
            del values[other]
    return fx.map_arg(plan.output, values.__getitem__)


def _run(module: nn.Module, node: Any, args: Any, kwargs: Any) -> Any:
    if node.op == "call_function":
        return node.target(*args, **kwargs)
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    member: Any = module._modules[node.target] if node.target in module._modules else getattr(module, node.target)
    return member if node.op == "get_attr" else member(*args, **kwargs)


@functools.lru_cache(maxsize=256)
def _plan(description: tracing.Description) -> _Plan | None:
    graph = tracing.trace(description)
    if graph is None:
        return None
    children = dict(description.children)
    calls = [node for node in graph.nodes if node.op == "call_module" and len(node.args) == 1 and not node.kwargs]
    layer_calls = [node for node in calls if issubclass(children[node.target], layers.TYPES)]
    found = [name for node in layer_calls if (name := _fuse(graph, node, children))]
    *nodes, output = graph.nodes
    last_users = {value: node for node in graph.nodes for value in node.all_input_nodes}
    steps = [(node, [value for value in node.all_input_nodes if last_users[value] is node]) for node in nodes]
    inputs = [node for node in nodes if node.op == "placeholder"]
    return _Plan(inputs, steps[len(inputs) :], output.args[0], found) if found else None


def _fuse(graph: fx.Graph, layer: Any, children: dict[Any, type]) -> str | None:
    """Only neighbours fuse: a step between them might change the layer's input in place."""
    chain, (join, other) = [layer], _join_after(layer)
    if join is not None:
        chain.append(layer.next)
    cls, activation = _activation_after(chain[-1], children)
    if cls is not None and patterns.can_follow(children[layer.target], join is not None, cls):
        chain.append(chain[-1].next)
    elif join is not None and patterns.can_follow(children[layer.target], True, None):
        cls = activation = None
    else:
        return None

    name = " + ".join(filter(None, (layer.target, patterns.JOINS.get(join), getattr(cls, "__name__", None))))
    with graph.inserting_before(layer):
        layer_value, activation = (
            graph.create_node("get_attr", part) if isinstance(part, str) else part
            for part in (layer.target, activation)
        )
        fused = graph.call_function(patterns.run, (layer_value, layer.args[0], join, other, activation))
    chain[-1].replace_all_uses_with(fused)
    for node in reversed(chain):
        graph.erase_node(node)
    return name


def _join_after(node: Any) -> tuple[Any, Any]:
    """The function of `patterns.JOINS` that alone uses `node`, and its other operand."""
    step = node.next
    join = _JOINS.get(step.target, step.target) if step.op in ("call_function", "call_method") else None
    if list(node.users) == [step] and join in patterns.JOINS and len(step.args) == 2 and not step.kwargs:
        first, second = step.args
        if first is node and isinstance(second, fx.Node) and second is not node:
            return join, second
        if second is node and isinstance(first, fx.Node) and first is not node and join is operator.add:
            return patterns.add_to, first
    return None, None


def _activation_after(node: Any, children: dict[Any, type]) -> tuple[type | None, Any]:
    """The class of the activation that alone uses `node`, and the child's name or an instance that does the same."""
    step = node.next
    if list(node.users) != [step] or step.all_input_nodes != [node] or step.args[:1] != (node,):
        return None, None
    if step.op == "call_module":
        return (children[step.target], step.target) if len(step.args) == 1 and not step.kwargs else (None, None)
    cls = _FUNCTIONS.get(step.target) if step.op != "output" else None
    try:
        return cls, cls and cls(*step.args[1:], **step.kwargs)
    except (TypeError, ValueError, AssertionError):  # torch will say so itself
        return None, None
