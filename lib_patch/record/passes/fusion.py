"""Join neighbouring nodes into one, so that a picture is read and written fewer times."""

from ...ops.convolution.call import Activation
from ...ops.dispatch import Operation
from ...ops.leaky import LEAKY
from ...ops.residual import RESIDUAL
from ..nodes.convolution import Conv
from ..nodes.graph import Map, Node, blank, consumers_in, ordered, rewrite
from ..nodes.moves import Join
from ..nodes.norms import GroupNorm
from ..nodes.output import Output
from ..nodes.sizes import Enlarge, Pad
from ..nodes.weighted import Leaky, Residual
from ..options import Options


def fused(outputs: list[Output], options: Options) -> list[Output]:
    nodes = ordered(outputs)
    consumers, has_kernels = consumers_in(nodes), options.backend != "naive"

    def has(operation: Operation, node: Node) -> bool:
        return has_kernels and operation.suits(blank(node.dtype, node.device))

    def change(node: Node, original: Node) -> Node:
        alone = [new for new, old in zip(node.inputs, original.inputs, strict=True) if len(consumers[old]) == 1]
        if type(node) is Conv:
            node = _doubling(node)
            return _reading_apart(node) if alone and has_kernels and node.device.type == "cpu" else node
        convs = [n for n in alone if type(n) is Conv and len(n.inputs) == n.parts and n.activation == Activation()]
        if convs and type(node) is GroupNorm and not convs[0].doubles and has(RESIDUAL, node):
            return node.replace(inputs=_deferring(node, convs))
        if not (convs and isinstance(node, Map)):
            return node
        if node.name == "add":
            return _sum(node, [conv for conv in convs if not conv.doubles], has(RESIDUAL, node))
        return _finished(node, convs[0], has(LEAKY, node)) if convs[0] is node.inputs[0] else node

    return rewrite(outputs, change, nodes)


def _is_plain_3x3(conv: Conv) -> bool:
    return (*conv.weight.shape[2:], *conv.stride, *conv.dilation, conv.groups) == (3, 3, 1, 1, 1, 1, 1)


def _doubling(conv: Conv) -> Conv:
    """Let a 3 x 3 convolution of a doubled picture read the small one. With Tiling, the small one gets the border."""
    (source,) = conv.inputs
    wraps = type(source) is Pad and (source.mode, source.sizes, conv.padding) == ("circular", (1,) * 4, (0, 0))
    large = source.inputs[0] if wraps else source
    if type(large) is Enlarge and large.factors == (2, 2) and (wraps or conv.padding == (1, 1)) and _is_plain_3x3(conv):
        (small,) = large.inputs
        return conv.replace(doubles=True, inputs=[Pad(small, (1,) * 4, "circular") if wraps else small])
    return conv


def _reading_apart(conv: Conv) -> Conv:
    """Let the CPU's 3 x 3 kernel read the parts of a concatenation where they lie. Copying took a quarter of ESRGAN."""
    (source,) = conv.inputs
    if type(source) is Join and source.along == 1 and _is_plain_3x3(conv) and not conv.doubles:
        return conv.replace(parts=len(source.inputs), inputs=source.inputs)
    return conv


def _deferring(node: Node, convs: list[Conv]) -> list[Node]:
    """Return the node's inputs, of which those convolutions now leave their bias to the node."""
    return [source.replace(defers_bias=True) if source in convs else source for source in node.inputs]


def _sum(node: Map, convs: list[Conv], has_kernel: bool) -> Node:
    """Fuse a sum with the convolutions that make its terms.

    Our CUDA kernel for a sum adds the biases too. Without that kernel, a convolution takes in the sum.
    """
    if not convs or any((source.shape, source.dtype) != (node.shape, node.dtype) for source in node.inputs):
        return node
    if has_kernel:
        return Residual(_deferring(node, convs), node.shape).replace(scale=node.scale, serial=node.serial)
    conv = max(convs, key=lambda conv: conv.weight.shape[2])  # not the shortcut, which frees the block's input
    return conv.replace(inputs=[*conv.inputs, next(other for other in node.inputs if other is not conv)])


def _finished(node: Map, conv: Conv, has_kernel: bool) -> Node:
    """Let a convolution take in a factor or an activation. On a card, our leaky ReLU's kernel takes in the bias."""
    if (node.dtype, node.scale) != (conv.dtype, conv.scale):
        return node
    if node.name == "gain" and conv.scale == conv.inputs[0].scale == 1 and 0.1 <= node.number <= 1:
        return conv.replace(factor=conv.factor * node.number)  # in that range, the weights still fit fp16
    if node.name in ("leaky_relu", "prelu") and has_kernel and not conv.doubles:
        leaky = Leaky(_deferring(node, [conv]), node.shape)
        return leaky.replace(slope=node.number, scale=node.scale, serial=node.serial)
    if node.name in ("relu", "leaky_relu", "mish"):
        return conv.replace(activation=Activation(node.name, (node.number,) * (node.name == "leaky_relu")))
    return node
