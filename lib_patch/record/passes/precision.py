"""Keep a graph in fp16 from overflowing: widen attention, and scale the residual stream down as far as it needs.

The *residual stream* is each sum that a group norm reads, and all that is added to it. A norm ignores the scale of its
input, provided that its `eps` is scaled too. The scale goes into copies of the weights, where small ones would become
subnormal and lose digits. So a stream is scaled only as far as its weights say that it must be.
"""

import math

import torch

from ..nodes.attention import Attention
from ..nodes.graph import Map, Node, Value, gain, is_map, ordered, rewrite
from ..nodes.moves import Join, Move
from ..nodes.norms import GroupNorm
from ..nodes.output import Output
from ..nodes.weighted import Weighted
from . import magnitudes

TARGET = 2.0**7
"""The most that a scaled stream's estimated magnitude may be. Its peaks are larger, and fp16 ends at 65504."""
SMALLEST = 2.0**-14


def widened(outputs: list[Output]) -> list[Output]:
    """Compute attention's inputs in float32, from the group norm before them on.

    An encoder's scores can reach 2e6, where even a query's rounding to fp16 changes the result.
    """
    nodes, wide = ordered(outputs), set[Node]()
    for node in reversed(nodes):
        if type(node) is Attention or is_map(node, "product") or (node in wide and _passes_width_on(node)):
            wide.update(node.inputs)

    def change(node: Node, original: Node) -> Node:
        if type(node) is Attention:
            return node.replace(is_wide=True)
        if isinstance(node, Move | Output):
            return node.replace(dtype=node.inputs[0].dtype)
        if original in wide and (type(node) is GroupNorm or _passes_width_on(node)):
            return node.replace(dtype=torch.promote_types(node.dtype, torch.float32))
        return node

    return rewrite(outputs, change, nodes) if wide else outputs


def _passes_width_on(node: Node) -> bool:
    return isinstance(node, Map | Move | Join) or (isinstance(node, Weighted) and node.is_pointwise())


def streams(outputs: list[Output], is_open: bool) -> dict[Node, float]:
    """Return each fp16 node of a residual stream, with the largest magnitude that it is estimated to become part of.

    If the graph `is_open`, the outputs' consumers are still to come, and any of them may be a norm.
    """
    nodes = ordered(outputs)
    normed: set[Node] = {output.inputs[0] for output in outputs if is_open}
    stream = set(normed)
    for node in reversed(nodes):
        linear = [node.inputs[i] for i in node.linear_in]
        if node in normed and is_map(node, "add", "sub"):
            stream.add(node)
        normed.update(node.inputs if type(node) is GroupNorm else linear if node in normed else ())
        stream.update(linear if node in stream and not isinstance(node, Weighted) else ())
    members = [node for node in nodes if node in stream and node.dtype is torch.float16]
    peaks = magnitudes.estimate(members)
    for node in reversed(members):
        for source in () if isinstance(node, Weighted) else (node.inputs[i] for i in node.linear_in):
            peaks[source] = max(peaks[source], peaks[node])
    return {node: peaks[node] for node in members if node.linear_in and isinstance(node, Weighted | Map)}


def scale_for(magnitude: float) -> float:
    """Return a power of two, since that changes no digit."""
    return 1.0 if not TARGET < magnitude < math.inf else max(2.0 ** math.floor(math.log2(TARGET / magnitude)), SMALLEST)


def scaled(outputs: list[Output], scales: dict[Node, float]) -> list[Output]:
    """Hold those nodes at those scales, or lower. Any other node follows its inputs as far as it is linear in them."""
    nodes = ordered(outputs)
    if {1.0} >= {*scales.values(), *(node.scale for node in nodes if type(node) is Value)}:
        return outputs

    def change(node: Node, original: Node) -> Node:
        if not node.inputs or type(node) is GroupNorm:
            return node
        scale = min((node.inputs[i].scale for i in node.linear_in), default=1.0)
        if isinstance(node, Weighted):  # its weight makes up the difference
            return node.replace(scale=scales.get(original, scale))
        scale, inputs = min(scale, scales.get(original, 1.0)), [*node.inputs]
        for i, source in enumerate(inputs):
            if (wanted := scale if i in node.linear_in else 1.0) != source.scale:
                dtype = torch.promote_types(source.dtype, node.dtype)
                inputs[i] = gain(source, wanted / source.scale, dtype).replace(scale=wanted)
        return node.replace(scale=scale, inputs=inputs)

    return rewrite(outputs, change, nodes)
