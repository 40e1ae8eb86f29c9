"""Layers whose forward we know from end to end: torch's, A1111's and the forks'.

Each of those finds a weight and a bias, and hands them to torch with its input. A *reader* does the first half, merging
LoRAs and casting as the forward would. A fast path then does the second half in its own way, without the module's call.
"""

from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import GroupNorm, LayerNorm

from ..runtime import torch_compat
from . import known

Reader = Any
"""A function from a layer and its input to the weight and the bias, or to None if the layer must be called."""

_LAYERS, _CASTING, _LOOKUPS, _WORKERS = map(known.of, ("layer", "casting layer", "weight lookup", "stream worker"))
_own = torch_compat.weight_and_bias
_readers: dict[tuple[type, type], tuple[Reader, Any]] = {}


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
    found, facts = _readers.get((cls, kind), (None, ()))
    for owner, name, value in facts:
        if getattr(owner, name, None) is not value:
            found = None
    if found is None:
        chain = _Chain(cls, kind)
        found = chain.follow(cls, "forward") if is_usual(cls, kind) else Unknown(cls.forward)
        if type(found) is not Unknown:
            _readers[cls, kind] = found, chain.facts
    return found


class _Chain:
    """Follows a forward through its wrappers, and notes each fact that its reader relies on."""

    def __init__(self, cls: Any, kind: type) -> None:
        self.cls, self.kind = cls, kind
        self.facts: list[tuple[Any, str, Any]] = []

    def look(self, owner: Any, name: str) -> Any:
        self.facts.append((owner, name, value := getattr(owner, name, None)))
        return value

    def follow(self, owner: Any, name: str) -> Reader:
        forward, kind = self.look(owner, name), self.kind.__name__
        entry = _LAYERS.get(known.formula(forward))
        self.look(forward, "__code__")
        if forward is without_upcast or (entry and entry.host == "ldm"):  # our kernel needs no copies to float32
            return self.follow(GroupNorm, "forward") if self.cls.__base__ is GroupNorm else Unknown(forward)
        if entry is None:
            is_torchs = known.is_torchs(forward, "forward") and forward.__qualname__ == f"{kind}.forward"
            return _own if is_torchs else Unknown(forward)
        host = _Globals(forward)
        if entry.name == f"network_{kind}_forward":
            return self._with_loras(forward, host)
        if entry.name.startswith("manual_cast"):
            return self._with_manual_cast(forward, host)
        if entry.name == f"ForgeOperations.{kind}.forward":
            return self._in_forge(forward, host)
        return self._in_reforge(forward, host, entry.host) if entry.host in ("reForge", "Classic") else Unknown(forward)

    def _inherited(self, forward: Any) -> Reader:
        """Of `super().forward`, as that forward would look it up."""
        return self.follow(super(forward.__closure__[0].cell_contents, self.cls), "forward")

    def _with_loras(self, forward: Any, host: Any) -> Reader:
        if self.look(host.shared.opts, "lora_functional"):
            return Unknown(forward, "the WebUI's old method of applying LoRAs")
        rest = self.follow(self.look(host, "originals"), f"{self.kind.__name__}_forward")

        def read(layer: Any, x: Tensor) -> Any:
            host.network_apply_weights(layer)
            return rest(layer, x)

        return rest if type(rest) is Unknown else read

    def _with_manual_cast(self, forward: Any, host: Any) -> Reader:
        """A1111 on a GTX 16 card. It casts the layer itself for the call, so that LoRAs merge into the cast weights."""
        dtype, rest = forward.__closure__[0].cell_contents, self.follow(self.cls, "org_forward")
        if self.look(host, "dtype_inference") is not dtype:  # then it casts each result too
            return Unknown(forward, "FP8 weights with --precision full")

        def read(layer: Any, x: Tensor) -> Any:
            stored = [p.dtype for p in torch_compat.parameters(layer).values() if p is not None and p.dtype != dtype]
            if x.dtype is not dtype or not stored:
                return rest(layer, x) if x.dtype is dtype else None
            found = [None if tensor is None else tensor.data for tensor in rest(layer.to(dtype), x)]
            layer.to(stored[0])
            return found

        return rest if type(rest) is Unknown else read

    def _in_forge(self, forward: Any, host: Any) -> Reader:
        """Forge's functions cast, fetch offloaded weights and add online LoRAs. On a second stream, we step aside."""
        rest = self._inherited(forward) if self.kind in (GroupNorm, LayerNorm) else None
        lookups = (self.look(host, name) for name in ("get_weight_and_bias", "weights_manual_cast"))
        knows_lookups, knows_worker = all(known.formula(f) in _LOOKUPS for f in lookups), self._knows_worker(host)

        def read(layer: Any, x: Tensor) -> Any:
            is_plain = knows_lookups and torch_compat.lacks(layer, "scale_weight", "forge_online_loras")
            if not layer.parameters_manual_cast:
                return rest(layer, x) if rest else _own(layer, x) if is_plain else host.get_weight_and_bias(layer)
            if not knows_worker or host.stream.should_use_stream():
                return None
            if is_plain and x.is_cuda:
                return [t if t is None else t.to(x.device, x.dtype, non_blocking=True) for t in _own(layer, x)]
            return host.weights_manual_cast(layer, x)[:2]

        return rest if type(rest) is Unknown else read

    def _in_reforge(self, forward: Any, host: Any, name: str) -> Reader:
        """The same in reForge and Classic, where all layers have one forward, and a second method that casts."""
        rest, method = self._inherited(forward), self.look(self.cls, "forward_ldm_patched_cast_weights")
        casting = _CASTING.get(known.formula(method))
        if casting is None or (casting.host, casting.name.partition(".")[0]) != (name, self.kind.__name__):
            return Unknown(method)
        if name == "Classic":
            has_one_stream = self._knows_worker(host) and not self.look(host.stream, "using_stream")
        else:
            has_one_stream = self.look(host.ldm_patched.modules.model_management, "NUM_STREAMS") <= 1

        def read(layer: Any, x: Tensor) -> Any:
            if layer.ldm_patched_cast_weights or (name == "reForge" and (layer.weight_function or layer.bias_function)):
                return host.cast_bias_weight(layer, x)[:2] if has_one_stream and layer.weight is not None else None
            return rest(layer, x)

        return rest if type(rest) is Unknown else read

    def _knows_worker(self, host: Any) -> bool:
        return known.formula(getattr(self.look(host, "main_stream_worker"), "__wrapped__", None)) in _WORKERS


class _Globals:
    """A function's global names, as attributes."""

    def __init__(self, function: Any) -> None:
        self.__dict__ = function.__globals__
