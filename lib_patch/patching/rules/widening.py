"""Answer the products inside a CPU's attention modules, however the host spells them.

Half-precision ones are computed in float32, where the CPU has no half arithmetic and torch's take minutes. In attention
that we know, a large scaled dot-product goes to our kernel.
"""

import functools
import re
from typing import Any

import torch
from torch import Tensor, nn

from ...ops import attention
from ...ops.widening import PRODUCTS, is_needed, widened
from ...runtime import torch_compat
from .. import edits, known


class Widening(Tensor):
    """Goes into an attention module. All that is computed from it is one too, until it comes out again."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", None) in PRODUCTS:
            function = functools.partial(widened, function)
        return super().__torch_function__(function, types, args, kwargs)


class Attending(Widening):
    """The same, for attention that we know."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch_compat.ATTENTION and len(args) == 3 and _is_plain(**kwargs or {}):
            operands = [torch_compat.as_subclass(x, Tensor) if type(x) is cls else x for x in args]
            if attention.gains(*operands):
                return torch_compat.as_subclass(attention.ATTENTION.run("auto", operands), cls)
        return super().__torch_function__(function, types, args, kwargs)


def _is_plain(attn_mask: Any = None, dropout_p: float = 0.0, is_causal: bool = False, **others: Any) -> bool:
    return attn_mask is None and not (dropout_p or is_causal or others)


def _suits_the_kernel(module: Any, x: Tensor) -> bool:
    record, forward = module.__dict__.get(edits.RECORD), known.formula(type(module).forward)
    if not (record and record["fuse"] and record["backend"] != "naive" and x.is_cpu and x.dim() == 3):
        return False
    if x.shape[1] < attention.cpu.FEW_QUERIES or torch.is_grad_enabled() or torch_compat.cpu_is_autocasting():
        return False
    if hasattr(module, "processor"):  # diffusers
        processor = known.formula(type(module.processor).__call__)
        return forward in known.of("diffusers attention") and processor in known.of("diffusers processor")
    return forward in known.of("attention") and "forward" not in module.__dict__


def _enter(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """One alias for each tensor, as torch's own attention asks whether its three inputs are the same."""
    tensors = [x for x in (*args, *kwargs.values()) if type(x) is Tensor]
    cls = Attending if tensors and _suits_the_kernel(module, tensors[0]) else Widening
    found = {id(x): torch_compat.as_subclass(x, cls) for x in tensors if cls is Attending or is_needed(x)}
    if not found:
        return None
    return tuple(found.get(id(x), x) for x in args), {name: found.get(id(x), x) for name, x in kwargs.items()}


def _leave(module: nn.Module, args: Any, output: Any) -> Any:
    if type(output) is Tensor or not any(isinstance(y, Widening) for y in torch_compat.tree_flatten(output)[0]):
        return None
    return torch_compat.tree_map_only(Widening, lambda y: torch_compat.as_subclass(y, Tensor), output)


def _applies(module: Any, options: edits.Options) -> bool:
    """A module that is wrongly taken for attention loses nothing."""
    if type(module) is nn.MultiheadAttention and module.out_proj.weight.dtype != torch.float16:
        return False  # it is in many small models
    named = options.on_cpu and re.search("Attention|Attn", type(module).__name__)
    return bool(named) and not isinstance(module, torch.jit.ScriptModule)


RULES = (
    edits.Hook("widen attention", _applies, ("before", "with keywords"), _enter),
    edits.Hook("narrow attention", _applies, ("after",), _leave),
)
