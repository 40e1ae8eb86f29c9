"""Launch the CUDA kernel that adds a bias and applies a leaky ReLU."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from ...runtime.operands import address
from .. import elementwise
from .reference import leaky

KERNELS = elementwise.kernels_in(Path(__file__).with_name("leaky.cu"))
prepare = KERNELS.prepare


def plan(x: Tensor, bias: Tensor | None, slopes: Tensor) -> Callable[..., Tensor]:
    fits = (
        x.is_contiguous(memory_format=torch.channels_last)
        and slopes.dtype is torch.float32
        and all(t is None or (t.device, t.shape, t.stride()) == (x.device, x.shape[1:2], (1,)) for t in (bias, slopes))
    )
    launch = fits and elementwise.launcher(KERNELS, (x, bias), x.numel() // x.shape[1], x.shape[1])
    if not launch:
        return leaky

    def run(x: Tensor, bias: Tensor | None, slopes: Tensor) -> Tensor:
        y = torch.empty_like(x)
        return y if launch(y, x.data_ptr(), address(bias), slopes.data_ptr()) else leaky(x, bias, slopes)

    return run
