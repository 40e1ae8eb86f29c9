"""Convolution and linear layers: on the CPU's engines, and channels-last under Tiling's circular padding.

A fused block gets a layer's `Call` from `call_of`. Any other call passes our hook, which gives it an alias.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import Conv2d, ConvTranspose2d, Linear, functional  # by name, as Forge rebinds the classes

from ...ops.convolution import engines, packs
from ...ops.convolution.call import Call, Epilogue
from ...ops.dispatch import is_recorded, needs_gradients
from ...ops.widening import is_needed, widened
from ...runtime import layout, torch_compat
from .. import edits, known, layer_calls
from ..alias import alias
from . import channels_last, widening

TYPES = (Conv2d, ConvTranspose2d, Linear)
SMALL_LINEAR, SMALL_CONVOLUTION = 1 << 20, 1 << 15
"""A float32 layer with fewer weights stays stock, unless `any_size` is set: the hook costs a small call too much."""
SMALL_CALL = 1 << 24
"""A float32 call with fewer multiplications is left to torch."""
FEW_ROWS = 32
"""So is a linear layer's with fewer rows: it waits for memory, whatever the engine."""

_KINDS: dict[str, tuple[Any, tuple[str, ...]]] = {  # torch's function, and its arguments after x, weight and bias
    "linear": (torch_compat.LINEAR, ()),
    "conv2d": (torch_compat.CONV2D, ("stride", "padding", "dilation", "groups")),
    "conv_transpose2d": (torch.conv_transpose2d, ("stride", "padding", "output_padding", "groups", "dilation")),
}
_NAMES = {function: kind for kind, (function, _) in _KINDS.items()}
_CIRCULAR = ({"mode": "circular", "value": None}, {"mode": "circular"})  # the second is torch 2.1's
_NOTHING = Epilogue()


def has_engine(layer: Any) -> bool:
    return RULE.is_on(layer) and vars(layer)[edits.RECORD]["on_cpu"]


def is_fused_by_torch(module: Any) -> bool:
    """Torch runs this layer in one native call, unless something in it has a hook."""
    return type(module) is nn.TransformerEncoderLayer and module.linear1.weight.dtype == torch.float32


def gains(layer: Any, x: Any) -> bool:
    """Whether this call of the layer would go to an engine."""
    return type(x) is Tensor and RULE.is_on(layer) and _suits_engines(layer, layer.__dict__[edits.RECORD], x)


def call_of(layer: Any, x: Any) -> Call | None:
    """What `layer(x)` would ask of torch, or None if we cannot be sure. The caller has checked `edits.may_fuse`."""
    if type(x) is not Tensor or not torch_compat.is_unwatched(layer):
        return None
    if isinstance(layer, Conv2d):
        return _convolution_of(layer, x)
    kind, cls = ("conv_transpose2d", ConvTranspose2d) if isinstance(layer, ConvTranspose2d) else ("linear", Linear)
    function, names = _KINDS[kind]
    is_usual = getattr(functional, kind) is function and layer.__dict__.get("padding_mode", "zeros") == "zeros"
    found = is_usual and layer_calls.reader(type(layer), cls)(layer, x)
    return Call(kind, x, found[0], found[1], **{name: getattr(layer, name) for name in names}) if found else None


def _convolution_of(conv: Any, x: Tensor) -> Call | None:
    mode, padding = conv.padding_mode, conv.padding
    is_usual = mode == "zeros" or (mode == "circular" and known.is_torchs(functional.pad, "pad"))
    if not (is_usual and type(padding) is tuple and torch_compat.convolves_as_torch_does(conv)):
        return None
    x = enter(conv, x)
    found = layer_calls.reader(type(conv), Conv2d)(conv, x)
    if found and mode == "circular":
        x, padding = _wrap_around(conv, x, torch_compat.padding_sizes(conv)), (0, 0)
    return Call("conv2d", x, found[0], found[1], conv.stride, padding, conv.dilation, conv.groups) if found else None


def run(layer: Any, x: Any, epilogue: Epilogue = _NOTHING) -> tuple[Tensor, bool]:
    """Return `layer(x)`, and whether the epilogue is in it already."""
    call = call_of(layer, x)
    return (layer(x), False) if call is None else compute(layer, call, epilogue)


def without_bias(conv: Any, x: Any) -> tuple[Tensor, Tensor | None]:
    """`conv(x)` as a result, and a bias for the next kernel to add, or None. On a card, cuDNN gives a bias a pass."""
    call = call_of(conv, x) if isinstance(conv, Conv2d) else None
    if call is None:
        return conv(x), None
    _, x, weight, bias, stride, padding, dilation, groups, _, _ = call
    y = torch_compat.CONV2D(x, weight, None, stride, padding, dilation, groups)
    return y, bias if bias is None or bias.dtype is y.dtype else bias.to(y.dtype)  # as autocast would, for FP8 too


def compute(layer: Any, call: Call, epilogue: Epilogue = _NOTHING) -> tuple[Tensor, bool]:
    function, names = _KINDS[call.kind]
    if gains(layer, call.x):
        if epilogue is not _NOTHING and (y := on_engine(layer, call, epilogue)) is not None:
            return y, True
        if (y := on_engine(layer, call)) is not None:
            return y, False
        function = functools.partial(widened, function)
    return function(*call[1:4], *[getattr(call, name) for name in names]), False


def on_engine(layer: Any, call: Call, epilogue: Epilogue = _NOTHING) -> Tensor | None:
    tensors = (call.x, call.weight, call.bias, epilogue.other)
    if torch_compat.cpu_is_autocasting() or is_recorded(*tensors) or needs_gradients(*tensors):
        return None
    own = call.weight is torch_compat.parameters(layer).get("weight")  # or it is made afresh for each call
    packing = own and layer.__dict__.get(edits.RECORD, {}).get("pack")
    return engines.run(call, epilogue, layer if packing else None)


def _before(layer: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    record = layer.__dict__.get(edits.RECORD)
    if not (record and args and type(args[0]) in (Tensor, widening.Widening, widening.Attending)):
        return None
    x = args[0]
    if record["channels_last"]:
        x = enter(layer, x)
    elif x.dtype is torch.float32 and x.numel() < record["least"]:  # a small model would feel anything longer
        return None
    suits = _suits_engines(layer, record, x)
    if suits or (record["channels_last"] and layer.__dict__.get("padding_mode") == "circular"):
        x = alias(x, functools.partial(_answer, layer, suits))
    return None if x is args[0] else (x, *args[1:])


def _answer(layer: Any, suits_engines: bool, function: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    if function is functional.pad and kwargs in _CIRCULAR and len(args[0]) == 4:
        return _wrap_around(layer, x, args[0])
    if not (suits_engines and function in _NAMES):
        return None
    call = None if kwargs else _parsed(_NAMES[function], torch_compat.as_subclass(x, Tensor), args)
    y = call and on_engine(layer, call)
    if y is not None:
        return y if type(x) is Tensor else torch_compat.as_subclass(y, type(x))
    return widened(function, x, *args, **kwargs) if x.dtype == torch.float16 else None


def _parsed(kind: str, x: Tensor, args: tuple[Any, ...]) -> Call | None:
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


def _wrap_around(layer: Any, x: Tensor, sizes: Any) -> Tensor:
    is_converted = layer.__dict__.get(edits.RECORD, {}).get("channels_last")
    return layout.wrap_around(x, sizes) if is_converted else torch_compat.PAD(x, sizes, "circular")


def enter(layer: Any, x: Tensor) -> Tensor:
    record = layer.__dict__.get(edits.RECORD)
    return channels_last.enter(layer, x) if record and channels_last.LENDING.name in record["rules"] else x


def _suits_engines(layer: Any, record: dict[str, Any], x: Tensor) -> bool:
    if not record["on_cpu"]:
        return False
    if not x.is_cpu:
        packs.drop(layer)  # it has moved
        return False
    if x.dtype != torch.float32:
        return not x.is_nested and is_needed(x)
    return not x.is_nested and x.numel() >= record["least"] and not torch_compat.cpu_is_autocasting()


def _is_linear(layer: Any) -> bool:
    """Forge's is no subclass of torch's."""
    return isinstance(layer, Linear) or type(layer).__qualname__ == "ForgeOperations.Linear"


def _least_input(layer: Any, weight: Tensor) -> int:
    """The elements of the smallest float32 input that gains."""
    rows = SMALL_CALL // weight.numel()
    return max(FEW_ROWS, rows) * weight.shape[-1] if _is_linear(layer) else rows * layer.in_channels


def _applies(layer: Any, options: edits.Options) -> bool:
    if channels_last.converts(layer, options):
        return True
    cls = type(layer)
    is_a_forks = cls.__module__ in known.FORK_OPERATIONS and (isinstance(layer, TYPES) or _is_linear(layer))
    if not (options.on_cpu and (cls in TYPES or is_a_forks)):
        return False
    weight = torch_compat.parameters(layer).get("weight")
    if options.any_size or weight is None or weight.element_size() < 4:  # Forge's weights come later
        return True
    if _is_linear(layer):
        return weight.numel() >= SMALL_LINEAR
    return weight.numel() >= SMALL_CONVOLUTION and layer.groups == 1


class _Rule(edits.Hook):
    def make(self, module: Any) -> None:
        super().make(module)
        record, weight = vars(module)[edits.RECORD], torch_compat.parameters(module).get("weight")
        record["least"] = 0 if weight is None or not weight.numel() else _least_input(module, weight)
        if not record["pack"]:
            packs.drop(module)

    def undo(self, module: Any) -> None:
        super().undo(module)
        packs.drop(module)


RULE = _Rule("layer", _applies, ("before",), _before)
