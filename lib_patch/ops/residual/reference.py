"""The residual add in plain torch operations."""

from torch import Tensor


def residual(a: Tensor, b: Tensor, a_bias: Tensor | None, b_bias: Tensor | None) -> Tensor:
    return biased(a, a_bias) + biased(b, b_bias)


def biased(x: Tensor, bias: Tensor | None) -> Tensor:
    """Add a convolution's bias to its result."""
    return x if bias is None else x + bias.to(x.dtype)[:, None, None]
