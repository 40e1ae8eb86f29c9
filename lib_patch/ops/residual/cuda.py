"""Launch the CUDA kernel that adds a residual block's two branches."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from ...runtime.operands import address
from .. import elementwise
from .reference import residual

KERNELS = elementwise.kernels_in(Path(__file__).with_name("residual.cu"))
prepare = KERNELS.prepare


def plan(a: Tensor, b: Tensor, *biases: Tensor | None) -> Callable[..., Tensor]:
    fits = (
        a.shape == b.shape
        and all(x.device == a.device and x.is_contiguous(memory_format=torch.channels_last) for x in (a, b))
        and all(x is None or (x.device, x.shape, x.stride()) == (a.device, a.shape[1:2], (1,)) for x in biases)
    )
    launch = fits and elementwise.launcher(KERNELS, (a, b, *biases), a.numel() // a.shape[1], a.shape[1])
    if not launch:
        return residual

    def run(a: Tensor, b: Tensor, a_bias: Tensor | None, b_bias: Tensor | None) -> Tensor:
        y = torch.empty_like(a)
        done = launch(y, a.data_ptr(), b.data_ptr(), address(a_bias), address(b_bias))
        return y if done else residual(a, b, a_bias, b_bias)

    return run
