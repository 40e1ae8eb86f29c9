"""Run convolution and linear layers on the CPU's engines, and keep them channels-last under circular padding.

An *engine* is one of FastNorm's ways to compute such a layer on a CPU. A fused block gets a layer's `Call` from
`call_of`. Any other call of the layer passes our hooks, which intercept its call of torch.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import Conv2d, ConvTranspose2d, Linear, functional  # by name, as Forge rebinds the classes

from ...ops.convolution import engines, packs
from ...ops.convolution.call import Call, Epilogue
from ...ops.dispatch import must_use_torch_ops, needs_gradients
from ...ops.widening import is_needed, widened
from ...runtime import layout, torch_compat
from .. import edits, filters, intercept, known, layer_calls, layout_guard
from . import channels_last

TYPES = (Conv2d, ConvTranspose2d, Linear)
SMALL_LINEAR, SMALL_CONVOLUTION = 1 << 20, 1 << 15
"""A float32 layer with fewer weights stays stock, unless `any_size` is set: the hook costs a small call too much."""
SMALL_CALL = 1 << 24
"""A float32 call with fewer multiplications is left to torch."""
FEW_ROWS = 32
"""A linear layer's call with fewer rows is left to torch too: it waits for memory, whatever the engine."""

_KINDS: dict[str, tuple[Any, tuple[str, ...]]] = {  # torch's function, and its arguments after x, weight and bias
    "linear": (torch_compat.LINEAR, ()),
    "conv2d": (torch_compat.CONV2D, ("stride", "padding", "dilation", "groups")),
    "conv_transpose2d": (torch.conv_transpose2d, ("stride", "padding", "output_padding", "groups", "dilation")),
}
_CIRCULAR = ({"mode": "circular", "value": None}, {"mode": "circular"})  # the second is torch 2.1's
_NOTHING = Epilogue()


def has_engine(layer: nn.Module) -> bool:
    return RULE.is_on(layer) and vars(layer)[edits.STATE].options.on_cpu


def is_fused_by_torch(module: Any) -> bool:
    """Return whether torch runs this module in one native call, which a hook on any of its layers would prevent."""
    return type(module) is nn.TransformerEncoderLayer and module.linear1.weight.dtype == torch.float32


def gains(layer: nn.Module, x: Tensor) -> bool:
    """Return whether this call of the layer would go to an engine."""
    return type(x) is Tensor and RULE.is_on(layer) and _suits_engines(layer, x)


def call_of(layer: nn.Module, x: Tensor) -> Call | None:
    """Return what `layer(x)` would ask of torch, or None if we cannot be sure. Check `edits.may_fuse` first."""
    if type(x) is not Tensor:
        return None
    if isinstance(layer, Conv2d):
        return _convolution_of(layer, x)
    kind, cls = ("conv_transpose2d", ConvTranspose2d) if isinstance(layer, ConvTranspose2d) else ("linear", Linear)
    function, names = _KINDS[kind]
    is_usual = getattr(functional, kind) is function and layer.__dict__.get("padding_mode", "zeros") == "zeros"
    found = is_usual and layer_calls.prepared(layer, cls, x)
    return Call(kind, x, found[0], found[1], **{name: getattr(layer, name) for name in names}) if found else None


def _convolution_of(conv: Conv2d, x: Tensor) -> Call | None:
    mode, padding = conv.padding_mode, conv.padding
    is_usual = mode == "zeros" or (mode == "circular" and known.is_torchs(functional.pad, "pad"))
    if not (is_usual and type(padding) is tuple and torch_compat.convolves_as_torch_does(conv)):
        return None
    read = layer_calls.weight_getter(conv, Conv2d)
    if type(read) is layer_calls.Unknown or not torch_compat.is_unwatched(conv):
        return None
    if conv.kernel_size == (1, 1):
        found = read(conv, x)
    else:
        try:
            found = read(conv, x := channels_last.enter(conv, x, sys._getframe(), is_known=True))
        finally:
            filters.give_back(conv)
    if found and mode == "circular":
        x, padding = _wrap_around(conv, x, torch_compat.padding_sizes(conv)), (0, 0)
    return Call("conv2d", x, found[0], found[1], conv.stride, padding, conv.dilation, conv.groups) if found else None


def run(layer: nn.Module, x: Tensor, epilogue: Epilogue = _NOTHING) -> tuple[Tensor, bool]:
    """Return `layer(x)`, and whether the epilogue is in it already."""
    call = call_of(layer, x)
    return (layer(x), False) if call is None else compute(layer, call, epilogue)


def without_bias(conv: nn.Module, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return `conv(x)` without its bias, and the bias for the next kernel to add, or None if none is left to add.

    On a card, cuDNN would spend a whole pass over the picture on the bias.
    """
    call = call_of(conv, x) if isinstance(conv, Conv2d) else None
    if call is None:
        return conv(x), None
    x, weight, bias, stride, padding, dilation, groups = call[1:8]
    y = torch_compat.CONV2D(x, weight, None, stride, padding, dilation, groups)
    return y, bias if bias is None or bias.dtype is y.dtype else bias.to(y.dtype)  # as autocast would, for FP8 too


def compute(layer: nn.Module, call: Call, epilogue: Epilogue = _NOTHING) -> tuple[Tensor, bool]:
    """Return the call's result, and whether the epilogue is in it already."""
    function, names = _KINDS[call.kind]
    if gains(layer, call.x):
        if epilogue is not _NOTHING and (y := on_engine(layer, call, epilogue)) is not None:
            return y, True
        if (y := on_engine(layer, call)) is not None:
            return y, False
        function = functools.partial(widened, function)
    return function(*call[1:4], *[getattr(call, name) for name in names]), False


def on_engine(layer: nn.Module, call: Call, epilogue: Epilogue = _NOTHING) -> Tensor | None:
    """Return the call's result with its epilogue, or None if no engine takes the call."""
    tensors = (call.x, call.weight, call.bias, epilogue.other)
    if torch_compat.cpu_is_autocasting() or must_use_torch_ops(*tensors) or needs_gradients(*tensors):
        return None
    own = call.weight is filters.peek(layer)  # or it is made afresh for each call
    packing = own and (state := layer.__dict__.get(edits.STATE)) and state.options.pack
    return engines.run(call, epilogue, layer if packing else None)


def _before(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    state = layer.__dict__.get(edits.STATE)
    if not (state and args and type(x := args[0]) is Tensor):
        return None
    if state.options.channels_last and channels_last.is_spatial(layer):
        x = channels_last.enter(layer, x, sys._getframe(2))  # torch's call of the layer, which is running this hook
    elif x.dtype is torch.float32 and x.numel() < state.least_input:  # a small model would feel anything longer
        return None
    if _suits_engines(layer, x) or (
        layer.__dict__.get("padding_mode") == "circular" and layout_guard.is_channels_last(layer)
    ):
        return intercept.Arguments((x, *args[1:])).answered(layer, _ANSWERS)
    return None if x is args[0] else (x, *args[1:])


def _after(layer: nn.Module, *_: object) -> None:
    filters.give_back(layer)
    intercept.end(layer)


def _padded(
    layer: nn.Module, _: object, x: Tensor, sizes: Sequence[int], *args: object, **kwargs: object
) -> Tensor | None:
    return _wrap_around(layer, x, sizes) if not args and kwargs in _CIRCULAR and len(sizes) == 4 else None


def _multiplied(layer: nn.Module, function: Callable[..., Tensor], *args: Any, **kwargs: object) -> Tensor | None:
    if kwargs or not gains(layer, args[0]):
        return None
    call = _parsed(function.__name__, args[0], args[1:])
    y = call and on_engine(layer, call)
    return widened(function, *args) if y is None else y


_ANSWERS: dict[str, Any] = {"pad": _padded, **dict.fromkeys(_KINDS, _multiplied)}


def _parsed(kind: str, x: Tensor, args: tuple[Any, ...]) -> Call | None:
    """Return the `Call` that these arguments of torch's function spell, or None if they are unusual."""
    names = _KINDS[kind][1]
    if len(args) != 2 + len(names):
        return None
    geometry: dict[str, Any] = {}
    for name, value in zip(names, args[2:], strict=True):
        if isinstance(value, int):
            geometry[name] = value if name == "groups" else (value, value)
        elif isinstance(value, tuple | list) and len(value) == 2:
            geometry[name] = tuple(value)
        else:  # such as padding="same"
            return None
    return Call(kind, x, *args[:2], **geometry)


def _wrap_around(layer: nn.Module, x: Tensor, sizes: Sequence[int]) -> Tensor:
    return (
        layout.wrap_around(x, sizes) if layout_guard.is_channels_last(layer) else torch_compat.PAD(x, sizes, "circular")
    )


def _suits_engines(layer: nn.Module, x: Tensor) -> bool:
    state = layer.__dict__[edits.STATE]
    if not state.options.on_cpu:
        return False
    if not x.is_cpu:
        packs.drop(layer)  # it has moved
        return False
    if x.dtype != torch.float32:
        return not x.is_nested and is_needed(x)
    return not x.is_nested and x.numel() >= state.least_input and not torch_compat.cpu_is_autocasting()


def _least_input(layer: Any, weight: Tensor) -> int:
    """Return the number of elements in the smallest float32 input that gains from an engine."""
    rows = SMALL_CALL // weight.numel()
    return max(FEW_ROWS, rows) * weight.shape[-1] if weight.dim() == 2 else rows * layer.in_channels


def _applies(layer: Any, options: edits.Options) -> bool:
    if options.channels_last and channels_last.is_spatial(layer):
        return True
    if not (options.on_cpu and (kind := known.kind_of(type(layer))) in TYPES):
        return False
    weight = filters.peek(layer)
    if options.any_size or weight is None or weight.element_size() < 4:  # a host may load the weights later
        return True
    return (
        weight.numel() >= SMALL_LINEAR if kind is Linear else weight.numel() >= SMALL_CONVOLUTION and layer.groups == 1
    )


class _Rule(edits.Hook):
    def make(self, module: nn.Module) -> None:
        super().make(module)
        state, weight = vars(module)[edits.STATE], filters.peek(module)
        state.least_input = 0 if weight is None or not weight.numel() else _least_input(module, weight)
        if not state.options.pack:
            packs.drop(module)

    def undo(self, module: nn.Module) -> None:
        super().undo(module)
        packs.drop(module)
        filters.restore(module)


RULE = edits.around("layer", applies=_applies, before=_before, after=_after, kind=_Rule)
