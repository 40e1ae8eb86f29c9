"""Intercept the matrix products inside attention modules on a CPU, however the host spells them.

Where the CPU has no half arithmetic, torch's half-precision products take minutes, so they are *widened*: computed in
float32. A large scaled dot-product attention goes to our kernel.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...ops import attention
from ...ops.widening import PRODUCTS, is_needed, widened
from ...runtime import torch_compat
from .. import edits, intercept


def _widened(_: nn.Module, function: Callable[..., Tensor], *args: object, **kwargs: object) -> Any:
    return widened(function, *args, **kwargs)


def _attended(module: nn.Module, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
    is_plain = len(args) == 3 and _is_plain(**kwargs) and _may_use_the_kernel(module)
    if is_plain and not torch_compat.cpu_is_autocasting() and attention.gains(*args):
        return attention.ATTENTION.run("auto", args)
    return widened(function, *args, **kwargs)


def _is_plain(
    attn_mask: Tensor | None = None, dropout_p: float = 0.0, is_causal: bool = False, **others: object
) -> bool:
    return attn_mask is None and not (dropout_p or is_causal or others)


def _may_use_the_kernel(module: nn.Module) -> bool:
    state = module.__dict__.get(edits.STATE)
    return bool(state and state.options.fuse and state.options.backend != "naive")


_ANSWERS = dict.fromkeys(PRODUCTS, _widened) | {"scaled_dot_product_attention": _attended}


def _begin(module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
    tensors = [x for x in (*args, *kwargs.values()) if type(x) is Tensor and x.is_cpu and not x.is_nested]
    is_large = tensors and tensors[0].dim() == 3 and tensors[0].shape[1] >= attention.cpu.FEW_QUERIES
    if (is_large and _may_use_the_kernel(module)) or any(map(is_needed, tensors)):
        return intercept.Arguments(args).answered(module, _ANSWERS), kwargs
    return None


def _applies(module: Any, options: edits.Options) -> bool:
    """Go by the class's name, because a module that is wrongly taken for attention loses nothing."""
    if type(module) is nn.MultiheadAttention and module.out_proj.weight.dtype != torch.float16:
        return False  # it is in many small models
    named = options.on_cpu and re.search("Attention|Attn", type(module).__name__)
    return bool(named) and not isinstance(module, torch.jit.ScriptModule)


RULE = edits.around("attention's products", applies=_applies, before=_begin, after=intercept.end, with_keywords=True)
