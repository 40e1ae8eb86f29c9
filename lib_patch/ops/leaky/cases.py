"""Check the CUDA leaky ReLU on a card, with a bias and without, and with a last block that is only partly full."""

import torch

from ...runtime.operands import KINDS
from ..comparing import require
from . import cuda
from .reference import leaky


def try_on(device: torch.device) -> None:
    for dtype in KINDS:
        x, slopes = torch.randn(2, 40, 9, 7).to(dtype, memory_format=torch.channels_last), torch.rand(40)
        for bias in (torch.randn(40).to(dtype), None):
            require(cuda, device, (x, bias, slopes), (), leaky(x.double(), bias, slopes))
