"""Record a video model's calls as calls on each of its frames. See `planes`.

A convolution over time becomes one of the frames that it reads, side by side. Taps that meet only zeros are left out.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..runtime import torch_compat
from . import calls, looks, planes, views
from .borders import Pad
from .calls import look_of
from .graph import Node, Value, side_by_side
from .later import Later
from .planes import Planes
from .products import Conv
from .views import Handler
from .weights import Taps


def _is_video(x: Any) -> bool:
    """Also one whose frames have been made into a batch."""
    if type(x) is not Later:
        return False
    buffer, look, _ = handle = x.fastnorm_handle
    return look.dim() == 5 or (look.dim() == 4 and type(buffer.node) is Planes and type(handle.node()) is Planes)


def _planes(recorder: Any, x: Any) -> Planes:
    if type(x) is Later or x.dim() != 5:
        return planes.of(recorder.node(x))
    frames = [frame[None] for sample in x for frame in sample.unbind(1)]
    nothing = Value(x.new_zeros(()).expand(frames[0].shape))
    return planes.video([recorder.snapshot(frame) if frame.any() else None for frame in frames], len(x), nothing)


def _laters(recorder: Any, x: Any) -> list[Later]:
    return [recorder.new(node, looks.dense(node.shape, look_of(x).dtype)) for node in _planes(recorder, x).pictures()]


def _on_each(handler: Handler, recorder: Any, function: Any, x: Later, *args: Any, **kwargs: Any) -> Any:
    """The video of the handler's results, and their dtype; or None. An argument that is a list has one for each."""
    results = []
    for i, frame in enumerate(_laters(recorder, x)):
        y = handler(recorder, function, frame, *(a[i] if type(a) is _Each else a for a in args), **kwargs)
        if type(y) is not Later:
            return None
        results.append(y.fastnorm_handle.node())
    return planes.video(results, len(look_of(x)) if look_of(x).dim() == 5 else None), look_of(y).dtype


class _Each(list[Later]):
    pass


def _by_pixels(handler: Handler, recorder: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    if not (args and _is_video(args[0])) or "other" in kwargs:
        return handler(recorder, function, *args, **kwargs)
    (x, *others), look = args, look_of(args[0])
    if handler is views.cast:
        if (y := handler(recorder, function, *args, **kwargs)) is x or y is NotImplemented:
            return y
    elif others and isinstance(other := others[0], Tensor):
        shape = (1,) * (look.dim() - look_of(other).dim()) + look_of(other).shape
        if shape == look.shape == look_of(other).shape:
            others[0] = _Each(_laters(recorder, other))
        elif type(other) is not Later and len(shape) == look.dim() and {shape[0], *shape[2:]} == {1}:
            others[0] = other.reshape(-1, 1, 1) if other.dim() else other
        else:
            return handler(recorder, function, *args, **kwargs)
    if not (found := _on_each(handler, recorder, function, x, *others, **kwargs)):
        return NotImplemented
    if handler is views.cast:
        return recorder.new(found[0], looks.cast(look, found[1]))
    return recorder.new(found[0], looks.elementwise(found[1], *map(look_of, args[: 1 + (handler is calls.arithmetic)])))


def _by_pictures(handler: Handler, recorder: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """The call on the whole batch checks the arguments, and tells the result's look."""
    y = handler(recorder, function, *args, **kwargs)
    found = type(y) is Later and args and _is_video(args[0]) and _on_each(handler, recorder, function, *args, **kwargs)
    return recorder.new(found[0], look_of(y)) if found else y


def _pad(recorder: Any, function: Any, input: Later, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    look = look_of(input)
    if (look.dim(), len(pad), mode) != (5, 6, "constant"):
        return _by_pictures(calls.pad, recorder, function, input, pad, mode, value)
    if value or not all(type(size) is int and size >= 0 for size in pad):
        return NotImplemented
    pictures = _planes(recorder, input).pictures()
    pictures = [Pad(picture, pad[:4], mode) for picture in pictures] if any(pad[:4]) else pictures
    inner = planes.video(pictures, len(look))
    node = Planes(inner.inputs, np.pad(inner.table, ((0, 0), (0, 0), pad[4:]), constant_values=planes.ZEROS))
    return recorder.new(node, looks.dense(node.shape, look.dtype, looks.is_last(look)))


def _join(recorder: Any, function: Any, tensors: Any, dim: int = 0) -> Any:
    is_stack, parts = function.__name__ == "stack", [*map(look_of, tensors)]
    if not any(map(_is_video, tensors)):
        return NotImplemented if is_stack else calls.cat(recorder, function, tensors, dim)
    forms, axes = {(part.dtype, part.dim(), part.shape[-2:]) for part in parts}, parts[0].dim() + is_stack
    if len(forms) > 1 or not (-axes <= dim < axes and dim % axes < axes - 2 and calls.are_usual(recorder, *tensors)):
        return NotImplemented
    join = functools.partial(np.stack if is_stack else np.concatenate, axis=dim % axes)
    node = planes.joined(join, [_planes(recorder, x) for x in tensors])
    return recorder.new(node, looks.dense(node.shape, parts[0].dtype, not is_stack and all(map(looks.is_last, parts))))


def _conv3d(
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
    if Later in (type(weight), type(bias)) or not calls.are_usual(recorder, input, weight, bias):
        return NotImplemented
    look, dtype = look_of(input), calls.product_dtype(input, weight, bias)
    (step, *stride), (before, *padding), (spread, *dilation) = (
        (n,) * 3 if type(n) is int else n for n in (stride, padding, dilation)
    )
    if not (dtype and look.dim() == weight.dim() == 5 and groups == 1 and min(step, spread, before + 1) > 0):
        return NotImplemented
    picture, taps = ((first, channels, *rest) for first, channels, _, *rest in ((1, *look.shape[1:]), weight.shape))
    shape, *geometry = calls.convolved(picture, taps, tuple(stride), tuple(padding), tuple(dilation), 1)
    span, length = spread * (weight.shape[2] - 1) + 1, look.shape[2]
    if not shape or span > length + 2 * before or not (bias is None or bias.shape == shape[1:2]):
        return NotImplemented
    pictures, held, results = _planes(recorder, input).pictures(), (recorder.hold(weight), recorder.hold(bias)), []
    for first in range(0, len(pictures), length):
        frames = [None] * before + pictures[first : first + length] + [None] * before
        for start in range(0, len(frames) - span + 1, step):
            window = enumerate(frames[start : start + span : spread])
            read = {tap: frame for tap, frame in window if frame and not planes.is_blank(frame)}
            if not read:
                return NotImplemented
            results.append(_convolution(read, shape, dtype, held, geometry))
    node = planes.video(results, len(look))
    return recorder.new(node, looks.dense(node.shape, dtype, looks.is_last(look) or looks.is_last(weight)))


def _convolution(read: dict[int, Any], shape: Any, dtype: torch.dtype, held: Any, geometry: Any) -> Conv:
    """Of the frames that those taps read. It takes in their padding."""
    sources: list[Node] = [*read.values()]
    (stride, padding, dilation, _), pads = geometry, {type(n) is Pad and (n.mode, *n.sizes) for n in sources}
    if len(pads) == 1 and (pad := pads.pop()) and pad[0] == "constant" and pad[1::2] == pad[2::2]:
        sources, padding = [source.inputs[0] for source in sources], (padding[0] + pad[3], padding[1] + pad[1])
    node = Conv(side_by_side(sources) if len(read) > 1 else sources[0], shape, dtype, Taps(held[0], [*read]), held[1])
    node.stride, node.padding, node.dilation, node.groups = stride, padding, dilation, 1
    return node


def _cudnn_convolution(
    recorder: Any, _: Any, input: Any, weight: Any, padding: Any, stride: Any, dilation: Any, groups: int, **__: Any
) -> Any:
    """Some hosts call cuDNN's own function, to get round a fault in torch's."""
    if torch_compat.autocast_on(weight.device):
        return NotImplemented
    return _conv3d(recorder, None, input, weight, None, stride, padding, dilation, groups)


BEGINNINGS: dict[Handler, str] = {_conv3d: "conv3d", _cudnn_convolution: "cudnn_convolution"}
HANDLERS: dict[Handler, str] = {
    **BEGINNINGS,
    _pad: "pad",
    _join: "cat concat stack",
    **{functools.partial(_by_pixels, handler): names for handler, names in calls.BY_PIXELS.items()},
    **{functools.partial(_by_pictures, handler): names for handler, names in calls.BY_PICTURES.items()},
}
