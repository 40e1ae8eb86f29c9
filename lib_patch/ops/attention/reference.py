"""Attention in plain torch operations."""

from torch import Tensor
from torch.nn import functional

from ...runtime.operands import widened


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
    """Compute attention by its definition, in float32 or better."""
    wide = widened(q.dtype)
    scores = q.to(wide) @ k.to(wide).mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    return (scores.softmax(-1) @ v.to(wide)).to(q.dtype)


def with_torchs_kernel(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
    return functional.scaled_dot_product_attention(q, k, v, scale=scale)
