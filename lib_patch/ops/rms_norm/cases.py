"""Check the CUDA root-mean-square norm on a card, with pixels that do not divide a block of threads evenly."""

import torch

from ...runtime.operands import KINDS
from ..comparing import require
from . import cuda
from .reference import rms_norm


def try_on(device: torch.device) -> None:
    for dtype in KINDS:
        x, weight = (3 * torch.randn(2, 7, 9, 96)).to(dtype).movedim(3, 1), torch.randn(96)
        for silu in (False, True):
            require(cuda, device, (x, weight), (1e-6, silu), rms_norm(x.double(), weight, 1e-6, silu))
