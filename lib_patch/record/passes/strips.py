"""Prepare a graph to run in strips: follow each picture's rows through attention, and measure each group norm."""

from ..nodes.attention import Attention
from ..nodes.graph import Map, Node, rewrite
from ..nodes.moves import Move, Permute
from ..nodes.norms import GroupNorm, Moments
from ..nodes.output import Output
from ..nodes.sizes import Pad
from ..nodes.weighted import Linear
from ..options import Options


def prepared(outputs: list[Output], options: Options) -> list[Output]:
    joined: dict[Node, Node] = {}

    def whole(node: Node) -> Node:
        """Return a node that joins the strips of that one, once for all its consumers."""
        if node not in joined:
            joined[node] = Permute(node, range(len(node.shape))).replace(scale=node.scale, options=options)
        return joined[node]

    def change(node: Node, _: Node) -> Node:
        source = node.inputs[0] if node.inputs else node
        if type(node) is Attention and node.spans_frames():  # a frame's tokens are few
            node = node.replace(inputs=[*map(whole, node.inputs)])
        elif node.inputs and source.height > 1 and (axis := _axis_of_rows(node, source)):
            node = node.replace(axis=axis, height=source.height, by_rows=True)
        elif (node.by_rows or type(node) is GroupNorm) and not all(map(_has_usual_rows, node.inputs)):
            node = node.replace(inputs=[each if _has_usual_rows(each) else whole(each) for each in node.inputs])
        if type(node) is GroupNorm and not node.moments():
            return node.replace(inputs=[*node.inputs, Moments(node.inputs[0], node)])
        return _padded_before_norm(node) if type(node) is Pad else node

    return rewrite(outputs, change)


def _axis_of_rows(node: Node, source: Node) -> int | None:
    """Return the axis of the node that has the rows of its first input, if each of those makes one row of the node.

    In attention the pixels are a list of tokens, and a row is a run of those.
    """
    if isinstance(node, Move):
        return node.axis_from(source.axis, source.height)
    if type(node) is Map:
        follows = len({(each.shape, each.axis, each.height) for each in node.inputs if each.shape}) == 1
    elif type(node) is Attention:
        follows = source.axis == len(source.shape) - 2 and source.height < source.shape[-2]
    elif type(node) is Linear:
        follows = source.axis < len(source.shape) - 1
    else:
        follows = source.by_rows if type(node) is Output else type(node) in (GroupNorm, Moments) and source.axis == 2
    return source.axis if follows else None


def _has_usual_rows(node: Node) -> bool:
    is_picture = (len(node.shape), node.axis) == (4, 2) and node.height == node.shape[2]
    return is_picture or node.height == 1 or type(node) is Moments


def _padded_before_norm(pad: Pad) -> Node:
    """Move a circular padding from after a group norm to before it.

    Circular padding waits for its input's last row, which would keep a norm's whole result beside its input.
    """
    if not (pad.awaited() and type(norm := pad.inputs[0]) is GroupNorm):
        return pad
    source, moments = norm.inputs
    return norm.on([pad.replace(inputs=[source], scale=source.scale, dtype=source.dtype), moments], pad.shape)
