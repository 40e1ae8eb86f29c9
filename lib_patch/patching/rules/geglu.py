"""Compute a feed-forward layer's GEGLU, its gated activation, in one kernel."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.convolution.call import Epilogue
from ...ops.geglu import GEGLU
from ...runtime import torch_compat
from .. import edits
from ..layer_calls import is_idle, linear, steps_of
from . import layers

SMALL = 1 << 13
"""With fewer elements going in, torch's CPU kernels are as fast."""


def _suits(x: Tensor) -> bool:
    is_small = x.is_cpu and x.numel() < SMALL
    return type(x) is Tensor and not (torch.is_grad_enabled() or x.is_nested or is_small) and GEGLU.suits(x)


def run(module: nn.Module, _: object, x: Tensor) -> Any:
    if not _suits(x):
        return NotImplemented
    layer = torch_compat.children(module)["proj"]
    return gated(layer, x) if edits.may_fuse(x) else GEGLU.run("auto", (layer(x),))


def gated(layer: nn.Module, x: Tensor) -> Tensor:
    """Return the GEGLU of `layer(x)`. On a CPU, the linear layer's kernel may apply the gate itself."""
    on_engine = x.is_cpu and layers.gains(layer, x)
    y, is_gated = layers.run(layer, x, Epilogue(gates=True)) if on_engine else (linear(layer, x), False)
    return y if is_gated else GEGLU.run("auto", (y,))


def _feed_forward(module: nn.Module, _: object, x: Tensor) -> Any:
    """Skip the calls of the Sequential and its idle dropout, for which a fast card would wait."""
    steps = _two_steps(module) if edits.may_fuse(x) else None
    return steps[1](steps[0](x)) if steps else NotImplemented


def steps_in(module: nn.Module, x: Tensor) -> tuple[Any, ...]:
    """Return a feed-forward module's two linear layers if all else in it is a gate that we can compute, or else ()."""
    steps = _FEED_FORWARD.would_run(module) and _two_steps(module)
    is_ours = steps and torch_compat.is_unwatched(module, steps[0]) and _GEGLU.would_run(steps[0]) and _suits(x)
    return (torch_compat.children(steps[0])["proj"], steps[1]) if is_ours else ()


def _two_steps(module: nn.Module) -> Any:
    """Return a feed-forward module's gate and last layer if nothing else in it has an effect, or else None."""
    net = torch_compat.children(module)["net"]
    steps = steps_of(net)
    return (steps[0], steps[2]) if len(steps) == 3 and is_idle(steps[1]) and torch_compat.is_unwatched(net) else None


rule = functools.partial(edits.override, needs=("fuse", "kernels"))
_FEED_FORWARD = rule("feed-forward", "FeedForward.forward", _feed_forward)
_GEGLU = rule("GEGLU", "GEGLU.forward", run)
