"""Record the calls that compute. Each handler works out the shape, dtype and layout that stock's result would have.

A handler gives NotImplemented for whatever it is not sure of, bad input included. Torch then gets the call.
Parameters have torch's names, as a model may pass them by keyword.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ..runtime import torch_compat
from . import attention, looks, views
from .borders import Enlarge, Pad, Shuffle, enlarged
from .graph import Map, Node, Value, gain, side_by_side
from .later import Later, plain
from .norm import Norm, RmsNorm
from .products import Conv, Linear
from .views import Handler
from .weights import PLAIN

_NUMBERS = (int, float)


def look_of(x: Any) -> Tensor:
    return x.fastnorm_handle.look if type(x) is Later else x


def _given(weight: Any) -> Any:
    """A weight that the model has computed from recorded values is needed now."""
    return plain(weight) if type(weight) is Later else weight


def _device(x: Any) -> torch.device:
    return x.fastnorm_handle.buffer.node.device if type(x) is Later else x.device


def are_usual(recorder: Any, x: Any, *others: Any) -> bool:
    """Whether they are ordinary tensors on one device. The others may be None."""
    places = set()
    for tensor in (x, *others):
        if type(tensor) is Later:  # which is never empty
            places.add(tensor.fastnorm_handle.buffer.node.device)
        elif type(tensor) in PLAIN and tensor.layout is torch.strided and tensor.numel() and not tensor.is_meta:
            places.add(tensor.device)
        elif tensor is not None:
            return False
    return len(places) == 1 and look_of(x).dtype in recorder.DTYPES


def product_dtype(*tensors: Any) -> torch.dtype | None:
    """None where torch would refuse a mixture."""
    dtypes = {look_of(x).dtype for x in tensors if x is not None}
    cast = torch_compat.autocast_on(_device(tensors[0]))
    if cast and torch.float64 not in dtypes and all(dtype.is_floating_point for dtype in dtypes):
        return cast
    return dtypes.pop() if len(dtypes) == 1 else None


def _widened_dtype(x: Any) -> torch.dtype:
    """Of a norm's or a softmax's result, which autocast makes float32 on a card."""
    is_cast = _device(x).type != "cpu" and torch_compat.autocast_on(_device(x))
    return torch.promote_types(look_of(x).dtype, torch.float32) if is_cast else look_of(x).dtype


def _resized_dtype(x: Any, mode: str) -> torch.dtype:
    cast = torch_compat.autocast_on(_device(x))
    return _tried_under_autocast(mode, _device(x), look_of(x).dtype, cast) if cast else look_of(x).dtype


@functools.cache
def _tried_under_autocast(mode: str, device: torch.device, dtype: torch.dtype, _: torch.dtype) -> torch.dtype:
    """What autocast does to these calls differs between devices, and between versions of torch."""
    x = torch.empty((1, 1, 2, 2), dtype=dtype, device=device)
    return (enlarged(x, (2, 2)) if mode == "nearest" else torch_compat.PAD(x, (1,) * 4, mode)).dtype


def _pair(value: Any) -> tuple[int, ...]:
    pair = (value,) if type(value) is int else tuple(value)
    if len(pair) not in (1, 2) or not type(pair[0]) is type(pair[-1]) is int:
        raise ValueError(value)
    return pair * (2 // len(pair))


def _conv2d(
    recorder: Any,
    _: Any,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    weight, bias = _given(weight), _given(bias)
    if not are_usual(recorder, input, weight, bias) or not look_of(input).dim() == weight.dim() == 4:
        return NotImplemented
    look, dtype = look_of(input), product_dtype(input, weight, bias)
    steps = (value if isinstance(value, int | str) else tuple(value) for value in (stride, padding, dilation))
    shape, *geometry = convolved(look.shape, weight.shape, *steps, groups)
    if not (dtype and shape and (bias is None or bias.shape == shape[1:2])):
        return NotImplemented
    source, (rows, columns) = recorder.node(input), geometry[1]
    if recorder.options.wraps and (rows or columns):
        source, geometry[1] = Pad(source, (columns, columns, rows, rows), "circular"), (0, 0)
    node = Conv(source, shape, dtype, recorder.hold(weight), recorder.hold(bias))
    node.stride, node.padding, node.dilation, node.groups = geometry
    is_last = looks.is_last(look) or (not recorder.options.channels_last and looks.is_last(weight))
    return recorder.new(node, looks.dense(shape, dtype, is_last))


@functools.lru_cache(256, typed=True)
def convolved(
    x: torch.Size, weight: torch.Size, stride: Any, padding: Any, dilation: Any, groups: int
) -> tuple[Any, ...]:
    """The result's shape, or None for sizes that torch refuses; then the stride, padding, dilation and groups."""
    stride, dilation = _pair(stride), _pair(dilation)
    spans = [step * (taps - 1) + 1 for step, taps in zip(dilation, weight[2:], strict=True)]
    if padding == "same" and stride == (1, 1) and all(span % 2 for span in spans):
        padding = [span // 2 for span in spans]
    padding = _pair(0 if padding == "valid" else padding)
    sides = [(n + 2 * pad - span) // step + 1 for n, pad, span, step in zip(x[2:], padding, spans, stride, strict=True)]
    fits = x[1] == weight[1] * groups and not weight[0] % groups and min(*stride, *dilation, *sides) > 0 <= min(padding)
    return (x[0], weight[0], *sides) if fits else None, stride, padding, dilation, groups


def _linear(recorder: Any, _: Any, input: Any, weight: Any, bias: Any = None) -> Any:
    """A plain matrix is left alone, as it is rather a LoRA's weight than a picture's tokens."""
    weight, bias = _given(weight), _given(bias)
    if not are_usual(recorder, input, weight, bias) or look_of(input).dim() < 3 or weight.dim() != 2:
        return NotImplemented
    shape, dtype = look_of(input).shape, product_dtype(input, weight, bias)
    if not dtype or shape[-1] != weight.shape[1] or not (bias is None or bias.shape == weight.shape[:1]):
        return NotImplemented
    node = Linear(recorder.node(input), (*shape[:-1], len(weight)), dtype, recorder.hold(weight), recorder.hold(bias))
    return recorder.new(node, looks.dense(node.shape, dtype))


def _group_norm(
    recorder: Any,
    _: Any,
    input: Any,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *__: Any,
) -> Any:
    weight, bias = _given(weight), _given(bias)
    if not are_usual(recorder, input, weight, bias) or torch.group_norm is not torch_compat.GROUP_NORM:
        return NotImplemented
    look = look_of(input)
    fits = look.dim() > 2 and {t.shape for t in (weight, bias) if t is not None} <= {look.shape[1:2]}
    if (
        not (fits and num_groups > 0 and eps >= 0)
        or look.shape[1] % num_groups
        or look.numel() == num_groups * len(look)
    ):
        return NotImplemented
    node = Norm(recorder.node(input), num_groups, recorder.hold(weight), recorder.hold(bias), float(eps))
    return recorder.new(
        node, looks.dense(look.shape, _widened_dtype(input), node.device.type == "cpu" and looks.is_last(look))
    )


def pad(recorder: Any, _: Any, input: Later, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    look, sizes = look_of(input), (*pad, 0, 0)[:4]
    room = {"constant": None, "replicate": None, "reflect": 1, "circular": 0}.get(mode, -1)
    if look.dim() != 4 or len(pad) not in ((2, 4) if mode == "constant" else (4,)) or room == -1 or value:
        return NotImplemented
    if not all(type(size) is int and size >= 0 for size in sizes):
        return NotImplemented
    if room is not None and (max(sizes[:2]) + room > look.shape[3] or max(sizes[2:]) + room > look.shape[2]):
        return NotImplemented
    node, is_mirrored = (
        Pad(recorder.node(input), sizes, "circular" if recorder.options.wraps else mode),
        mode in ("reflect", "replicate"),
    )
    keeps_layout = mode == "constant" or (is_mirrored and node.device.type == "cpu")
    dtype = _resized_dtype(input, mode) if is_mirrored else look.dtype
    return recorder.new(node, looks.dense(node.shape, dtype, keeps_layout and looks.is_last(look)))


def _interpolate(
    recorder: Any,
    _: Any,
    input: Later,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    **others: Any,
) -> Any:
    """Only by factors for which no rounding moves torch's choice of the nearest pixel."""
    look = look_of(input)
    if look.dim() != 4 or mode not in ("nearest", "nearest-exact") or (size is None) == (scale_factor is None):
        return NotImplemented
    if size is None:
        factors = [scale_factor] * 2 if type(scale_factor) in _NUMBERS else list(scale_factor)
    else:
        factors = [wanted / side for wanted, side in zip(_pair(size), look.shape[2:], strict=True)]
    if any(others.values()) or len(factors) != 2 or not all(factor in (1, 2, 3, 4, 8) for factor in factors):
        return NotImplemented
    node = Enlarge(recorder.node(input), [*map(int, factors)])
    return recorder.new(node, looks.dense(node.shape, _resized_dtype(input, "nearest"), looks.is_last(look)))


def _shuffle(recorder: Any, function: Any, input: Later, *args: Any, **kwargs: Any) -> Any:
    (side,), down, look = (*args, *kwargs.values()), "unshuffle" in function.__name__, look_of(input)
    samples, channels, height, width = look.shape
    if side < 1 or (height % side or width % side if down else channels % side**2):
        return NotImplemented
    sides = (
        (channels * side**2, height // side, width // side)
        if down
        else (channels // side**2, height * side, width * side)
    )
    node = Shuffle(recorder.node(input), (samples, *sides), side, down)
    return recorder.new(node, looks.dense(node.shape, look.dtype, node.device.type == "cpu" and looks.is_last(look)))


def _prelu(recorder: Any, function: Any, input: Later, weight: Any) -> Any:
    look = look_of(input)
    if not (are_usual(recorder, input, weight) and product_dtype(input, weight) is look.dtype and look.dim() == 4):
        return NotImplemented
    slopes = recorder.node(weight.expand(look.shape[1]).reshape(1, -1, 1, 1))
    node = Map(lambda x, w: function(x, w.flatten()), [recorder.node(input), slopes], look.shape, name="prelu")
    return recorder.new(node, looks.elementwise(look.dtype, look))


def _dropout(_: Any, __: Any, input: Later, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    return input if p == 0 or (not training and 0 < p <= 1) else NotImplemented


def _curve(recorder: Any, function: Any, input: Later, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(argument, Tensor) for argument in (*args, *kwargs.values())):
        return NotImplemented
    source, name = recorder.node(input), function.__name__
    linear_in = (0,) if name in ("neg", "relu", "leaky_relu") else ()
    node = Map(lambda x: function(x, *args, **kwargs), [source], source.shape, name=name, linear_in=linear_in)
    if name == "leaky_relu":
        node.slope = (*args, kwargs.get("negative_slope", 0.01))[0]
    return recorder.new(node, looks.elementwise(look_of(input).dtype, look_of(input)))


def arithmetic(recorder: Any, function: Any, input: Any, other: Any) -> Any:
    name = function.__name__
    if type(other) in _NUMBERS and type(input) is Later:
        source, look = recorder.node(input), looks.elementwise(look_of(input).dtype, look_of(input), other)
        if name in ("add", "sub") and other == 0:
            return recorder.new(source, look)
        if name in ("add", "sub"):  # the number becomes a node, so that it can be scaled
            number = Value(torch.tensor(other, dtype=torch.float64, device="cpu"))
            return recorder.new(Map(function, [source, number], source.shape, name=name, linear_in=(0, 1)), look)
        return recorder.new(source if other == 1 else gain(source, other if name == "mul" else 1 / other), look)
    if other is None or not (are_usual(recorder, input, other) and look_of(other).dtype in recorder.DTYPES):
        return NotImplemented
    look = looks.elementwise(_promoted(look_of(input), look_of(other)), look_of(input), look_of(other))
    a, b = (recorder.node(x, look.dim()) for x in (input, other))
    if name == "mul" and (swished := _swished(a, b) or _swished(b, a)):
        return recorder.new(Map(torch_compat.SILU, [swished], look.shape, name="silu"), look)
    linear_in = (0, 1) if name in ("add", "sub") else (1,) if name == "mul" and type(input) is not Later else (0,)
    by_samples = all(len(node.shape) in (0, look.dim()) for node in (a, b))
    node = Map(
        function, [a, b], look.shape, name=name, linear_in=linear_in, dtype=_promoted(a, b), by_samples=by_samples
    )
    return recorder.new(node, look)


def _normalize(
    recorder: Any, _: Any, input: Later, p: float = 2.0, dim: int = 1, eps: float = 1e-12, out: Any = None
) -> Any:
    """Torch takes the larger of the norm and `eps`. With one so small, adding it is the same."""
    look = look_of(input)
    if (p, dim, look.dim(), out) != (2, 1, 4, None) or not 0 < eps <= 1e-12:
        return NotImplemented
    node = RmsNorm(recorder.node(input), eps**2 / look.shape[1], look.shape[1] ** -0.5)
    return recorder.new(node, looks.elementwise(_widened_dtype(input), look))


def _promoted(a: Any, b: Any) -> torch.dtype:
    """Of two tensors or nodes. One with no axes does not count beside one that has some."""
    if a.dtype is b.dtype or (a.shape and not b.shape):
        return a.dtype
    return b.dtype if b.shape and not a.shape else torch.promote_types(a.dtype, b.dtype)


def _swished(x: Node, gate: Node) -> Node | None:
    """x * sigmoid(x) is SiLU."""
    return x if type(gate) is Map and gate.name == "sigmoid" and gate.inputs[0] is x else None


def cat(recorder: Any, _: Any, tensors: Any, dim: int = 0) -> Any:
    parts = [*map(look_of, tensors)]
    if dim not in (1, -3) or not are_usual(recorder, *tensors) or parts[0].dim() != 4:
        return NotImplemented
    if len({(look.dtype, look.shape[:1], look.shape[2:]) for look in parts}) > 1:
        return NotImplemented
    node = side_by_side([*map(recorder.node, tensors)])
    return recorder.new(node, looks.dense(node.shape, parts[0].dtype, all(map(looks.is_last, parts))))


def _matmul(recorder: Any, function: Any, input: Any, other: Any, alpha: float = 1) -> Any:
    if other is None or not are_usual(recorder, input, other):
        return NotImplemented
    a, b, dtype = look_of(input).shape, look_of(other).shape, product_dtype(input, other)
    ranks = (3, 4) if function.__name__ == "matmul" else (3,)
    if not (dtype and len(a) in ranks and len(a) == len(b) and a[:-2] == b[:-2] and a[-1] == b[-2]):
        return NotImplemented
    node = attention.product(recorder.node(input), recorder.node(other), dtype)
    return recorder.new(node if alpha == 1 else gain(node, alpha), looks.dense(node.shape, dtype))


def _baddbmm(
    recorder: Any, function: Any, _: Any, batch1: Any, batch2: Any, *, beta: float = 1, alpha: float = 1
) -> Any:
    return _matmul(recorder, function, batch1, batch2, alpha) if beta == 0 else NotImplemented


def _softmax(recorder: Any, _: Any, input: Later, dim: int, dtype: Any = None, _stacklevel: int = 0) -> Any:
    look = look_of(input)
    if look.dim() < 2 or dim not in (-1, look.dim() - 1) or dtype not in (None, *recorder.DTYPES):
        return NotImplemented
    source, dtype = recorder.node(input), dtype or _widened_dtype(input)
    stored = torch.promote_types(source.dtype, dtype)
    node = Map(lambda x: x.softmax(-1), [source], look.shape, name="softmax", dtype=stored)
    return recorder.new(node, looks.dense(look.shape, dtype))


def _attention(
    recorder: Any,
    _: Any,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if attn_mask is not None or dropout_p or is_causal or not are_usual(recorder, query, key, value):
        return NotImplemented
    (q, k, v), dtype = (look_of(x).shape for x in (query, key, value)), product_dtype(query, key, value)
    if not (dtype and len(q) in (3, 4) and k == (*q[:-2], k[-2], q[-1]) and v[:-1] == k[:-1]):
        return NotImplemented
    factor = q[-1] ** -0.5 if scale is None else scale
    node = attention.Attention(recorder.node(query), recorder.node(key), recorder.node(value), factor, dtype)
    if len(q) == 3:
        return recorder.new(node, looks.dense(node.shape, dtype))
    return recorder.new(node, looks.dense((q[0], q[2], q[1], v[3]), dtype).transpose(1, 2))  # as the fused kernels do


BEGINNINGS = {"conv2d", "linear", "group_norm"}
"""These are recorded on plain tensors too. The others only extend a record."""
BY_PIXELS: dict[Handler, str] = {
    _curve: "silu relu leaky_relu gelu mish hardtanh sigmoid tanh clamp neg",
    arithmetic: "add sub mul div",
    _normalize: "normalize",
    views.cast: "to type type_as float half bfloat16 double",
}
BY_PICTURES: dict[Handler, str] = {_conv2d: "conv2d", _interpolate: "interpolate"}
"""`frames` enters both kinds, `pad` and `cat`, for pictures and for videos."""
HANDLERS: dict[Handler, str] = {
    _linear: "linear",
    _shuffle: "pixel_shuffle pixel_unshuffle",
    _prelu: "prelu",
    _group_norm: "group_norm",
    _dropout: "dropout dropout2d",
    _matmul: "matmul bmm",
    _baddbmm: "baddbmm",
    _softmax: "softmax",
    _attention: "scaled_dot_product_attention",
}
