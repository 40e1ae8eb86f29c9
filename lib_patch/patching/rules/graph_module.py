"""Fuse layers with their epilogues in a `torch.fx.GraphModule`, whose graph shows all that the module does."""

import copy
import functools
import operator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from ...runtime import torch_compat
from .. import edits
from . import epilogues

_FUNCTIONS = {  # torch's functions, and the names of tensors' methods
    spelling: cls
    for cls, (name, *_) in epilogues.ACTIVATIONS.items()
    for spelling in (getattr(functional, name), getattr(torch, name, name), name)
}
_JOINS = {torch.add: operator.add, "add": operator.add, torch.sub: operator.sub, "sub": operator.sub}


class _Rule(edits.Rule):
    """Replaces the forward on the GraphModule's own class. `recompile` replaces it again, which ends our fusion."""

    def make(self, module: Any) -> None:
        self.undo(module)
        stock = type(module).forward
        if module.graph.python_code("self").src != module.code:  # edited, and not yet recompiled
            return
        graph, activations = copy.deepcopy(module.graph), set[type]()
        calls = [node for node in graph.nodes if _is_layer_call(node)]
        names = [name for node in calls if (name := _fuse(module, graph, node, activations))]
        if not names:
            return
        fused = type(fx.GraphModule(module, graph)).forward

        @functools.wraps(stock)
        def forward(self: nn.Module, *args: object, **kwargs: object) -> Any:
            fuses = not torch_compat.is_tracing() and all(map(epilogues.is_torchs, activations))
            return (fused if fuses else stock)(self, *args, **kwargs)

        vars(forward)["fusions"] = names
        type(module).forward = forward

    def undo(self, module: Any) -> None:
        if _fusions(module):
            type(module).forward = type(module).forward.__wrapped__


def _fusions(module: nn.Module) -> list[str]:
    return vars(type(module).forward).get("fusions", [])


def _is_layer_call(node: fx.Node) -> bool:
    return node.op == "call_module" and len(node.args) == 1 and not node.kwargs


def _fuse(module: nn.Module, graph: fx.Graph, node: Any, activations: set[type]) -> str | None:
    """Fuse a layer's call with the steps right after it, and return the fusion's name or None.

    Only neighbours fuse, because a step between them might change the layer's input in place.
    """
    if node.users == {} or not epilogues.can_follow(layer := module.get_submodule(node.target), False, None):
        return None
    chain, (join, other) = [node], _join_after(node)
    if join is not None:
        chain.append(node.next)
    cls, activation = _activation_after(module, chain[-1])
    if cls is not None and epilogues.can_follow(layer, join is not None, cls):
        chain.append(chain[-1].next)
        activations.add(cls)
    elif join is not None and epilogues.can_follow(layer, True, None):
        cls = activation = None
    else:
        return None

    def run(layer: nn.Module, x: Tensor, other: Tensor | None, child: nn.Module | None) -> Any:
        return epilogues.run(layer, x, join, other, activation if child is None else child)

    with graph.inserting_before(node):
        child = graph.create_node("get_attr", activation) if isinstance(activation, str) else None
        fused = graph.call_function(run, (graph.create_node("get_attr", node.target), node.args[0], other, child))
    name = " + ".join(filter(None, (node.target, epilogues.JOINS.get(join), getattr(cls, "__name__", None))))
    chain[-1].replace_all_uses_with(fused)
    for step in reversed(chain):
        graph.erase_node(step)
    return name


def _join_after(node: fx.Node) -> tuple[Any, Any]:
    """Return the function of `epilogues.JOINS` that alone uses `node`, and its other operand, or two Nones."""
    step = node.next
    join = _JOINS.get(step.target, step.target) if step.op in ("call_function", "call_method") else None
    if list(node.users) == [step] and join in epilogues.JOINS and len(step.args) == 2 and not step.kwargs:
        first, second = step.args
        if first is node and isinstance(second, fx.Node) and second is not node:
            return join, second
        if second is node and isinstance(first, fx.Node) and first is not node and join is operator.add:
            return epilogues.add_to, first
    return None, None


def _activation_after(module: nn.Module, node: Any) -> tuple[type | None, Any]:
    """Return the class of the activation that alone uses `node`, and its child's name or an equivalent instance."""
    step = node.next
    if list(node.users) != [step] or step.all_input_nodes != [node] or step.args[:1] != (node,):
        return None, None
    if step.op == "call_module":
        return (type(module.get_submodule(step.target)), step.target) if _is_layer_call(step) else (None, None)
    cls = _FUNCTIONS.get(step.target) if step.op != "output" else None
    try:
        return cls, cls and cls(*step.args[1:], **step.kwargs)
    except (TypeError, ValueError, AssertionError):  # torch will say so itself
        return None, None


def _applies(module: nn.Module, options: edits.Options) -> bool:
    """Leave a subclass of GraphModule alone, because it may have a forward of its own."""
    return (
        options.fuse and options.on_cpu and type(module).__base__ is fx.GraphModule and "forward" in vars(type(module))
    )


RULE = _Rule("graph module", applies=_applies, fusions=_fusions)
