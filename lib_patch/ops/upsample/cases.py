"""Check the CUDA upsampler on a card, with a bias and without, and with a last block that is only partly full."""

import torch

from ...runtime.operands import KINDS
from ..comparing import require
from . import cuda
from .reference import interleave


def try_on(device: torch.device) -> None:
    for dtype in KINDS:
        phases = torch.randn(2, 4 * 24, 10, 7).to(dtype, memory_format=torch.channels_last)
        for bias in (torch.randn(24).to(dtype), None):
            require(cuda, device, (phases, bias), (), interleave(phases.double(), bias))
