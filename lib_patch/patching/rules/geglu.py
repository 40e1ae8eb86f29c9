"""A feed-forward layer's GEGLU in one kernel."""

from typing import Any

import torch
from torch import Tensor

from ...ops.convolution.call import Epilogue
from ...ops.geglu import GEGLU
from ...runtime import torch_compat
from .. import edits, known
from . import layers
from .skipping import Calls, is_idle, steps_of

SMALL = 1 << 13
"""With fewer elements going in, torch's CPU kernels are as fast."""
_DIFFUSERS_GELUS = known.of("diffusers GELU")


def _suits(stock: Any, x: Tensor) -> bool:
    if type(x) is not Tensor or torch.is_grad_enabled() or x.is_nested or (x.is_cpu and x.numel() < SMALL):
        return False
    return known.uses_torchs(stock, "gelu") and GEGLU.suits(x)


def _forward(module: Any, stock: Any, x: Tensor) -> Any:
    if not _suits(stock, x):
        return NotImplemented
    layer = torch_compat.children(module)["proj"]
    return _with_engine(layer, x) if layers.gains(layer, x) and edits.may_fuse(x) else GEGLU.run("auto", (layer(x),))


def _with_engine(layer: Any, x: Tensor) -> Tensor:
    """On a CPU, the linear layer's kernel may apply the gate itself."""
    y, is_gated = layers.run(layer, x, Epilogue(gates=True))
    return y if is_gated else GEGLU.run("auto", (y,))


def _diffusers_forward(module: Any, _: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    gelu = getattr(module.gelu, "__func__", None)
    if args or kwargs or known.formula(gelu) not in _DIFFUSERS_GELUS:
        return NotImplemented
    return _forward(module, gelu, hidden_states)


def _feed_forward(module: Any, _: Any, x: Tensor) -> Any:
    """Two of its four calls do nothing, and a fast card waits for them."""
    steps = _two_steps(module) if edits.may_fuse(x) else None
    return steps[1](steps[0](x)) if steps else NotImplemented


def feed_forward(module: Any, norm: Any, x: Tensor, calls: Calls) -> Any:
    """`module(norm(x))`, with no call of any module if it can be helped."""
    steps = _FEED_FORWARD.would_run(module) and _two_steps(module)
    stock = steps and torch_compat.is_unwatched(module, steps[0]) and _GEGLU.would_run(steps[0])
    if not (stock and _suits(stock, x)):
        return module(calls.layer_norm(norm, x))
    first = torch_compat.children(steps[0])["proj"]
    x = calls.layer_norm(norm, x, (first,))
    on_engine = x.is_cpu and layers.gains(first, x)
    return calls.linear(steps[1], _with_engine(first, x) if on_engine else GEGLU.run("auto", (calls.linear(first, x),)))


def _two_steps(module: Any) -> Any:
    net = torch_compat.children(module)["net"]
    steps = steps_of(net)
    return (steps[0], steps[2]) if len(steps) == 3 and is_idle(steps[1]) and torch_compat.is_unwatched(net) else None


def _rule(name: str, method: str, forward: Any) -> edits.Override:
    def wanted(_: Any, options: edits.Options) -> bool:
        return options.fuse and options.backend != "naive"

    return edits.override(name, method, known.of(name), forward, wanted, needs="fusing, and a backend other than naive")


_FEED_FORWARD = _rule("feed-forward", "FeedForward.forward", _feed_forward)
_GEGLU = _rule("GEGLU", "GEGLU.forward", _forward)
RULES = (_FEED_FORWARD, _GEGLU, _rule("diffusers GEGLU", "GEGLU.forward", _diffusers_forward))
