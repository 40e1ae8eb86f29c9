"""The bias and the leaky ReLU in plain torch operations."""

import torch
from torch import Tensor

from ..residual.reference import biased


def leaky(x: Tensor, bias: Tensor | None, slopes: Tensor) -> Tensor:
    return torch.prelu(biased(x, bias), slopes.to(x.dtype))
