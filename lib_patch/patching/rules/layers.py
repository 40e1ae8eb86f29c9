"""Convolution and linear layers: on the CPU's engines, and channels-last under Tiling's circular padding."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import Conv2d, ConvTranspose2d, Linear, functional  # by name, as Forge rebinds the classes

from ...ops.convolution import engines, packs
from ...ops.convolution.call import Call, Epilogue
from ...ops.dispatch import is_recorded, needs_gradients
from ...runtime import torch_compat
from .. import edits, known
from ..stand_in import Interception, StandIn, Steps
from . import channels_last, widening

TYPES = (Conv2d, ConvTranspose2d, Linear)
SMALL_LINEAR, SMALL_CONVOLUTION = 1 << 20, 1 << 15
"""A float32 layer with fewer weights stays stock, unless `any_size` is set: the hook costs a small call too much."""
SMALL_CALL = 1 << 24
"""A float32 call with fewer multiplications is left to torch."""
FEW_ROWS = 32
"""So is a linear layer's with fewer rows: it waits for memory, whatever the engine."""

_SIGNATURES: dict[Any, tuple[str, tuple[str, ...]]] = {  # the arguments after x, weight and bias
    torch_compat.LINEAR: ("linear", ()),
    torch_compat.CONV2D: ("conv2d", ("stride", "padding", "dilation", "groups")),
    torch.conv_transpose2d: ("conv_transpose2d", ("stride", "padding", "output_padding", "groups", "dilation")),
}


def has_engine(layer: Any) -> bool:
    return RULE.is_on(layer) and vars(layer)[edits.RECORD]["on_cpu"]


def is_fused_by_torch(module: Any) -> bool:
    """Torch runs this layer in one native call, unless something in it has a hook."""
    return type(module) is nn.TransformerEncoderLayer and module.linear1.weight.dtype == torch.float32


def gains(layer: Any, x: Any) -> bool:
    """Whether this call of the layer would go to an engine."""
    return type(x) is Tensor and RULE.is_on(layer) and _suits_engines(layer, layer.__dict__[edits.RECORD], x)


def run_fused(layer: Any, x: Tensor, epilogue: Epilogue) -> tuple[Tensor, bool]:
    """Return `layer(x)`, and whether the epilogue is in it already. The caller has checked `edits.may_fuse`."""
    if not (gains(layer, x) and torch_compat.is_unwatched(layer)):
        return layer(x), False
    return _OnEngines.run(layer.forward, enter(layer, x), (layer, epilogue))


def run_doubled(layer: Any, x: Tensor) -> Tensor:
    """`layer` of `x` at twice its size, for a layer that `gains`, and is unwatched."""
    return _DoubledOnEngines.run(layer.forward, enter(layer, x), (layer, None))[0]


def _before(layer: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    record = layer.__dict__.get(edits.RECORD)
    if not (record and args and type(args[0]) in (Tensor, widening.Widening)):
        return None
    x = args[0]
    if record["channels_last"]:
        x = enter(layer, x)
    elif x.dtype is torch.float32 and x.numel() < record["least"]:  # a small model would feel anything longer
        return None
    if _suits_engines(layer, record, x):
        x = _OnEngines.alias(x, (layer, None))
    elif record["channels_last"] and layer.__dict__.get("padding_mode") == "circular":
        x = Interception.alias(x, None)
    return None if x is args[0] else (x, *args[1:])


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
        return not x.is_nested and widening.is_needed(x)
    return not x.is_nested and x.numel() >= record["least"] and not torch_compat.cpu_is_autocasting()


def _least_input(layer: Any, weight: Tensor) -> int:
    """The elements of the smallest float32 input that gains."""
    rows = SMALL_CALL // weight.numel()
    return max(FEW_ROWS, rows) * weight.shape[-1] if isinstance(layer, Linear) else rows * layer.in_channels


class _OnEngines(Interception):
    """The terms are the layer and its epilogue."""

    def fused(self, function: Any, steps: Steps, *args: Any, **kwargs: Any) -> Tensor | None:
        if function not in _SIGNATURES or kwargs:
            return None
        return _on_engine(self.terms[0], function, self.after(steps, self.x), args, self.terms[1])

    def plain(self, function: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        if function not in _SIGNATURES or any(isinstance(value, StandIn) for value in (*args, *kwargs.values())):
            return None
        y = (
            None
            if kwargs
            else _on_engine(self.terms[0], function, torch_compat.as_subclass(x, Tensor), args, Epilogue())
        )
        if y is not None:
            return y if type(x) is Tensor else torch_compat.as_subclass(y, type(x))
        return (
            widening.widened(function, x, *args, **kwargs) if x.dtype == torch.float16 else function(x, *args, **kwargs)
        )

    def pad(self, x: Tensor, sizes: tuple[int, ...]) -> Tensor:
        is_converted = vars(self.terms[0]).get(edits.RECORD, {}).get("channels_last")
        return super().pad(x, sizes) if is_converted else torch_compat.PAD(x, sizes, "circular")


class _DoubledOnEngines(_OnEngines):
    def fused(self, function: Any, steps: Steps, *args: Any, **kwargs: Any) -> Tensor | None:
        return None if steps or kwargs else _on_engine(self.terms[0], function, self.x, args, Epilogue(), doubled=True)

    def make_input(self) -> Tensor:
        return functional.interpolate(self.x, scale_factor=2.0)


def _on_engine(
    layer: Any, function: Any, x: Tensor, args: tuple[Any, ...], epilogue: Epilogue, doubled: bool = False
) -> Tensor | None:
    kind, names = _SIGNATURES.get(function, ("", ()))
    if not kind or len(args) != 2 + len(names) or torch_compat.cpu_is_autocasting():
        return None
    geometry: dict[str, Any] = {"doubled": doubled}
    for name, value in zip(names, args[2:], strict=True):
        if isinstance(value, int):
            geometry[name] = value if name == "groups" else (value, value)
        elif isinstance(value, tuple | list) and len(value) == 2:
            geometry[name] = tuple(value)
        else:  # such as padding="same"
            return None
    call = Call(kind, x, *args[:2], **geometry)
    tensors = (call.x, call.weight, call.bias, epilogue.other)
    if is_recorded(*tensors) or needs_gradients(*tensors):
        return None
    own = call.weight is torch_compat.parameters(layer).get("weight")  # or it is made afresh for each call
    packing = own and layer.__dict__.get(edits.RECORD, {}).get("pack")
    return engines.run(call, epilogue, layer if packing else None)


def _applies(layer: Any, options: edits.Options) -> bool:
    if channels_last.converts(layer, options):
        return True
    cls = type(layer)
    if not (options.on_cpu and isinstance(layer, TYPES) and (cls in TYPES or cls.__module__ in known.FORK_OPERATIONS)):
        return False
    weight = torch_compat.parameters(layer).get("weight")
    if options.any_size or weight is None or weight.element_size() < 4:  # Forge's weights come later
        return True
    if isinstance(layer, Linear):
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
