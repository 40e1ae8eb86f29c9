"""Run a spatial transformer with views in place of copies, because channels-last pixels are already its tokens.

Its blocks keep their classes, and make the same calls of torch with far less of the Python that a fast card waits for.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import LayerNorm, Linear, functional

from ...ops.residual import RESIDUAL
from ...runtime import torch_compat
from ...runtime.cuda import cudnn_attention
from .. import edits, known, layer_calls, layout_guard
from ..layer_calls import is_idle, linear, steps_of
from . import geglu, layers
from .resblock import folds_biases

_BLOCKS, _STEPS, _CHECKPOINTS = map(known.of, ("transformer block", "transformer steps", "checkpoint"))
_ATTENTIONS, _OTHERS = known.of("attention"), known.of("other attention")
"""We run the first kind step by step. We call the second, whose input only linear layers and adapters read."""
_LAYER_NORM = known.is_torchs(functional.layer_norm, "layer_norm") and functional.layer_norm


class _Attention(NamedTuple):
    """What we need in order to run an attention's steps ourselves."""

    family: known.Family
    scope: dict[str, Any]
    """The global names of the attention's forward."""
    last_layer: nn.Module


def _forward(module: nn.Module, stock: object, x: Tensor, context: Any = None, transformer_options: Any = None) -> Any:
    if not layout_guard.is_channels_last(module):
        return NotImplemented
    family, parts = known.of(RULE.name)[known.verified_digest(stock)].family, torch_compat.children(module)
    contexts = context if isinstance(context, list) else [context]
    options = {} if transformer_options is None else transformer_options
    state = module.__dict__[edits.STATE]
    fuses = state.options.fuse and edits.may_fuse(x)
    by_cudnn = state.options.cudnn_attention and x.is_cuda and cudnn_attention.is_in_use(x.device)

    def project(name: str, h: Tensor) -> Tensor:
        return layers.run(parts[name], h)[0] if fuses else parts[name](h)

    h = parts["norm"](x)
    h = project("proj_in", to_tokens(h)) if module.use_linear else to_tokens(project("proj_in", h))
    for index, block in enumerate(torch_compat.children(parts["transformer_blocks"]).values()):
        context, keywords = contexts[index if len(contexts) > 1 else 0], family.block_keywords(options, x, index)
        is_ours = fuses and not family.is_patched(options, "transformer block") and not unknown_in(type(block))
        y = _run_block(block, h, context, family, by_cudnn) if is_ours and is_usual(block) else None
        h = block(h, context=context, **keywords) if y is None else y
    if module.use_linear:
        return to_image(project("proj_out", h), x) + x
    if fuses and folds_biases(module, x):
        h, bias = layers.without_bias(parts["proj_out"], to_image(h, x))
        return RESIDUAL.run("auto", (h, x, bias, None))
    return project("proj_out", to_image(h, x)) + x


def to_tokens(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).flatten(1, 2).contiguous()


def to_image(tokens: Tensor, like: Tensor) -> Tensor:
    return tokens.reshape(like.shape[0], *like.shape[2:], -1).permute(0, 3, 1, 2)


def unknown_in(cls: Any) -> Any:
    """Return the function, if any, that keeps us from knowing what a call of this class of block does."""
    block = _BLOCKS.get(digest := known.verified_digest(cls.forward))
    if block is None:
        return None if digest in _STEPS else cls.forward
    steps, checkpoint = _STEPS.get(known.verified_digest(cls._forward)), known.globals_of(cls.forward)["checkpoint"]
    if steps is None or steps.family is not block.family:
        return cls._forward
    return None if known.verified_digest(checkpoint) in _CHECKPOINTS else checkpoint


def is_usual(block: nn.Module) -> bool:
    """Return whether the block is of the plain kind, with no checkpointing, hook or replaced method."""
    own = block.__dict__
    is_variant = own.get("checkpoint") or own.get("ff_in") or own.get("switch_temporal_ca_to_sa")
    return not (is_variant or "_forward" in own) and own.get("is_res", True) and torch_compat.is_unwatched(block)


def _run_block(block: nn.Module, x: Tensor, context: Tensor | None, family: known.Family, by_cudnn: bool) -> Any:
    """Return the block's result, or None if the block must be called."""
    parts, keywords = torch_compat.children(block), family.attention_keywords
    first, second = parts["attn1"], parts.get("attn2")
    steps = _steps_of(first, x), second and _steps_of(second, x)
    if not (keywords or all(steps)):
        return None
    extras: Any = keywords or (None, None)
    first_context = context if block.disable_self_attn else None
    x = _attend(first, steps[0], parts["norm1"], x, first_context, extras[0], by_cudnn) + x
    x = _attend(second, steps[1], parts["norm2"], x, context, extras[1], by_cudnn) + x
    ff = geglu.steps_in(parts["ff"], x)
    h = _normed(parts["norm3"], x, ff[:1])
    return (linear(ff[1], geglu.gated(ff[0], h)) if ff else parts["ff"](h)) + x


def _steps_of(attention: nn.Module, x: Tensor) -> _Attention | None:
    """Return what we need in order to run the attention's steps ourselves, or None if it must be called."""
    forward = type(attention).forward
    entry = _ATTENTIONS.get(known.verified_digest(forward))
    if entry is None or edits.STATE in attention.__dict__:  # on a CPU it has a rule of its own
        return None
    scope, last = known.globals_of(forward), torch_compat.children(attention)["to_out"]
    steps = steps_of(last)
    is_plain = len(steps) == 2 and is_idle(steps[1]) and torch_compat.is_unwatched(attention, last)
    return (
        _Attention(entry.family, scope, steps[0]) if is_plain and entry.family.can_attend(scope, attention, x) else None
    )


def _attend(
    attention: Any,
    steps: _Attention | None,
    norm: nn.Module,
    x: Tensor,
    context: Tensor | None,
    keywords: Any,
    by_cudnn: bool,
) -> Any:
    """Return the attention of `norm(x)`, by its steps if we have them, or else by calling it."""
    parts, forward = torch_compat.children(attention), type(attention).forward
    if not steps:
        entry = torch_compat.is_unwatched(attention) and _OTHERS.get(known.verified_digest(forward))
        consumers = _consumers(parts, context, entry.family.adapter(forward.__globals__)) if entry else ()
        return attention(_normed(norm, x, consumers), context=context, **keywords)
    family, scope, last = steps
    adapter = family.adapter(scope)
    x = _normed(norm, x, _consumers(parts, context, adapter))
    q, source = linear(parts["to_q"], x), x if context is None else context
    for_keys, for_values = adapter(source) if adapter else (source, source)
    k, v = linear(parts["to_k"], for_keys), linear(parts["to_v"], for_values)
    if by_cudnn and cudnn_attention.suits(q, attention.heads):
        with cudnn_attention.preferred():
            return linear(last, family.attend(scope, attention, q, k, v))
    return linear(last, family.attend(scope, attention, q, k, v))


def _consumers(parts: dict[str, Any], context: Tensor | None, adapter: object) -> tuple[Any, ...]:
    """Return the linear layers that read an attention's input, or () if anything else reads it too."""
    if context is not None:
        return (parts["to_q"],)
    return () if adapter else (parts["to_q"], parts["to_k"], parts["to_v"])


def _normed(layer: Any, x: Tensor, consumers: tuple[Any, ...]) -> Any:
    """Return `layer(x)` for a layer norm. `consumers` are all the layers that read the result, if those are known.

    Autocast would copy the input and the weights to float32, and each linear layer would round the result back. Torch's
    half-precision kernel computes in float32 too and rounds once, so it gives the same result with no copy.
    """
    if not (found := layer_calls.prepared(layer, LayerNorm, x)):
        return layer(x)
    weight, bias = found
    normalise: Any = torch.layer_norm if functional.layer_norm is _LAYER_NORM else functional.layer_norm
    dtype = consumers and torch_compat.autocast_dtype()
    is_half = dtype is x.dtype and weight is not None and weight.dtype is dtype and x.is_cuda
    if (
        is_half
        and (bias is None or bias.dtype is dtype)
        and all(layer_calls.is_known(each, Linear) for each in consumers)
    ):
        with torch_compat.without_autocast():
            return normalise(x, layer.normalized_shape, weight, bias, layer.eps)
    return normalise(x, layer.normalized_shape, weight, bias, layer.eps)


RULE = edits.override("spatial transformer", "SpatialTransformer.forward", _forward, needs=("channels_last",))
