"""Forwards that we know from end to end: torch's own, A1111's LoRA wrapper, and GroupNorm32's.

For these, a fused path needs neither stand-ins nor the module's call, which are most of what it costs a card's host.
It does what the forward would do before calling torch, then reads the layer's weights itself.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Conv2d, GroupNorm, LayerNorm, Linear, functional

from ..runtime import torch_compat
from . import known

LORA_FORMULAS: dict[str | None, str] = {
    "26b8879abff44c77": "GroupNorm_forward",
    "bdded79e3fd628ef": "Conv2d_forward",
    "66ee314ac0e684ae": "Linear_forward",
    "b3098e66cd909b89": "LayerNorm_forward",
}
"""And the name under which A1111 keeps what it wrapped."""
_UPCASTING = "22686ac32540c199"
_TORCHS: dict[type, Any] = dict.fromkeys((GroupNorm, Conv2d, Linear, LayerNorm))


def without_upcast(norm: GroupNorm, x: Tensor) -> Tensor:
    """GroupNorm32's forward in half mode."""
    return GroupNorm.forward(norm, x)


def take(layer: Any, stock: Any, cls: Any) -> bool:
    """Whether the `stock` class's forward comes down to that of torch's `cls`. If so, its LoRAs are now merged."""
    merge = _merger(stock, cls)
    if merge is not None:
        merge(layer)
    return merge is not None


def _merger(stock: Any, cls: Any) -> Callable[[Any], Any] | None:
    """What that forward does to a layer before it calls torch's, or None if we do not know."""
    forward = stock.forward
    if (
        stock is not cls
        and stock.__base__ is cls
        and (forward is without_upcast or known.formula(forward) == _UPCASTING)
    ):
        forward = cls.forward
    if forward is _TORCHS[cls]:
        return _no_loras
    name = LORA_FORMULAS.get(known.formula(forward))
    inner = forward if name is None else getattr(forward.__globals__["originals"], name)
    if inner is not _TORCHS[cls]:
        if not (known.is_torchs(inner, "forward") and inner.__qualname__ == f"{cls.__name__}.forward"):
            return None
        _TORCHS[cls] = inner
    if name is None:
        return _no_loras
    return None if forward.__globals__["shared"].opts.lora_functional else forward.__globals__["network_apply_weights"]


def _no_loras(layer: Any) -> None:
    pass


class Calls:
    """Each method is `layer(x)`. An instance serves a run of calls, for which `edits.may_fuse` has been checked."""

    __slots__ = ("_before_linear", "_before_norm")

    def __init__(self) -> None:
        self._before_linear, self._before_norm = _merger(Linear, Linear), _merger(LayerNorm, LayerNorm)

    def linear(self, layer: Any, x: Tensor) -> Any:
        own = torch_compat.parameters_if_bare(layer)
        if own is None or self._before_linear is None or type(layer) is not Linear:
            return layer(x)
        self._before_linear(layer)
        return functional.linear(x, own["weight"], own["bias"])

    def layer_norm(self, layer: Any, x: Tensor) -> Any:
        own = torch_compat.parameters_if_bare(layer)
        if own is None or self._before_norm is None or type(layer) is not LayerNorm:
            return layer(x)
        self._before_norm(layer)
        return functional.layer_norm(x, layer.normalized_shape, own["weight"], own["bias"], layer.eps)
