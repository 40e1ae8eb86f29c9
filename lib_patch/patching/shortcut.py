"""Forwards that we know from end to end: torch's own, A1111's LoRA wrapper, and GroupNorm32's.

For these, a fused path needs no stand-ins, which are most of what it costs a card's host. It does what the forward
would do before calling torch, then reads the layer's weights itself.
"""

from typing import Any

from torch import Tensor
from torch.nn import Conv2d, GroupNorm

from . import known

LORA_FORMULAS = {"26b8879abff44c77": "GroupNorm_forward", "bdded79e3fd628ef": "Conv2d_forward"}
"""And the name under which A1111 keeps what it wrapped."""
_UPCASTING = "22686ac32540c199"
_TORCHS: dict[type, Any] = {GroupNorm: None, Conv2d: None}


def without_upcast(norm: GroupNorm, x: Tensor) -> Tensor:
    """GroupNorm32's forward in half mode."""
    return GroupNorm.forward(norm, x)


def take(layer: Any, stock: Any, cls: Any) -> bool:
    """Whether the `stock` class's forward comes down to that of torch's `cls`. If so, its LoRAs are now merged."""
    forward = stock.forward
    if (
        stock is not cls
        and stock.__base__ is cls
        and (forward is without_upcast or known.formula(forward) == _UPCASTING)
    ):
        forward = cls.forward
    if forward is _TORCHS[cls]:
        return True
    name, scope = LORA_FORMULAS.get(known.formula(forward) or ""), getattr(forward, "__globals__", {})
    inner = forward if name is None else getattr(scope["originals"], name)
    if inner is not _TORCHS[cls]:
        if not (known.is_torchs(inner, "forward") and inner.__qualname__ == f"{cls.__name__}.forward"):
            return False
        _TORCHS[cls] = inner
    if name is not None:
        if scope["shared"].opts.lora_functional:
            return False
        scope["network_apply_weights"](layer)
    return True
