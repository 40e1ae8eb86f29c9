"""Record a video model's calls on a single frame as calls on a picture. More frames get real values.

A causal convolution puts zeros before the first frame. The taps that would multiply only those are left out.
"""

import functools
from typing import Any

from torch import Tensor

from ..runtime import torch_compat
from . import calls, looks
from .graph import Node, view
from .later import Later
from .views import Handler, cast


class _Padded(Node):
    """One frame among zeros. Only a reader other than a convolution computes it."""

    def __init__(self, source: Node, sizes: tuple[int, ...]) -> None:
        self.sizes, (*rest, height, width) = sizes, source.shape
        super().__init__([source], (*rest, 1 + sum(sizes[4:]), height + sum(sizes[2:4]), width + sum(sizes[:2])))

    def compute(self, start: int, stop: int, *inputs: Tensor) -> Tensor:
        return torch_compat.PAD(inputs[0][:, :, None], self.sizes)


def _is_frame(x: Any) -> bool:
    return isinstance(x, Tensor) and len(shape := calls.look_of(x).shape) == 5 and shape[2] == 1


def _picture(recorder: Any, x: Any) -> Any:
    """Of a frame, or of what is broadcast over one."""
    if type(x) is Later:
        look = calls.look_of(x).squeeze(2)
        return recorder.new(view(recorder.node(x), shape=look.shape), look)
    return x.squeeze(-3) if isinstance(x, Tensor) and x.dim() > 2 else x


def _frame(recorder: Any, y: Any) -> Any:
    if type(y) is not Later:
        return y
    look = calls.look_of(y).unsqueeze(2)
    return recorder.new(view(recorder.node(y), shape=look.shape), look)


def on_frames_too(handler: Handler, recorder: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """For a call that treats each pixel alone."""
    tensors = [x for x in args[: 1 if handler is cast else 2] if isinstance(x, Tensor)]
    are_frames = all(_is_frame(x) or (type(x) is not Later and x.shape[-3:-2] in ((), (1,))) for x in tensors)
    if not (args and type(args[0]) is Later and are_frames):
        return handler(recorder, function, *args, **kwargs)
    pictures = [_picture(recorder, x) for x in args[: len(tensors)]]
    y = handler(recorder, function, *pictures, *args[len(tensors) :], **kwargs)
    return args[0] if y is pictures[0] else _frame(recorder, y)


def _pad(recorder: Any, function: Any, input: Later, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    if not (_is_frame(input) and len(pad) == 6 and mode == "constant" and not value):
        return calls.pad(recorder, function, input, pad, mode, value)
    if not all(type(size) is int and size >= 0 for size in pad) or not calls.look_of(input).is_contiguous():
        return NotImplemented
    node = _Padded(recorder.node(_picture(recorder, input)), tuple(pad))
    return recorder.new(node, looks.dense(node.shape, calls.look_of(input).dtype))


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
    (_, *stride), (before, *padding), (step, *dilation) = (
        (n,) * 3 if type(n) is int else n for n in (stride, padding, dilation)
    )
    node = recorder.node(input) if type(input) is Later else None
    if type(node) is _Padded and node.sizes[:4:2] == node.sizes[1:4:2] and not before:
        (left, _, top, _, before, _), frames, look = node.sizes, node.shape[2], calls.look_of(input)
        padding = padding[0] + top, padding[1] + left
        picture = recorder.new(node.inputs[0], looks.dense(node.inputs[0].shape, look.dtype))
    elif _is_frame(input):
        picture, frames = _picture(recorder, input), 1 + 2 * before
    else:
        return NotImplemented
    if type(weight) is Later or weight.dim() != 5 or weight.shape[2] != frames or step != 1:
        return NotImplemented
    return _frame(
        recorder, calls.conv2d(recorder, None, picture, weight[:, :, before], bias, stride, padding, dilation, groups)
    )


def _cudnn_convolution(
    recorder: Any, _: Any, input: Any, weight: Any, padding: Any, stride: Any, dilation: Any, groups: int, **__: Any
) -> Any:
    """Some hosts call cuDNN's own function, to get round a fault in torch's."""
    is_cast = torch_compat.autocast_on(
        input.fastnorm_handle.buffer.node.device if type(input) is Later else input.device
    )
    return (
        NotImplemented if is_cast else _conv3d(recorder, None, input, weight, None, stride, padding, dilation, groups)
    )


BEGINNINGS: dict[Handler, str] = {_conv3d: "conv3d", _cudnn_convolution: "cudnn_convolution"}
HANDLERS: dict[Handler, str] = {
    **BEGINNINGS,
    _pad: "pad",
    **{functools.partial(on_frames_too, handler): names for handler, names in calls.BY_PIXELS.items()},
}
