"""Rewrite a copy of the graph before it runs: widen attention, scale what would overflow fp16, and fuse."""

import copy
from collections.abc import Collection
from typing import Any

import torch

from ..ops.dispatch import Operation
from ..ops.leaky import LEAKY
from ..ops.residual import RESIDUAL
from . import bands, tokens
from .attention import Attention
from .borders import Enlarge, Pad
from .graph import Map, Node, Options, Value, View, gain, ordered, readers_in
from .norm import Moments, Norm, RmsNorm
from .products import Conv, Leaky, Linear, Residual, Weighted

SCALE = 2.0**-6
"""SDXL's stream peaks at 4.6e5, and fp16 ends at 65504. Any power from -3 to -14 costs under 1 dB."""


def prepare(kept: Collection[Node], options: Options, is_final: bool) -> dict[Node, Node]:
    """For each node whose value is wanted, the node to compute. Unless this `is_final`, more readers may come."""
    copies: dict[Node, Node] = {}
    for node in ordered(kept):
        copies[node] = twin = object.__new__(type(node))
        vars(twin).update(vars(node), inputs=[copies[source] for source in node.inputs], options=options)
    nodes, targets = list(copies.values()), [copies[node] for node in kept]
    if any(node.dtype is torch.float16 for node in nodes):
        if options.wide_attention:
            _widen(nodes)
        _scale(nodes, set() if is_final else set(targets))
        nodes = ordered(targets)
    alone = {node for node, readers in readers_in(nodes).items() if len(readers) == 1}.difference(targets)
    for node in nodes:
        if type(node) is Conv:
            _double(node)
        if type(node) is Map and node.inputs[0] in alone and type(node.inputs[0]) in (RmsNorm, Enlarge):
            _absorb(node, node.inputs[0])
        if type(node) is Map and node.inputs[0] in alone and type(node.inputs[0]) is Conv:
            _finish(node, node.inputs[0])
        if type(node) in (Map, Norm):
            _fuse(node, alone)
    if options.rung and options.rung.rows:
        _for_strips(targets)
    elif options.rung and options.rung.pixels:
        bands.cut(targets)
    for node in nodes:
        if type(node) is Conv and node.inputs[0] in alone and node.is_on_engines():
            _read_apart(node, node.inputs[0])
    for node, target in zip(kept, targets, strict=True):
        target.strides = node.strides
    return dict(zip(kept, targets, strict=True))


def _widen(nodes: list[Node]) -> None:
    """Where scores reach 2e6, even the rounding of a query moves them. So float32 holds from the norm on."""
    wide: set[Node] = set()
    for node in reversed(nodes):
        is_projection = type(node) is Linear or (type(node) is Conv and node.is_pointwise())
        if type(node) is Attention or (type(node) is Map and node.name == "product"):
            vars(node).update(is_wide=True)
            wide.update(node.inputs)
        elif node in wide and (is_projection or type(node) in (Map, View, Norm)):
            node.dtype = torch.promote_types(node.dtype, torch.float32)
            wide.update(() if type(node) is Norm else node.inputs)


def _scale(nodes: list[Node], open_ended: set[Node]) -> None:
    """Hold the residual stream at `SCALE`: each sum that a norm reads, and all that is added to it.

    A norm ignores its input's scale, if `eps` is scaled too. A node whose readers are still to come may be such a sum.
    """
    normed, wanted = set(open_ended), set(open_ended)
    for node in reversed(nodes):
        linear = [node.inputs[i] for i in node.linear_in]
        if node in normed and type(node) is Map and node.name in ("add", "sub"):
            wanted.add(node)
        normed.update(node.inputs if type(node) is Norm else linear if node in normed else ())
        wanted.update(linear if node in wanted and not isinstance(node, Weighted) else ())
    for node in nodes:
        if not node.inputs or type(node) is Norm:
            continue
        if type(node) is View:
            node.dtype = node.inputs[0].dtype
        node.scale = min((node.inputs[i].scale for i in node.linear_in), default=1.0)
        if node in wanted and node.linear_in and node.dtype is torch.float16 and isinstance(node, Weighted | Map):
            node.scale = SCALE
        for i, source in enumerate(() if isinstance(node, Weighted) else node.inputs):  # which scales its weight
            if (scale := node.scale if i in node.linear_in else 1.0) != source.scale:
                node.inputs[i] = gain(source, scale / source.scale, torch.promote_types(source.dtype, node.dtype))
                node.inputs[i].scale, node.inputs[i].options = scale, node.options


def _double(conv: Conv) -> None:
    """A 3 x 3 convolution of a doubled picture reads the small one. With Tiling, the small one gets the border."""
    if (*conv.weight.shape[2:], *conv.stride, *conv.dilation, conv.groups) != (3, 3, 1, 1, 1, 1, 1):
        return
    (source,) = conv.inputs
    wraps = type(source) is Pad and (source.mode, source.sizes, conv.padding) == ("circular", (1,) * 4, (0, 0))
    large = source.inputs[0] if wraps else source
    if type(large) is Enlarge and large.factors == (2, 2) and (wraps or conv.padding == (1, 1)):
        conv.doubles, conv.inputs = True, [_wrapped(large.inputs[0], (1,) * 4) if wraps else large.inputs[0]]


def _read_apart(conv: Conv, source: Node) -> None:
    """The CPU's 3 x 3 kernel reads the parts of a concatenation where they lie. Copying took a quarter of ESRGAN."""
    geometry = (*conv.weight.shape[2:], *conv.stride, *conv.dilation, conv.groups, conv.doubles)
    if type(source) is Map and source.name == "cat" and geometry == (3, 3, 1, 1, 1, 1, 1, False):
        conv.parts, conv.inputs = len(source.inputs), [*source.inputs, *conv.inputs[1:]]


def _is_bare(conv: Conv) -> bool:
    return len(conv.inputs) == 1 and conv.slope is None


def _finish(node: Map, conv: Conv) -> None:
    """A convolution takes in a factor, or a leaky ReLU. On a card, our kernel for that takes in the bias."""
    if not _is_bare(conv) or (node.dtype, node.scale) != (conv.dtype, conv.scale):
        return
    if (
        node.name == "gain" and conv.scale == conv.inputs[0].scale == 1 and 0.1 <= node.factor <= 1
    ):  # so that the weights still fit fp16
        _replace(node, conv, factor=conv.factor * node.factor)
    elif node.name in ("leaky_relu", "prelu") and not conv.doubles and _has(LEAKY, node):
        conv.defers_bias, node.__class__ = True, Leaky
    elif node.name == "leaky_relu":
        _replace(node, conv, slope=node.slope)


def _has(operation: Operation, node: Node) -> bool:
    return node.options.backend != "naive" and operation.suits(torch.empty(0, dtype=node.dtype, device=node.device))


def _fuse(node: Node, alone: set[Node]) -> None:
    """A norm takes in its SiLU. Our CUDA kernels add the biases. Without them, a convolution takes in a sum."""
    convs = [n for n in node.inputs if n in alone and type(n) is Conv and not n.doubles and _is_bare(n)]
    is_uniform = all((source.shape, source.dtype) == (node.shape, node.dtype) for source in node.inputs)
    name = node.name if type(node) is Map and is_uniform else None
    if name == "silu" and node.inputs[0] in alone and type(norm := node.inputs[0]) is Norm and not norm.silu:
        _replace(node, norm, silu=True)
    elif not convs or not (name == "add" or type(node) is Norm):
        return
    elif _has(RESIDUAL, node):
        for conv in convs:
            conv.defers_bias = True
        node.__class__ = Residual if name else Norm
    elif name:
        conv = max(convs, key=lambda conv: conv.weight.shape[2])  # not the shortcut, which frees the block's input
        _replace(node, conv, inputs=[conv.inputs[0], next(other for other in node.inputs if other is not conv)])


def _absorb(node: Map, before: Any) -> None:
    """A root-mean-square norm takes in its factors and its SiLU. Casts to float32 and back around a node cancel."""
    source, other = before.inputs[0], node.inputs[-1]
    if node.name == "cast" and type(source) is Map and source.name == "cast":
        if source.inputs[0].dtype is node.dtype and source.dtype is torch.float32:
            _replace(node, before, inputs=source.inputs, dtype=node.dtype)
    elif type(before) is RmsNorm and not before.silu and (node.dtype, node.scale) == (before.dtype, 1):
        if node.name in ("gain", "silu"):
            _replace(node, before, factor=before.factor * node.factor, silu=node.name == "silu")
        elif (
            node.name == "mul"
            and before.weight is None
            and type(other) is Value
            and other.shape == (1, node.shape[1], 1, 1)
        ):
            _replace(node, before, weight=other.value)


def _for_strips(targets: list[Node]) -> None:
    tokens.follow_rows(ordered(targets))
    for node in ordered(targets):
        if type(node) is Norm:
            node.inputs = [*node.inputs, Moments(copy.copy(node))]  # the copy keeps the two from holding each other
        elif type(node) is Pad:
            _pad_before_norm(node)


def _pad_before_norm(pad: Pad) -> None:
    """Circular padding waits for its input's last row, which would keep a norm's whole result beside its input."""
    if pad.awaited() and type(norm := pad.inputs[0]) is Norm:
        source, moments = norm.inputs
        _replace(pad, norm, inputs=[_wrapped(source, pad.sizes), moments], shape=pad.shape, height=pad.height)


def _wrapped(source: Node, sizes: tuple[int, ...]) -> Pad:
    pad = Pad(source, sizes, "circular")
    pad.scale = source.scale
    return pad


def _replace(node: Node, other: Node, **changes: object) -> None:
    """In place, so that the node's readers follow."""
    node.__class__, node.__dict__ = type(other), vars(other) | changes
