"""Check the CUDA GEGLU on a card, far into both tails of GELU, and with a last block that is only partly full."""

import torch

from ...runtime.operands import KINDS
from ..comparing import require
from . import cuda
from .reference import geglu


def try_on(device: torch.device) -> None:
    for dtype in KINDS:
        x = (3 * torch.randn(2, 37, 80)).to(dtype)
        require(cuda, device, (x,), (), geglu(x.double()))
