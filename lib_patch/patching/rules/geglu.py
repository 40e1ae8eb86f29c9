"""A feed-forward layer's GEGLU in one kernel."""

from typing import Any

import torch
from torch import Tensor

from ...ops.geglu import GEGLU
from ...runtime import torch_compat
from .. import edits, known
from ..shortcut import Calls
from .skipping import is_idle, steps_of

SMALL = 1 << 13
"""With fewer elements going in, torch's CPU kernels are as fast."""

FORMULAS = {"ec99854047d9684a": "ldm, sgm and reForge", "eda11c6be7df40d0": "Forge"}
DIFFUSERS_FORMULAS = {"4c68de9659397534": "0.27", "d9c5783e75ff59e2": "0.29 to 0.43"}
FEED_FORWARD_FORMULAS = ("d4e4d495cc35b14f",)
_DIFFUSERS_GELUS = ("8c65f5fc8805a84a", "9526f9e80642fa47", "bec66476b526f389")


def _suits(stock: Any, x: Tensor) -> bool:
    if type(x) is not Tensor or torch.is_grad_enabled() or x.is_nested or (x.is_cpu and x.numel() < SMALL):
        return False
    return known.uses_torchs(stock, "gelu") and GEGLU.suits(x)


def _forward(module: Any, stock: Any, x: Tensor) -> Any:
    return GEGLU.run("auto", (torch_compat.children(module)["proj"](x),)) if _suits(stock, x) else NotImplemented


def _diffusers_forward(module: Any, _: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    gelu = getattr(module.gelu, "__func__", None)
    if args or kwargs or known.formula(gelu) not in _DIFFUSERS_GELUS:
        return NotImplemented
    return _forward(module, gelu, hidden_states)


def _feed_forward(module: Any, _: Any, x: Tensor) -> Any:
    """Two of its four calls do nothing, and a fast card waits for them."""
    steps = _two_steps(module) if edits.may_fuse(x) else None
    return steps[1](steps[0](x)) if steps else NotImplemented


def feed_forward(module: Any, x: Tensor, calls: Calls) -> Any:
    """`module(x)`, with no call of any module if it can be helped."""
    if (
        _FEED_FORWARD.would_run(module)
        and (steps := _two_steps(module))
        and torch_compat.is_unwatched(module, steps[0])
    ):
        gate, last = steps
        if (stock := _GEGLU.would_run(gate)) and _suits(stock, x):
            return calls.linear(last, GEGLU.run("auto", (calls.linear(torch_compat.children(gate)["proj"], x),)))
    return module(x)


def _two_steps(module: Any) -> tuple[Any, Any] | None:
    net = torch_compat.children(module)["net"]
    steps = tuple(steps_of(net))
    return (steps[0], steps[2]) if len(steps) == 3 and is_idle(steps[1]) and torch_compat.is_unwatched(net) else None


def _wanted(_: Any, options: edits.Options) -> bool:
    return options.fuse and options.backend != "naive"


_FEED_FORWARD = edits.override("feed-forward", "FeedForward.forward", FEED_FORWARD_FORMULAS, _feed_forward, _wanted)
_GEGLU = edits.override("GEGLU", "GEGLU.forward", FORMULAS, _forward, _wanted)
RULES = (
    _FEED_FORWARD,
    _GEGLU,
    edits.override("diffusers GEGLU", "GEGLU.forward", DIFFUSERS_FORMULAS, _diffusers_forward, _wanted),
)
