"""Layers whose forward we know from end to end: torch's, A1111's and the forks'.

Each of those finds a weight and a bias, and hands them to torch with its input. A *reader* does the first half, merging
LoRAs and casting as the forward would. A fast path then does the second half in its own way, without the module's call.
"""

from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Conv2d, ConvTranspose2d, GroupNorm, LayerNorm, Linear

from ..runtime import torch_compat
from . import known

Reader = Any
"""A function from a layer and its input to the weight and the bias, or to None if the layer must be called."""

_LAYERS, _CASTING, _WORKERS = known.of("layer"), known.of("casting layer"), known.of("stream worker")
_TORCHS: dict[type, Any] = dict.fromkeys((GroupNorm, Conv2d, ConvTranspose2d, Linear, LayerNorm))


class Unknown(NamedTuple):
    """The reader of a forward that we cannot follow."""

    forward: Any
    setting: str = ""
    """The host's setting that is the cause, if the code itself is known."""

    def __call__(self, layer: Any, x: Tensor) -> None:
        return None


def without_upcast(norm: GroupNorm, x: Tensor) -> Tensor:
    """GroupNorm32's forward in half mode. --upcast-sampling may have turned its weights to float32."""
    return GroupNorm.forward(norm, x.to(norm.weight.dtype)).to(x.dtype)


def is_usual(cls: type, kind: type) -> bool:
    """Whether it is torch's class `kind`, or a host's version. Any other subclass may compute something else."""
    return cls is kind or cls.__module__ in known.FORK_OPERATIONS or (kind, cls.__name__) == (GroupNorm, "GroupNorm32")


def reader(cls: Any, kind: type) -> Reader:
    """For layers of the stock class `cls`, if its forward comes down to that of torch's class `kind`."""
    return _follow(cls.forward, cls, kind) if is_usual(cls, kind) else Unknown(cls.forward)


def _own(layer: Any, x: Tensor) -> Any:
    own = torch_compat.parameters(layer)
    return (own["weight"], own["bias"]) if "weight" in own and "bias" in own else (layer.weight, layer.bias)


def _follow(forward: Any, cls: Any, kind: type) -> Reader:
    if forward is _TORCHS[kind]:
        return _own
    entry, name = _LAYERS.get(known.formula(forward)), kind.__name__
    if entry is None:
        if forward is without_upcast:
            return reader(GroupNorm, kind)
        if not (known.is_torchs(forward, "forward") and forward.__qualname__ == f"{name}.forward"):
            return Unknown(forward)
        _TORCHS[kind] = forward
        return _own
    if entry.host == "ldm":  # GroupNorm32 copies its input to float32 and back. Our kernel needs neither copy.
        return reader(cls.__base__, kind)
    if entry.name == f"network_{name}_forward":
        return _with_loras(forward, cls, kind)
    if entry.host == "A1111":
        return _with_manual_cast(forward, cls, kind) if "manual_cast" in entry.name else Unknown(forward)
    if entry.host == "Forge":
        return _in_forge(forward, cls, kind) if f".{name}." in entry.name else Unknown(forward)
    return _in_reforge(forward, cls, kind, entry.host)


def _with_loras(forward: Any, cls: Any, kind: type) -> Reader:
    scope = forward.__globals__
    if scope["shared"].opts.lora_functional:
        return Unknown(forward, "the WebUI's old method of applying LoRAs")
    merge, inner = scope["network_apply_weights"], getattr(scope["originals"], f"{kind.__name__}_forward")
    rest = _follow(inner, cls, kind)

    def read(layer: Any, x: Tensor) -> Any:
        merge(layer)
        return rest(layer, x)

    return rest if type(rest) is Unknown else read


def _with_manual_cast(forward: Any, cls: Any, kind: type) -> Reader:
    """A1111 on a GTX 16 card. It casts the layer itself for the call, so that LoRAs merge into the cast weights."""
    dtype, rest = forward.__closure__[0].cell_contents, _follow(cls.org_forward, cls, kind)
    if forward.__globals__["dtype_inference"] is not dtype:  # then it casts each result too
        return Unknown(forward, "FP8 weights under --precision full")

    def read(layer: Any, x: Tensor) -> Any:
        if x.dtype is not dtype:
            return None
        stored = [p.dtype for p in torch_compat.parameters(layer).values() if p is not None and p.dtype is not dtype]
        if not stored:
            return rest(layer, x)
        found = [None if tensor is None else tensor.data for tensor in rest(layer.to(dtype), x)]
        layer.to(stored[0])
        return found

    return rest if type(rest) is Unknown else read


def _in_forge(forward: Any, cls: Any, kind: type) -> Reader:
    """Forge's own functions cast, fetch offloaded weights and add online LoRAs. On a second stream, we step aside."""
    scope = forward.__globals__
    rest = _inherited(forward, cls, kind) if kind in (GroupNorm, LayerNorm) else None

    def read(layer: Any, x: Tensor) -> Any:
        if not layer.parameters_manual_cast:
            return rest(layer, x) if rest else scope["get_weight_and_bias"](layer)
        is_plain = _has_known_worker(scope) and not scope["stream"].should_use_stream()
        return scope["weights_manual_cast"](layer, x)[:2] if is_plain else None

    return rest if type(rest) is Unknown else read


def _in_reforge(forward: Any, cls: Any, kind: type, host: str) -> Reader:
    """The same in reForge and Classic, where every kind of layer has one forward, and a second method that casts."""
    scope, rest = forward.__globals__, _inherited(forward, cls, kind)
    casting = _CASTING.get(known.formula(cls.forward_ldm_patched_cast_weights))
    if casting is None or (casting.host, casting.name.partition(".")[0]) != (host, kind.__name__):
        return Unknown(cls.forward_ldm_patched_cast_weights)

    def read(layer: Any, x: Tensor) -> Any:
        if host == "Classic":
            casts, is_plain = (
                layer.ldm_patched_cast_weights,
                _has_known_worker(scope) and not scope["stream"].using_stream,
            )
        else:
            casts = layer.ldm_patched_cast_weights or layer.weight_function or layer.bias_function
            is_plain = not casts or scope["ldm_patched"].modules.model_management.NUM_STREAMS <= 1
        if not casts:
            return rest(layer, x)
        return scope["cast_bias_weight"](layer, x)[:2] if is_plain and layer.weight is not None else None

    return rest if type(rest) is Unknown else read


def _inherited(forward: Any, cls: Any, kind: type) -> Reader:
    """Of `super().forward`, as that forward would look it up."""
    return _follow(super(forward.__closure__[0].cell_contents, cls).forward, cls, kind)


def _has_known_worker(scope: dict[str, Any]) -> bool:
    return known.formula(getattr(scope["main_stream_worker"], "__wrapped__", None)) in _WORKERS
