"""Follow a picture's rows through attention, where its pixels are a list of tokens, so that strips go on there."""

from .attention import Attention
from .graph import Map, Node, View
from .norm import Norm
from .products import Linear

_ACROSS_AXES = ("cat", "softmax", "product")
"""The names of the `Map`s that work along one particular axis."""


def follow_rows(nodes: list[Node]) -> None:
    """`nodes` is `ordered`. Where a node expects a picture and its input has other rows, that input is joined first."""
    for node in nodes:
        if node.inputs and node.inputs[0].height > 1 and (axis := _axis_of_rows(node, node.inputs[0])):
            node.axis, node.height, node.by_rows = axis, node.inputs[0].height, True
        elif node.by_rows or type(node) is Norm:
            node.inputs = [_with_usual_rows(source) for source in node.inputs]


def _axis_of_rows(node: Node, source: Node) -> int | None:
    """Where the first input's rows lie in the result, if each of them makes one of its rows."""
    if type(node) is View:
        return node.axis_from(source)
    if isinstance(node, Map):
        forms = {(each.shape, each.axis, each.height) for each in node.inputs if each.shape}
        follows = node.name not in _ACROSS_AXES and len(forms) == 1
    elif type(node) is Attention:
        follows = source.axis == len(source.shape) - 2 and source.height < source.shape[-2]
    else:
        follows = (
            source.axis < len(source.shape) - 1 if type(node) is Linear else type(node) is Norm and source.axis == 2
        )
    return source.axis if follows else None


def _with_usual_rows(node: Node) -> Node:
    if node.height == 1 or (len(node.shape), node.axis, node.height) == (4, 2, node.shape[2]):
        return node
    joined = View(node, node.shape, order=tuple(range(len(node.shape))))
    joined.scale, joined.options = node.scale, node.options
    return joined
