"""Launch the CUDA kernel that interleaves an upsampler's four phases into the large picture."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from ...runtime.operands import address
from .. import elementwise
from .reference import interleave

KERNELS = elementwise.kernels_in(Path(__file__).with_name("upsample.cu"))
prepare = KERNELS.prepare


def plan(phases: Tensor, bias: Tensor | None) -> Callable[..., Tensor]:
    samples, channels, height, width = phases.shape
    shape = (samples, channels // 4, 2 * height - 2, 2 * width - 2)
    fits = phases.is_contiguous(memory_format=torch.channels_last) and (
        bias is None or (bias.device, bias.shape, bias.stride()) == (phases.device, shape[1:2], (1,))
    )
    launch = fits and elementwise.launcher(
        KERNELS, (phases, bias), samples * height * width, shape[1], height=height, width=width
    )
    if not launch:
        return interleave

    def run(phases: Tensor, bias: Tensor | None) -> Tensor:
        y = torch.empty(shape, dtype=phases.dtype, device=phases.device, memory_format=torch.channels_last)
        return y if launch(y, phases.data_ptr(), address(bias)) else interleave(phases, bias)

    return run
