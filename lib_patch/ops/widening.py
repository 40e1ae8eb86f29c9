"""Compute half-precision products in float32, on a CPU that has no half arithmetic. Torch's own take minutes there."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..runtime import torch_compat
from .convolution import engines

PRODUCTS = {  # by name, as hosts spell attention with functions, methods and operators
    *("linear", "conv1d", "conv2d", "conv_transpose2d", "matmul", "__matmul__", "bmm", "baddbmm", "einsum"),
    *("scaled_dot_product_attention", "multi_head_attention_forward"),
}


def cpu_has_half_operations() -> bool:
    """Return whether this torch has fp16 norms and softmax on the CPU. Only the products can be widened."""
    try:
        torch.layer_norm(torch.ones(2, dtype=torch.float16, device="cpu"), (2,)).softmax(0)
    except RuntimeError:
        return False
    return True


def is_needed(x: object) -> bool:
    return (
        isinstance(x, Tensor) and engines.needs_widening(x.dtype) and x.is_cpu and not torch_compat.cpu_is_autocasting()
    )


def widened(function: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    """Call the function on float32 copies of its fp16 tensors if they need widening, and round its result to fp16."""
    values = torch_compat.tree_flatten((args, kwargs))[0]
    floats = [value for value in values if isinstance(value, Tensor) and value.is_floating_point()]
    if "out" in kwargs or not (floats and all(map(is_needed, floats))):
        return function(*args, **kwargs)
    args, kwargs = torch_compat.tree_map_only(Tensor, lambda t: t.float() if is_needed(t) else t, (args, kwargs))
    return torch_compat.tree_map_only(Tensor, Tensor.half, function(*args, **kwargs))
