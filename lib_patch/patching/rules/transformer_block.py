"""The blocks inside ldm's and sgm's SpatialTransformer, with the same calls of torch and far less Python.

Most of a UNet's layers are in them, and a fast card waits for each layer's call. They keep their classes.
"""

from typing import Any

from torch import Tensor
from torch.nn import functional

from ...runtime import torch_compat
from .. import known
from ..shortcut import Calls
from . import geglu
from .skipping import is_idle, steps_of

FORMULAS: dict[Any, tuple[dict[str, Any], ...]] = {
    ("0b490d4ed9128822", "075e11af90424c86"): ({}, {}),
    ("6fcfdb55a6356954", "784036b589b4e036"): (
        {"additional_tokens": None, "n_times_crossframe_attn_in_self": 0},
        {"additional_tokens": None},
    ),
}
"""Of `forward` and `_forward`, in ldm and in sgm; then the keywords that each attention gets besides the context."""
_CHECKPOINT = "55dadd9443ccf903"
SDP_FORMULAS = {"cf321cbb63037ced": "A1111"}


def run(block: Any, x: Tensor, context: Any, calls: Calls) -> Any:
    """`block(x, context=context)`, for a caller that has checked `edits.may_fuse`."""
    cls, own = type(block), block.__dict__
    keywords = FORMULAS.get((known.formula(cls.forward), known.formula(getattr(cls, "_forward", None))))
    if (
        keywords is None
        or own["checkpoint"]
        or "_forward" in own
        or not torch_compat.is_unwatched(block)
        or known.formula(known.globals_of(cls.forward)["checkpoint"]) != _CHECKPOINT
    ):
        return block(x, context=context)
    parts = torch_compat.children(block)
    first_context = context if block.disable_self_attn else None
    x = _attend(parts["attn1"], calls.layer_norm(parts["norm1"], x), first_context, keywords[0], calls) + x
    x = _attend(parts["attn2"], calls.layer_norm(parts["norm2"], x), context, keywords[1], calls) + x
    return geglu.feed_forward(parts["ff"], calls.layer_norm(parts["norm3"], x), calls) + x


def _attend(attention: Any, x: Tensor, context: Any, keywords: dict[str, Any], calls: Calls) -> Any:
    forward = type(attention).forward
    if known.formula(forward) not in SDP_FORMULAS or not torch_compat.is_unwatched(attention):
        return attention(x, context=context, **keywords)
    scope, parts = known.globals_of(forward), torch_compat.children(attention)
    shared, last_steps = scope["shared"], tuple(steps_of(parts["to_out"]))
    if shared.opts.upcast_attn or len(last_steps) != 2 or not is_idle(last_steps[1]):
        return attention(x, context=context, **keywords)

    samples, _, width = x.shape
    by_heads = samples, -1, attention.heads, width // attention.heads
    q = calls.linear(parts["to_q"], x)
    for_keys, for_values = scope["hypernetwork"].apply_hypernetworks(
        shared.loaded_hypernetworks, x if context is None else context
    )
    k, v = calls.linear(parts["to_k"], for_keys), calls.linear(parts["to_v"], for_values)
    q, k, v = q.view(by_heads).transpose(1, 2), k.view(by_heads).transpose(1, 2), v.view(by_heads).transpose(1, 2)
    y = functional.scaled_dot_product_attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False)
    y = y.transpose(1, 2).flatten(2)
    return calls.linear(last_steps[0], y if y.dtype is q.dtype else y.to(q.dtype))
