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
    return _has_usual_scale(attention, x) and len(steps_of(last)) == 2 and torch_compat.is_unwatched(last)


def _has_usual_scale(attention: Any, x: Tensor) -> bool:
    """For heads that share the input's width."""
    return attention.scale == (x.shape[-1] // attention.heads) ** -0.5


def run(blocks: Any, x: Tensor, contexts: list[Any], keywords: dict[str, Any], fuses: bool) -> Tensor:
    """Each block in turn. If it `fuses`, the caller has checked `edits.may_fuse`."""
    calls, options = Calls(), keywords.get("transformer_options")  # a fork's
    for index, block in enumerate(torch_compat.children(blocks).values()):
        context = contexts[index if len(contexts) > 1 else 0]
        if options is not None:
            options["block_index"] = index
        is_ours = fuses and not (options and _has_patches(options)) and not unknown_in(type(block)) and is_usual(block)
        y = _run(block, x, context, options is not None, calls) if is_ours else None
        x = block(x, context=context, **keywords) if y is None else y
    return x


def _run(block: Any, x: Tensor, context: Any, in_a_fork: bool, calls: Calls) -> Any:
    parts = torch_compat.children(block)
    first, second = parts["attn1"], parts.get("attn2")
    steps = _steps_of(first, x), second and _steps_of(second, x)
    if in_a_fork and not all(steps):  # its attention would get options that only its block can make
        return None
    extras: Any = _SGM_KEYWORDS if _BLOCKS[known.formula(type(block).forward)].host == "sgm" else ({}, {})
    x = _attend(first, steps[0], parts["norm1"], x, context if block.disable_self_attn else None, extras[0], calls) + x
    x = _attend(second, steps[1], parts["norm2"], x, context, extras[1], calls) + x
    return geglu.feed_forward(parts["ff"], parts["norm3"], x, calls) + x


def _has_patches(options: dict[str, Any]) -> bool:
    return bool(options.get("patches_replace")) or not _PATCHES.isdisjoint(options.get("patches", ()))


def _steps_of(attention: Any, x: Tensor) -> Any:
    """If we can run an attention's steps ourselves: its host, its forward's globals, and its last linear layer."""
    forward = type(attention).forward
    entry = _ATTENTIONS.get(known.formula(forward))
    if entry is None:
        return None
    scope, last = known.globals_of(forward), torch_compat.children(attention)["to_out"]
    steps = steps_of(last)
    if not (len(steps) == 2 and is_idle(steps[1]) and torch_compat.is_unwatched(attention, last)):
        return None
    if entry.host == "A1111" and (scope["shared"].opts.upcast_attn or not _has_usual_scale(attention, x)):
        return None
    return entry.host, scope, steps[0]


def _readers(parts: dict[str, Any], context: Any, hypernetworks: Any) -> tuple[Any, ...]:
    """The linear layers that read an attention's input, if nothing else does."""
    if context is not None:
        return (parts["to_q"],)
    return () if hypernetworks else (parts["to_q"], parts["to_k"], parts["to_v"])


def _attend(attention: Any, steps: Any, norm: Any, x: Tensor, context: Any, keywords: Any, calls: Calls) -> Any:
    parts = torch_compat.children(attention)
    if not steps:
        forward = type(attention).forward
        is_known = known.formula(forward) in _OTHERS and torch_compat.is_unwatched(attention)
        readers = _readers(parts, context, forward.__globals__["shared"].loaded_hypernetworks) if is_known else ()
        return attention(calls.layer_norm(norm, x, readers), context=context, **keywords)

    host, scope, last = steps
    hypernetworks = host == "A1111" and scope["shared"].loaded_hypernetworks
    x = calls.layer_norm(norm, x, _readers(parts, context, hypernetworks))
    q = calls.linear(parts["to_q"], x)
    for_keys = for_values = x if context is None else context
    if host == "A1111":
        for_keys, for_values = scope["hypernetwork"].apply_hypernetworks(hypernetworks, for_keys)
    k, v = calls.linear(parts["to_k"], for_keys), calls.linear(parts["to_v"], for_values)
    if host == "A1111":
        return calls.linear(last, _sdp(q, k, v, attention.heads))
    if host == "Forge":
        return calls.linear(last, scope["attention_function"](q, k, v, attention.heads, None))
    precision = {"attn_precision": attention.attn_precision} if host == "reForge" else {}
    return calls.linear(last, scope["optimized_attention"](q, k, v, attention.heads, **precision))


def _sdp(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    y = functional.scaled_dot_product_attention(
        _by_heads(q, heads), _by_heads(k, heads), _by_heads(v, heads), attn_mask=None, dropout_p=0.0, is_causal=False
    )
    y = y.transpose(1, 2).flatten(2)
    return y if y.dtype is q.dtype else y.to(q.dtype)


def _by_heads(x: Tensor, heads: int) -> Tensor:
    """One view, where stock makes two."""
    (samples, tokens, width), (sample, token, step) = x.shape, x.stride()
    return x.as_strided((samples, heads, tokens, width // heads), (sample, width // heads * step, token, step))
