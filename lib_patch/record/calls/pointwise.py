"""Record activations, arithmetic and casts. A norm takes in those that follow it, however the model spells them."""

from typing import Any

import torch
from torch import Tensor

from ...runtime import torch_compat
from ...runtime.operands import widened
from .. import meta
from ..lazy import handle_of, own_handle
from ..nodes.graph import Map, Node, RowMap, Value, gain, is_map
from ..nodes.moves import reshaped
from ..nodes.norms import GroupNorm, RmsNorm
from ..nodes.sizes import Enlarge
from ..nodes.weighted import Conv3d
from ..nodes.weights import Weight
from ..tape import Tape
from .common import (
    DTYPES,
    NUMBERS,
    Function,
    are_usual,
    channels_first,
    handles,
    meta_of,
    product_dtype,
    promoted,
    tried_dtype,
)


@handles("silu relu leaky_relu gelu mish hardtanh sigmoid tanh clamp neg exp sqrt rsqrt square pow")
def _curve(tape: Tape, function: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not handle_of(input) or any(isinstance(argument, Tensor | complex) for argument in (*args, *kwargs.values())):
        return NotImplemented
    name, dtype = function.__name__, tried_dtype(input, function, *args, **kwargs)
    number = {"leaky_relu": (*args, kwargs.get("negative_slope", 0.01)), "pow": args, "square": [2]}.get(name, [1])[0]

    def build(source: Node) -> Node:
        if name == "silu":
            return _silu(source)
        return Map(
            "pow" if name == "square" else name,
            lambda x: function(x, *args, **kwargs),
            [source],
            dtype=source.dtype if dtype is meta_of(input).dtype else torch.promote_types(source.dtype, dtype),
            linear_in=(0,) if name in ("neg", "relu", "leaky_relu") else (),
            number=number,
        )

    return tape.new(channels_first(build, tape.node(input)), meta.elementwise(dtype, meta_of(input)))


def _silu(source: Node) -> Node:
    if isinstance(source, GroupNorm | RmsNorm) and not source.silu:
        return source.replace(silu=True)
    return Map("silu", torch_compat.SILU, [source])


@handles("prelu")
def _prelu(tape: Tape, function: Function, input: Tensor, weight: Tensor) -> Tensor:
    x = meta_of(input)
    if not (are_usual(input, weight) and product_dtype(input, weight) is x.dtype and x.dim() == 4):
        return NotImplemented
    slopes = tape.node(tape.real(weight).expand(x.shape[1]).reshape(1, -1, 1, 1))
    node = RowMap("prelu", lambda x, w: function(x, w.flatten()), [tape.node(input), slopes])
    return tape.new(node, meta.elementwise(x.dtype, x))


@handles("dropout dropout2d dropout3d")
def _dropout(
    _: Tape, __: Function, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    return input if p == 0 or (not training and 0 < p <= 1) else NotImplemented


@handles("add sub mul div")
def _arithmetic(tape: Tape, function: Function, input: Tensor, other: Any) -> Tensor:
    x = meta_of(input)
    if type(other) in NUMBERS and handle_of(input):
        node = channels_first(lambda source: _with_a_number(function, source, other), tape.node(input))
        return tape.new(node, meta.elementwise(x.dtype, x, other))
    if other is None or not (are_usual(input, other) and meta_of(other).dtype in DTYPES):
        return NotImplemented
    result = meta.elementwise(promoted(x, meta_of(other)), x, meta_of(other))
    a, b = (_broadcast(tape.node(each, result.dim()), result.dim()) for each in (input, other))
    is_second = not handle_of(input) and function.__name__ == "mul"  # a plain factor needs no scale
    return tape.new(
        channels_first(lambda a, b: _with_a_tensor(function, *((b, a) if is_second else (a, b))), a, b), result
    )


def _broadcast(node: Node, axes: int) -> Node:
    return reshaped(node, (1,) * (axes - len(node.shape)) + node.shape) if 0 < len(node.shape) < axes else node


def _with_a_number(function: Function, source: Node, number: float) -> Node:
    name = function.__name__
    if number == (1 if name in ("mul", "div") else 0):  # which changes nothing
        return source
    if name in ("add", "sub"):  # the number becomes a node, so that it can be scaled
        value = Value(torch.tensor(number, dtype=torch.float64, device="cpu"))
        return Map(name, function, [source, value], linear_in=(0, 1), number=number)
    factor = number if name == "mul" else 1 / number
    if type(source) is RmsNorm and not source.silu and source.weight is None:
        return source.replace(factor=source.factor * factor)
    return gain(source, factor)


def _with_a_tensor(function: Function, a: Node, b: Node) -> Node:
    name, shape = function.__name__, torch.broadcast_shapes(a.shape, b.shape) if a.shape != b.shape else a.shape
    dtype, is_per_channel = promoted(a, b), b.shape == (1, *a.shape[1:2], *[1] * (len(a.shape) - 2))
    if name == "mul":
        for x, gate in ((a, b), (b, a)):
            if is_map(gate, "sigmoid") and _are_same(gate.inputs[0], x):
                return _silu(x)
    if name in ("mul", "div") and (eps := _eps_of_root(a, b, "rsqrt" if name == "mul" else "sqrt")):
        return RmsNorm(a, eps, dtype=dtype)
    if is_per_channel and type(b) is Value and b.scale == 1 and dtype is a.dtype:
        if name == "mul" and type(a) is RmsNorm and not a.silu and a.weight is None:
            return a.replace(weight=b.value.flatten().to(widened(dtype)) * a.factor)
        if name == "add" and type(a) is Conv3d and not a.bias:  # as after cuDNN's own function
            return a.replace(bias=Weight(bias := b.value.flatten(), bias))
    return Map(name, function, [a, b], shape, dtype=dtype, linear_in=(0, 1) if name in ("add", "sub") else (0,))


def _eps_of_root(x: Node, root: Node, name: str) -> float | None:
    """Return `eps` if `root` is the function of that name of mean(x ** 2) + eps, over each pixel's channels."""
    numbers = []
    for step in (name, "add", "mean of channels", "pow"):
        if not is_map(root, step):
            return None
        numbers.append(root.number)  # a sum of two tensors has the number 1, which is no `eps`
        root = root.inputs[0]
    _, eps, _, exponent = numbers
    is_of_x = len(x.shape) <= 5 and _are_same(_before_widening(root), _before_widening(x))
    return eps if is_of_x and exponent == 2 and 0 < eps < 1 else None


def _are_same(a: Node, b: Node) -> bool:
    """Return whether both are the same node, or the same subtraction done twice, as in a spelled-out layer norm."""
    return a is b or (is_map(a, "sub") and is_map(b, "sub") and a.inputs == b.inputs)


def _before_widening(node: Node) -> Node:
    return node.inputs[0] if is_map(node, "cast") and node.dtype.itemsize > node.inputs[0].dtype.itemsize else node


@handles("to type type_as float half bfloat16 double")
def _cast(tape: Tape, function: Function, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Record a cast. Trying the call on an empty tensor tells which dtype and device it asks for."""
    blank = _blank(x)
    y = function(blank, *map(_blank, args), **{name: _blank(value) for name, value in kwargs.items()})
    if blank is x or not isinstance(y, Tensor):
        tape.keeper.note_move(x, y)
        return y
    if "memory_format" in kwargs or y.device != blank.device or y.dtype not in DTYPES:
        return NotImplemented
    if y is blank:
        return x
    node = channels_first(lambda source: _as_dtype(source, y.dtype), tape.node(x))
    return tape.new(node, meta.cast(own_handle(x).meta, y.dtype))


def _blank(thing: Any) -> Any:
    return handle.blank() if (handle := handle_of(thing)) else thing


def _as_dtype(source: Node, dtype: torch.dtype) -> Node:
    """Return a node with the source's values in that dtype.

    Casts to float32 and back cancel around a node that computes in float32 anyway, or not at all.
    """
    if source.dtype is dtype:
        return source
    if isinstance(source, RmsNorm | Enlarge) and source.dtype is torch.float32:
        narrow = _before_widening(source.inputs[0])
        if narrow.dtype is dtype:
            return source.replace(inputs=[narrow], dtype=dtype)
    return Map("cast", lambda x: x, [source], dtype=dtype, linear_in=(0,))
