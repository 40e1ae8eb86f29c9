"""Check the CUDA residual add on a card, with both biases and with one, and with a partly full last block."""

import torch

from ...runtime.operands import KINDS
from ..comparing import require
from . import cuda
from .reference import residual


def try_on(device: torch.device) -> None:
    for dtype in KINDS:
        a, b = (torch.randn(2, 40, 9, 7).to(dtype, memory_format=torch.channels_last) for _ in range(2))
        for biases in (tuple(torch.randn(2, 40).to(dtype)), (None, torch.randn(40).to(dtype))):
            require(cuda, device, (a, b, *biases), (), residual(a.double(), b.double(), *biases))
