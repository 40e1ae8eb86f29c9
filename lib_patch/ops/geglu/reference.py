"""GEGLU in plain torch operations."""

from torch import Tensor
from torch.nn import functional


def geglu(x: Tensor) -> Tensor:
    values, gates = x.chunk(2, dim=-1)
    return values * functional.gelu(gates)


def is_whole_rows(x: Tensor) -> bool:
    """Return whether `x` is dense rows of values and gates, which a kernel can read."""
    return x.is_contiguous() and not x.is_neg() and x.shape[-1] % 2 == 0
