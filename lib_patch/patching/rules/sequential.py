"""Run an `nn.Sequential` so that a layer or a group norm takes in the activation after it."""

from itertools import pairwise
from typing import Any

from torch import nn

from ...runtime import torch_compat
from .. import edits, known
from . import epilogues, layers, norm


def _forward(sequence: nn.Sequential, _: object, input: Any) -> Any:  # noqa: A002 - torch's name for it
    x, steps = input, list(torch_compat.children(sequence).values())[::-1]
    while steps:
        layer = steps.pop()
        if steps and type(steps[-1]) in epilogues.ACTIVATIONS and layers.gains(layer, x):
            x = epilogues.run(layer, x, activation=steps.pop())
        elif steps and isinstance(layer, norm.CLGroupNorm) and norm.is_silu(steps[-1]) and edits.may_fuse(x):
            x, _ = norm.norm_silu(layer, x), steps.pop()
        else:
            x = layer(x)
    return x


def _fusions(sequence: nn.Sequential) -> list[str]:
    pairs = pairwise(torch_compat.children(sequence).items())
    return [
        f"{name} + {type(after).__name__}"
        for (name, layer), (_, after) in pairs
        if layer is not None and epilogues.can_follow(layer, False, type(after))
    ]


def _applies(module: Any, options: edits.Options) -> bool:
    if not (options.fuse and edits.stock_class(module) is nn.Sequential):
        return False
    has_norm_silu = any(isinstance(a, norm.CLGroupNorm) and type(b) is nn.SiLU for a, b in pairwise(module))
    return (has_norm_silu and options.any_size) or bool(_fusions(module))


RULE = edits.Override(
    "sequential",
    applies=_applies,
    method="forward",
    run=_forward,
    is_known=lambda _: known.has_torchs_forward(nn.Sequential),
    fusions=_fusions,
)
