"""The blocks inside a SpatialTransformer, with the same calls of torch and far less Python.

Most of a UNet's layers are in them, and a fast card waits for each layer's call. They keep their classes.
"""

from typing import Any

from torch import Tensor
from torch.nn import functional

from ...runtime import torch_compat
from .. import known
from . import geglu
from .skipping import Calls, is_idle, steps_of

_BLOCKS, _STEPS, _CHECKPOINTS = map(known.of, ("transformer block", "transformer steps", "checkpoint"))
_ATTENTIONS = known.of("attention")
_OTHERS = known.of("other attention")
"""A1111's that we call, but of which we know that only their linear layers and hypernetworks read the input."""
_SGM_KEYWORDS = {"additional_tokens": None, "n_times_crossframe_attn_in_self": 0}, {"additional_tokens": None}
_PATCHES = {"attn1_patch", "attn1_output_patch", "middle_patch", "attn2_patch", "attn2_output_patch"}


def unknown_in(cls: Any) -> Any:
    """The function, if any, that keeps us from knowing what a call of this class of block does."""
    block = _BLOCKS.get(known.formula(cls.forward))
    if block is None or block.host == "reForge":  # which has it all in one method
        return None if block else cls.forward
    steps, checkpoint = _STEPS.get(known.formula(cls._forward)), known.globals_of(cls.forward)["checkpoint"]
    if steps is None or steps.host != block.host:
        return cls._forward
    return None if known.formula(checkpoint) in _CHECKPOINTS else checkpoint


def is_usual(block: Any) -> bool:
    own = block.__dict__
    is_variant = own.get("checkpoint") or own.get("ff_in") or own.get("switch_temporal_ca_to_sa")
    return not (is_variant or "_forward" in own) and own.get("is_res", True) and torch_compat.is_unwatched(block)


def suits_sdp(attention: Any, x: Tensor) -> bool:
    """A1111's SDP ignores the layer's `scale`, takes its width from the input, and skips the call of `to_out`."""
    last = torch_compat.children(attention)["to_out"]
    has_usual_scale = attention.scale == (x.shape[-1] // attention.heads) ** -0.5
    return has_usual_scale and len(steps_of(last)) == 2 and torch_compat.is_unwatched(last)


def run(block: Any, x: Tensor, context: Any, keywords: dict[str, Any], calls: Calls) -> Any:
    """`block(x, context=context, **keywords)`, for a caller that has checked `edits.may_fuse`."""
    if unknown_in(type(block)) or not is_usual(block):
        return block(x, context=context, **keywords)
    parts = torch_compat.children(block)
    first, second = parts["attn1"], parts.get("attn2")
    hosts = _host_of(first, x), second and _host_of(second, x)
    if keywords and (_has_patches(keywords["transformer_options"]) or not all(hosts)):  # a fork's
        return block(x, context=context, **keywords)

    extras: Any = _SGM_KEYWORDS if _BLOCKS[known.formula(type(block).forward)].host == "sgm" else ({}, {})
    x = _attend(first, hosts[0], parts["norm1"], x, context if block.disable_self_attn else None, extras[0], calls) + x
    x = _attend(second, hosts[1], parts["norm2"], x, context, extras[1], calls) + x
    return geglu.feed_forward(parts["ff"], parts["norm3"], x, calls) + x


def _has_patches(options: dict[str, Any]) -> bool:
    return bool(options.get("patches_replace")) or not _PATCHES.isdisjoint(options.get("patches", ()))


def _host_of(attention: Any, x: Tensor) -> str | None:
    """Whose attention it is, if we can run its steps ourselves."""
    forward = type(attention).forward
    entry = _ATTENTIONS.get(known.formula(forward))
    if entry is None:
        return None
    last = torch_compat.children(attention)["to_out"]
    steps = steps_of(last)
    if not (len(steps) == 2 and is_idle(steps[1]) and torch_compat.is_unwatched(attention, last)):
        return None
    if entry.host == "A1111" and (known.globals_of(forward)["shared"].opts.upcast_attn or not suits_sdp(attention, x)):
        return None
    return entry.host


def _attend(attention: Any, host: Any, norm: Any, x: Tensor, context: Any, keywords: Any, calls: Calls) -> Any:
    forward, parts = type(attention).forward, torch_compat.children(attention)
    is_known = host or (known.formula(forward) in _OTHERS and torch_compat.is_unwatched(attention))
    if not is_known:
        return attention(calls.layer_norm(norm, x), context=context, **keywords)
    scope, (to_q, to_k, to_v) = known.globals_of(forward), (parts["to_q"], parts["to_k"], parts["to_v"])
    hypernetworks = scope["shared"].loaded_hypernetworks if host in ("A1111", None) else ()
    x = calls.layer_norm(norm, x, (to_q,) if context is not None else () if hypernetworks else (to_q, to_k, to_v))
    if host is None:
        return attention(x, context=context, **keywords)

    q, for_keys = calls.linear(to_q, x), x if context is None else context
    for_values = for_keys
    if host == "A1111":
        for_keys, for_values = scope["hypernetwork"].apply_hypernetworks(hypernetworks, for_keys)
    k, v = calls.linear(to_k, for_keys), calls.linear(to_v, for_values)
    if host == "A1111":
        y = _sdp(q, k, v, attention.heads)
    elif host == "Forge":
        y = scope["attention_function"](q, k, v, attention.heads, None)
    else:
        precision = {"attn_precision": attention.attn_precision} if host == "reForge" else {}
        y = scope["optimized_attention"](q, k, v, attention.heads, **precision)
    return calls.linear(steps_of(parts["to_out"])[0], y)


def _sdp(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    by_heads = q.shape[0], -1, heads, q.shape[2] // heads
    q, k, v = q.view(by_heads).transpose(1, 2), k.view(by_heads).transpose(1, 2), v.view(by_heads).transpose(1, 2)
    y = functional.scaled_dot_product_attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False)
    y = y.transpose(1, 2).flatten(2)
    return y if y.dtype is q.dtype else y.to(q.dtype)
