"""Check the CUDA upfirdn2d on a card: each special case and the general one, with vector loads and without."""

import itertools

import torch
from torch.nn import functional

from ...runtime.operands import ALL_KINDS
from ..comparing import LAYOUTS, require
from . import cuda
from .axis import Axis

_FACTORS = [(2, 1), (1, 1), (1, 2), (3, 2)]


def try_on(device: torch.device) -> None:
    for (up, down), dtype, layout, channels in itertools.product(_FACTORS, ALL_KINDS, LAYOUTS, (3, 8)):
        x, kernel = torch.randn(2, channels, 37, 21).to(dtype, memory_format=layout), torch.randn(4, 4)
        full = functional.conv_transpose2d(x.double().reshape(-1, 1, 37, 21), kernel.double()[None, None], stride=up)
        expected = functional.pad(full, (-1, up - 3, -2, up - 2))[:, 0, ::down, ::down].unflatten(0, (2, channels))
        require(cuda, device, (x, kernel), (Axis(37, 4, up, down, 1, 2), Axis(21, 4, up, down, 2, 1)), expected)
