"""Run `nn.LocalResponseNorm` on FastNorm's operation, on a CPU."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ... import ops
from .. import edits, known

SMALL = 1 << 15
"""With fewer float32 elements, torch's own is as fast."""


def _forward(norm: nn.LocalResponseNorm, _: object, input: object) -> Any:  # noqa: A002 - torch's name for it
    x = input
    if type(x) is not Tensor or not x.is_cpu:  # on an H200, torch's own is faster
        return NotImplemented
    if not 3 <= x.dim() <= 5 or (x.dtype == torch.float32 and x.numel() < SMALL):
        return NotImplemented
    return ops.local_response_norm(x, norm.size, norm.alpha, norm.beta, norm.k)


def _is_known(forward: object) -> bool:
    return known.is_torchs(forward, "forward") and known.is_torchs(
        functional.local_response_norm, "local_response_norm"
    )


RULE = edits.Override(
    "local response norm",
    applies=lambda module, _: edits.stock_class(module) is nn.LocalResponseNorm,
    method="forward",
    run=_forward,
    is_known=_is_known,
)
