"""Run a convolution or linear layer with its epilogue as one oneDNN call, in float32.

The operators are torch's private ones, made for its compiler. `engines` tries them before it relies on them.
"""

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...runtime import torch_compat
from .call import Activation, Call, Epilogue

_MAX_REUSE = 4096  # beyond it, reordering is lost in the noise
_HIDE_NAN: dict[str, Any] = {
    name: getattr(functional, name) for name in ("relu", "hardtanh", "hardsigmoid", "hardswish")
}
"""The activations that torch applies afterwards. oneDNN's would turn a NaN into a number, which hides it from the
host's check.
"""


def is_on() -> bool:
    return torch.backends.mkldnn.is_available() and torch_compat.onednn_is_enabled()


@functools.cache
def has_fp16_arithmetic() -> bool:
    return torch_compat.onednn_has_fp16()


def packing_pays(call: Call) -> bool:
    """Return whether to keep a pack.

    Checking a linear layer's pack against its weight takes longer than the pack saves.
    """
    return call.kind != "linear" and call.reuse() <= _MAX_REUSE


def can_finish(call: Call, epilogue: Epilogue) -> bool:
    if epilogue.other is None:
        return epilogue.activation.name != "mish"
    if call.kind == "conv2d" and 1 in (epilogue.other.shape[1], epilogue.other.shape[2:].numel()):
        return False  # its layout is ambiguous, on which torch 2.7 fails
    return epilogue.activation.name in {"conv2d": ("none", "relu"), "linear": ("none",)}.get(call.kind, ())


def purpose(call: Call) -> Hashable:
    """Return what a pack is made for.

    A pack for another input size gives the right result, but can take 75 times as long.
    """
    return call.kind, call.x.shape, call[4:], torch.get_num_threads()


def pack(call: Call) -> Tensor:
    weight = call.weight.float()
    return _operator(call, 0)(weight if call.kind == "conv2d" else weight.contiguous(), *_geometry(call), call.x.shape)


def run(call: Call, packed: Tensor | None, epilogue: Epilogue) -> Tensor:
    """Return the layer's result with its epilogue. Pictures are converted to channels-last, and come back so."""
    operator, clamp = _operator(call, 1), _HIDE_NAN.get(epilogue.activation.name)
    memory_format = torch.contiguous_format if call.kind == "linear" else torch.channels_last

    def operand(tensor: Tensor) -> Tensor:
        return tensor.float().contiguous(memory_format=memory_format)

    bias = None if call.bias is None else call.bias.float().contiguous()
    x, layer = operand(call.x), (operand(call.weight) if packed is None else packed, bias, *_geometry(call))
    if epilogue.other is None:
        y = operator(x, *layer, *(Activation() if clamp else epilogue.activation))
    elif call.kind == "linear":
        y = operator.binary(x, operand(epilogue.other), *layer, epilogue.join)
    else:
        y = operator.binary(x, operand(epilogue.other), *layer, epilogue.join, None, None, [], None)
    return (clamp(y, *epilogue.activation.scalars, True) if clamp else y).to(call.x.dtype)


def _operator(call: Call, step: int) -> Any:
    return getattr(torch.ops.mkldnn, torch_compat.ONEDNN_OPERATORS[call.kind][step])


def _geometry(call: Call) -> tuple[Any, ...]:
    if call.kind == "linear":
        return ()
    paddings = (call.padding,) if call.kind == "conv2d" else (call.padding, call.output_padding)
    return *paddings, call.stride, call.dilation, call.groups
