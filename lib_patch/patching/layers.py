"""Convolution, linear and attention layers on the CPU.

The host's forward chain always runs, as LoRAs are merged there. We step in beneath it, where it calls torch.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from ..cpu import layers as engines
from ..cpu import packs
from ..cpu.layer_call import Call, Epilogue
from ..ops import backends
from . import forwards, undo

TYPES = (nn.Conv2d, nn.ConvTranspose2d, nn.Linear)
_SIGNATURES: dict[Any, tuple[str, tuple[str, ...]]] = {  # the arguments after x, weight and bias
    torch._C._nn.linear: ("linear", ()),
    torch.conv2d: ("conv2d", ("stride", "padding", "dilation", "groups")),
    torch.conv_transpose2d: ("conv_transpose2d", ("stride", "padding", "output_padding", "groups", "dilation")),
}
_PRODUCTS = {  # by name, as hosts spell attention with functions, methods and operators
    *("linear", "conv1d", "conv2d", "conv_transpose2d", "matmul", "__matmul__", "bmm", "baddbmm", "einsum"),
    *("scaled_dot_product_attention", "multi_head_attention_forward"),
}
_PACK = "_fastnorm_pack"
_is_autocasting = (
    torch.is_autocast_cpu_enabled if torch.__version__ < "2.4" else lambda: torch.is_autocast_enabled("cpu")
)


def patch(module: nn.Module, pack: bool) -> None:
    if isinstance(module, TYPES):
        undo.set_attribute(module, _PACK, pack)
        undo.log_of(module).record(packs.drop)
        forwards.install(module, _forward)
    else:
        forwards.install(module, _attention_forward)


def takes(module: nn.Module) -> bool:
    """A module that is wrongly taken for attention loses nothing."""
    named = re.search("Attention|Attn", type(module).__name__)
    return isinstance(module, TYPES) or (named is not None and not isinstance(module, torch.jit.ScriptModule))


def is_ours(module: Any) -> bool:
    return isinstance(module, TYPES) and forwards.installed(module) is _forward


def run_fused(layer: nn.Module, x: Tensor, epilogue: Epilogue) -> tuple[Tensor, bool]:
    """For a layer that `is_ours`, return `layer(x)` and whether the epilogue is in it already.

    A chain that goes on to use the result (`lora_functional` adds to it) makes the fused one wrong. It runs again.
    """
    if forwards.is_unwatched(layer) and forwards.is_eager() and _is_plain(layer, x):
        with _Interception(layer, epilogue) as interception:
            y = type(layer).forward(layer, x)
        if interception.fused is None or (y is interception.fused and not interception.spoiled):
            return y, interception.fused is not None
    return layer(x), False


def _forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if not (args and _is_plain(layer, args[0])):
        return type(layer).forward(layer, *args, **kwargs)
    with _Interception(layer, Epilogue()):
        return type(layer).forward(layer, *args, **kwargs)


def _attention_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if not any(map(_needs_widening, (*args, *kwargs.values()))):
        return type(module).forward(module, *args, **kwargs)
    with _Interception(None, Epilogue()):
        return type(module).forward(module, *args, **kwargs)


def _is_plain(layer: nn.Module, x: Any) -> bool:
    if backends.is_recorded(x) or x is None:
        return False
    if not x.is_cpu:
        packs.drop(layer)  # it has moved
    return x.is_cpu and not _is_autocasting()


def _needs_widening(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_cpu and engines.needs_widening(x.dtype) and not _is_autocasting()


class _Interception(TorchFunctionMode):
    """Sees this thread's calls of torch: sends the layer's own to an engine, and widens any other fp16 product."""

    def __init__(self, layer: nn.Module | None, epilogue: Epilogue) -> None:
        super().__init__()
        self._layer, self._epilogue = layer, epilogue
        self.fused: Tensor | None = None
        self.spoiled = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.fused is not None:
            self.spoiled |= any(value is self.fused for value in pytree.tree_flatten((args, kwargs))[0])
        if getattr(function, "__name__", None) not in _PRODUCTS or "out" in kwargs:
            return function(*args, **kwargs)
        if not kwargs and (y := self._run_on_engine(function, args)) is not None:
            return y
        return _widened(function, args, kwargs)

    def _run_on_engine(self, function: Any, args: tuple[Any, ...]) -> Tensor | None:
        layer, call = self._layer, _parse(function, args)
        if layer is None or call is None or _is_autocasting():
            return None
        tensors = (call.x, call.weight, call.bias, self._epilogue.other)
        if backends.is_recorded(*tensors) or backends.needs_gradients(*tensors):
            return None
        own = call.weight is layer._parameters.get("weight")  # or it is made afresh for each call
        epilogue = self._epilogue if self.fused is None else Epilogue()
        result = engines.run(call, epilogue, layer if own and vars(layer).get(_PACK) else None)
        if result and result[1]:
            self.fused = result[0]
        return result and result[0]


def _parse(function: Any, args: tuple[Any, ...]) -> Call | None:
    kind, names = _SIGNATURES.get(function, ("", ()))
    if not kind or len(args) != 3 + len(names):
        return None
    geometry: dict[str, Any] = {}
    for name, value in zip(names, args[3:], strict=True):
        if isinstance(value, int):
            geometry[name] = value if name == "groups" else (value, value)
        elif isinstance(value, tuple | list) and len(value) == 2:
            geometry[name] = tuple(value)
        else:  # such as padding="same"
            return None
    return Call(kind, *args[:3], **geometry)


def _widened(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    values, structure = pytree.tree_flatten((args, kwargs))
    floats = [value for value in values if isinstance(value, Tensor) and value.is_floating_point()]
    if not (floats and all(map(_needs_widening, floats))):
        return function(*args, **kwargs)
    args, kwargs = pytree.tree_unflatten([v.float() if _needs_widening(v) else v for v in values], structure)
    return pytree.tree_map_only(Tensor, Tensor.half, function(*args, **kwargs))
