"""Scaled dot-product attention on the CPU, with no mask, for tensors of shape (batch, heads, tokens, size).

The only option is the scale of the scores, as in torch's function. A card uses torch's fused kernels.
"""

import torch
from torch import Tensor

from ..dispatch import Operation, must_use_torch_ops, needs_gradients
from . import cpu
from .reference import attention, with_torchs_kernel

ATTENTION = Operation("attention", attention, with_torchs_kernel, {"cpu": cpu}, lambda _: None)


def gains(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Return whether our kernel can take this call, and is faster than torch's.

    In bfloat16, torch may have arithmetic that we lack.
    """
    is_plain = (
        q.is_cpu and q.dtype is not torch.bfloat16 and not (must_use_torch_ops(q, k, v) or needs_gradients(q, k, v))
    )
    return is_plain and cpu.takes(q, k, v) and cpu.pays(q, k) and ATTENTION.suits(q)
