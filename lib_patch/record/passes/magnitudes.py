"""Estimate how large a node's values are before it is computed.

A norm's result has the size of its weights, whatever came before. So the weights alone tell roughly how large each
later sum gets, if their signs are taken to be random. A *magnitude* is a root mean square.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...runtime import torch_compat
from ..nodes.attention import Attention
from ..nodes.graph import Node, Value, is_map, ordered
from ..nodes.norms import GroupNorm, RmsNorm
from ..nodes.weighted import Weighted
from ..nodes.weights import Weight

CREST = 8
"""A tensor's largest value is taken to be so many times its magnitude."""


def estimate(targets: Sequence[Node]) -> dict[Node, float]:
    """Return the true magnitude of each target, and of all that it is made from since the last norm."""
    needed, waiting = set[Node](), list(targets)
    while waiting:
        if (node := waiting.pop()) not in needed:
            needed.add(node)
            waiting += _sources(node)
    nodes = [node for node in ordered(targets) if node in needed]
    weights = [w.original() for n in nodes if isinstance(n, Weighted | GroupNorm) for w in (n.weight, n.bias) if w]
    values = [node for node in nodes if type(node) is Value]
    sizes = dict(zip(weights, _root_mean_squares(weights), strict=True))
    found: dict[Node, float] = {
        node: peak / node.scale / (CREST if node.shape else 1)
        for node, peak in zip(values, norms([node.value for node in values], math.inf), strict=True)
    }
    for node in nodes:
        if node not in found:
            found[node] = _magnitude(node, [found[source] for source in _sources(node)], sizes)
    return found


def _sources(node: Node) -> list[Node]:
    return [] if isinstance(node, GroupNorm | RmsNorm) else node.inputs[2:3] if type(node) is Attention else node.inputs


def _magnitude(node: Node, inputs: list[float], sizes: dict[Weight, float]) -> float:
    if isinstance(node, Weighted | GroupNorm):
        weight = sizes[node.weight.original()] if node.weight else 1.0
        product = (
            weight * inputs[0] * math.sqrt(node.weight.shape[1:].numel()) if isinstance(node, Weighted) else weight
        )
        return math.hypot(product, sizes[node.bias.original()] if node.bias else 0)
    if is_map(node, "add", "sub"):
        return math.hypot(*inputs)
    if is_map(node, "mul", "gain"):
        return math.prod(inputs) * abs(node.number)
    return 1.0 if is_map(node, "sigmoid", "tanh", "softmax") else max(inputs, default=1.0)


def _root_mean_squares(weights: list[Weight]) -> list[float]:
    tensors = [weight.tensor if weight.tensor.itemsize > 1 else weight.get() for weight in weights]
    lengths = zip(tensors, norms(tensors, 2), strict=True)  # a length that fp16 cannot hold is measured again
    return [(n if n < math.inf else norms([x.float()], 2)[0]) / math.sqrt(x.numel()) for x, n in lengths]


def norms(tensors: Sequence[Tensor], order: float) -> list[float]:
    """Return each tensor's norm, with a few launches and one wait for all that share a device and a dtype."""
    found = [0.0] * len(tensors)
    for kind in {(x.device, x.dtype) for x in tensors}:
        places = [i for i, x in enumerate(tensors) if (x.device, x.dtype) == kind]
        results = torch.stack(torch_compat.norms_of([tensors[i] for i in places], order)).tolist()
        for place, result in zip(places, results, strict=True):
            found[place] = result
    return found
