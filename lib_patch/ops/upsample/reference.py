"""Interleave an upsampler's four phases into the large picture, in plain torch operations."""

import itertools

import torch
from torch import Tensor

from ..residual.reference import biased


def interleave(phases: Tensor, bias: Tensor | None) -> Tensor:
    """Turn (N, 4 C, H + 1, W + 1) into (N, C, 2 H, 2 W): y[c, 2i + a, 2j + b] = phases[4c + 2a + b, i + a, j + b]."""
    samples, channels, height, width = phases.shape
    shape = (samples, channels // 4, 2 * height - 2, 2 * width - 2)
    y = torch.empty(shape, dtype=phases.dtype, device=phases.device, memory_format=torch.channels_last)
    for a, b in itertools.product((0, 1), repeat=2):
        y[:, :, a::2, b::2] = biased(phases[:, 2 * a + b :: 4, a : height - 1 + a, b : width - 1 + b], bias)
    return y
