"""Check the CUDA group norm on a card: with vector loads and without, in one launch and in three, and with partial
tiles.
"""

import itertools

import torch
from torch.nn import functional

from ...runtime.operands import KINDS
from ..comparing import LAYOUTS, require
from . import cuda

_SHAPES = [(2, 40, 12, 10), (2, 10, 5, 7), (2, 72, 40, 34), (1, 10, 61, 59)]


def try_on(device: torch.device) -> None:
    for shape, dtype, layout in itertools.product(_SHAPES, KINDS, LAYOUTS):
        x, weight, bias, add = (torch.randn(size).to(dtype) for size in (shape, shape[1], shape[1], shape[:2]))
        x = (x * 3 + 10).contiguous(memory_format=layout)
        h = x.double() + (add.double() + bias.double())[..., None, None]
        plain = functional.group_norm(h.contiguous(), 2, weight.double(), bias.double(), 1e-5)
        for silu in (False, True):
            require(
                cuda, device, (x, weight, bias, add, bias), (2, 1e-5, silu), functional.silu(plain) if silu else plain
            )
