"""Record convolutions and linear layers."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops.convolution.geometry import convolved_size, spans_of, transposed_size
from ...runtime import torch_compat
from .. import meta
from ..nodes.convolution import Conv
from ..nodes.graph import Node
from ..nodes.moves import permuted, reshaped, taken
from ..nodes.sizes import Pad
from ..nodes.weighted import Conv3d, Linear
from ..nodes.weights import Phases, Weight
from ..tape import Tape
from .common import Function, are_usual, handles, meta_of, product_dtype, sides


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    """The shape of the convolution's result."""
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]


def _geometry(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, *steps: Any) -> Geometry:
    """Return a convolution's geometry, or raise ValueError for sizes that torch refuses.

    `steps` are the stride, the padding and the dilation.
    """
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(bias.shape)
    hashable = (value if isinstance(value, int | str) else tuple(value) for value in steps)
    return _worked_out(x.shape, weight.shape, groups, *hashable)


@functools.lru_cache(256, typed=True)
def _worked_out(x: torch.Size, weight: torch.Size, groups: int, stride: Any, padding: Any, dilation: Any) -> Geometry:
    count = len(x) - 2
    stride, dilation = sides(stride, count), sides(dilation, count)
    spans = spans_of(weight[2:], dilation)
    if padding == "same" and set(stride) == {1} and all(span % 2 for span in spans):
        padding = [span // 2 for span in spans]
    padding = sides(0 if padding == "valid" else padding, count)
    size = convolved_size(x[2:], spans, stride, padding)
    if x[1] != weight[1] * groups or weight[0] % groups or min(*stride, *dilation, *size) < 1 or min(padding) < 0:
        raise ValueError(x)
    return Geometry((x[0], weight[0], *size), stride, padding, dilation)


def _is_channels_last(tape: Tape, x: Tensor, weight: Tensor) -> bool:
    """Return whether stock's result would be. We may have converted a 2-D filter ourselves, so that tells nothing."""
    is_stocks = weight.dim() == 5 or not tape.options.channels_last
    return meta.is_channels_last(meta_of(x)) or (is_stocks and meta.is_channels_last(weight))


def _conv(
    tape: Tape, source: Node, weight: Weight, bias: Weight | None, dtype: torch.dtype, geometry: Geometry, groups: int
) -> Conv:
    shape, stride, (rows, columns), dilation = geometry
    if tape.options.wraps and (rows or columns):
        source, rows, columns = Pad(source, (columns, columns, rows, rows), "circular"), 0, 0
    node = Conv(source, shape, dtype, weight, bias)
    node.stride, node.padding, node.dilation, node.groups = stride, (rows, columns), dilation, groups
    return node


@handles("conv2d", begins=True)
def _conv2d(
    tape: Tape,
    _: Function,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    weight, bias = tape.real(weight), tape.real(bias)  # a weight that the model has computed is needed now
    if not (
        are_usual(input, weight, bias) and meta_of(input).dim() == 4 and (dtype := product_dtype(input, weight, bias))
    ):
        return NotImplemented
    geometry = _geometry(meta_of(input), weight, bias, groups, stride, padding, dilation)
    node = _conv(tape, tape.node(input), tape.hold(weight), tape.hold(bias), dtype, geometry, groups)
    return tape.convolved(input, node, meta.dense(node.shape, dtype, _is_channels_last(tape, input, weight)))


@handles("conv_transpose2d")
def _conv_transpose2d(
    tape: Tape,
    _: Function,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    """Record a transposed convolution as a plain convolution, a depth-to-space and a crop.

    The plain convolution makes each block of new pixels in its channels.
    """
    weight, bias, x = tape.real(weight), tape.real(bias), meta_of(input)
    if not (are_usual(input, weight, bias) and (dtype := product_dtype(input, weight, bias))):
        return NotImplemented
    (samples, inputs, *size), (_inputs, channels, *taps), stride = x.shape, weight.shape, sides(stride)
    new_size = transposed_size(size, taps, stride, sides(padding), sides(output_padding))
    if (
        not (new_size and min(new_size) > 0)
        or (inputs, groups, sides(dilation)) != (_inputs, 1, (1, 1))
        or (bias is not None and bias.shape != (channels,))
    ):
        return NotImplemented
    kept = [range(pad, pad + n) for pad, n in zip(sides(padding), new_size, strict=True)]
    phases = Phases(tape.hold(weight), stride)
    geometry = _worked_out(x.shape, phases.shape, 1, 1, tuple(n - 1 for n in phases.shape[2:]), 1)
    node: Node = _conv(
        tape, tape.node(input), phases, None if bias is None else Phases(tape.hold(bias), stride), dtype, geometry, 1
    )
    rows, columns = node.shape[2:]
    node = permuted(reshaped(node, (samples, *stride, channels, rows, columns)), (0, 3, 4, 1, 5, 2))
    node = taken(
        taken(reshaped(node, (samples, channels, rows * stride[0], columns * stride[1])), 2, kept[0]), 3, kept[1]
    )
    return tape.convolved(input, node, meta.dense(node.shape, dtype, _is_channels_last(tape, input, weight)))


@handles("conv3d", begins=True)
def _conv3d(
    tape: Tape,
    function: Function,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    weight, bias = tape.real(weight), tape.real(bias)
    if not (are_usual(input, weight, bias) and (dtype := product_dtype(input, weight, bias))):
        return NotImplemented
    if (meta_of(input).dim(), groups) != (5, 1):
        return NotImplemented
    shape, stride, padding, dilation = _geometry(meta_of(input), weight, bias, 1, stride, padding, dilation)
    source = tape.node(input)
    if type(source) is Pad and source.mode == "constant" and source.sizes[::2] == source.sizes[1::2]:
        padding = padding[0], padding[1] + source.sizes[2], padding[2] + source.sizes[0]
        source = source.inputs[0]
    node = Conv3d(source, shape, dtype, tape.hold(weight), tape.hold(bias))
    node.function, node.stride, node.padding, node.dilation = function, stride, padding, dilation
    return tape.convolved(input, node, meta.dense(shape, dtype, _is_channels_last(tape, input, weight)))


@handles("cudnn_convolution", begins=True)
def _cudnn_convolution(
    tape: Tape,
    function: Function,
    input: Tensor,
    weight: Tensor,
    padding: Any,
    stride: Any,
    dilation: Any,
    groups: int,
    **flags: bool,
) -> Tensor:
    """Record cuDNN's own convolution, which some hosts call on videos to get round a fault in torch's."""

    def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any) -> Tensor:
        y = function(x, weight, padding, stride, dilation, 1, **flags)
        return y if bias is None else y.add_(bias[:, None, None, None])

    if torch_compat.autocast_on(weight.device):
        return NotImplemented
    return _conv3d(tape, convolve, input, weight, None, stride, padding, dilation, groups)


@handles("linear", begins=True)
def _linear(tape: Tape, _: Function, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Record a linear layer on tokens. An input of two axes is left alone, as it is likely a LoRA's weight."""
    weight, bias = tape.real(weight), tape.real(bias)
    if not are_usual(input, weight, bias) or meta_of(input).dim() < 3 or weight.dim() != 2:
        return NotImplemented
    shape, dtype = meta_of(input).shape, product_dtype(input, weight, bias)
    if not dtype or shape[-1] != weight.shape[1] or not (bias is None or bias.shape == weight.shape[:1]):
        return NotImplemented
    node = Linear(tape.node(input), (*shape[:-1], len(weight)), dtype, tape.hold(weight), tape.hold(bias))
    return tape.new(node, meta.dense(node.shape, dtype))
