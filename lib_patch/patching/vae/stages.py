"""Read an encoder or a decoder as a list of stages. It is taken whole or not at all, as scales must not mix."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Conv2d, Dropout, GroupNorm, Linear, SiLU, functional

from ...runtime import torch_compat
from .. import edits, known, layer_calls
from ..rules import norm, resblock, upsample

_FUNCTIONS = ("interpolate", "pad", "linear", "group_norm", "scaled_dot_product_attention")
_GEOMETRIES = {
    "3 x 3": ((3, 3), (1, 1), (1, 1)),
    "1 x 1": ((1, 1), (1, 1), (0, 0)),
    "halving": ((3, 3), (2, 2), (0, 0)),
}


class Declined(Exception):
    """Why the runner leaves this encoder or decoder to its blocks' own rules."""


class Stage(NamedTuple):
    kind: str
    """One of "first", "block", "attention", "double", "halve" or "last"."""
    layers: tuple[Any, ...]
    channels: int
    """Of its result."""


def of(model: Any, stock: Any) -> list[Stage]:
    """`stock` is the model's own forward, which the caller knows."""
    if not all(torch_compat.has_only_our_hooks(layer) for layer in model.modules() if layer is not model):
        raise Declined("another extension has hooked or replaced some of its layers")
    for name in _FUNCTIONS:
        _require(known.uses_torchs(stock, name), getattr(functional, name))
    _require(torch.group_norm is torch_compat.GROUP_NORM, torch.group_norm)
    try:
        inner = _diffusers if hasattr(model, "mid_block") else _ldm
        return [_convolving("first", model.conv_in), *inner(model, stock)]
    except (AttributeError, LookupError, TypeError) as error:
        raise Declined("it has other parts than usual") from error


def _ldm(model: Any, stock: Any) -> Iterator[Stage]:
    _usual(not (vars(model).get("give_pre_end") or vars(model).get("tanh_out")))
    is_decoder = hasattr(model, "up")
    middle = [_block(model.mid.block_1), _attention(model.mid.attn_1), _block(model.mid.block_2)]
    levels = list(reversed(model.up) if is_decoder else model.down)
    _usual(len(levels) == model.num_resolutions)
    yield from middle if is_decoder else ()
    for level in levels:
        _usual(len(level.block) == model.num_res_blocks + is_decoder)
        for index, block in enumerate(level.block):
            yield _block(block)
            yield from [_attention(level.attn[index])] if len(level.attn) else ()
        if level is not levels[-1]:
            yield _doubler(level.upsample) if is_decoder else _halver(level.downsample)
    yield from () if is_decoder else middle
    _silu(known.globals_of(stock)["nonlinearity"])
    yield _convolving("last", model.conv_out, _norm(model.norm_out))


def _diffusers(model: Any, _: Any) -> Iterator[Stage]:
    is_decoder, mid = hasattr(model, "up_blocks"), model.mid_block
    _known("diffusers middle", type(mid).forward)
    middle = [_block(mid.resnets[0])]
    for attention, block in zip(mid.attentions, mid.resnets[1:], strict=False):
        middle += [_block(block)] if attention is None else [_attention(attention), _block(block)]
    yield from middle if is_decoder else ()
    for level in model.up_blocks if is_decoder else model.down_blocks:
        _known("diffusers level", type(level).forward)
        yield from map(_block, level.resnets)
        yield from map(_doubler, level.upsamplers or ()) if is_decoder else map(_halver, level.downsamplers or ())
    yield from () if is_decoder else middle
    _silu(model.conv_act)
    yield _convolving("last", model.conv_out, _norm(model.conv_norm_out))


def _block(block: Any) -> Stage:
    forward = _forward_of(block, resblock.RULES)
    if known.formula(forward) in known.of("diffusers block"):
        _usual(resblock.is_usual_in_diffusers(block) and block.time_emb_proj is None and block.output_scale_factor == 1)
        activation, shortcut = block.nonlinearity, block.conv_shortcut
    else:
        is_ldms = _known("VAE block", forward).host == "ldm"
        activation = known.globals_of(forward)["nonlinearity"] if is_ldms else block.swish
        shortcut = block.nin_shortcut if block.in_channels != block.out_channels else None
    _silu(activation)
    _idle(block.dropout)
    steps = _norm(block.norm1), _conv(block.conv1), _norm(block.norm2), _conv(block.conv2)
    return Stage("block", (*steps, shortcut and _conv(shortcut, "1 x 1")), block.conv2.out_channels)


def _attention(layer: Any) -> Stage:
    forward = type(layer).forward
    if known.formula(forward) in known.of("diffusers attention"):
        _known("diffusers processor", type(layer.processor).__call__)
        extras = layer.spatial_norm, getattr(layer, "norm_q", None), getattr(layer, "norm_k", None)
        _usual(extras == (None,) * 3 and layer.heads == layer.rescale_output_factor == 1 and layer.residual_connection)
        _idle(layer.to_out[1])
        linears = [_readable(part, Linear) for part in (layer.to_q, layer.to_k, layer.to_v, layer.to_out[0])]
        return Stage("attention", (_norm(layer.group_norm), *linears), layer.group_norm.num_channels)
    host, scope = _known("VAE attention", forward).host, known.globals_of(forward)
    if host == "sgm":
        _known("VAE attention core", getattr(layer.attention, "__func__", layer.attention))
    elif host == "Forge":
        _known("VAE attention core", scope.get("attention_function_single_head_spatial", forward))
    elif host == "Neo":
        _known("VAE attention core", scope.get("attention_function_vae", forward))
    elif host == "reForge":
        _known("VAE attention core", layer.optimized_attention)
    convs = [_conv(part, "1 x 1") for part in (layer.q, layer.k, layer.v, layer.proj_out)]
    return Stage("attention", (_norm(layer.norm), *convs), layer.norm.num_channels)


def _doubler(layer: Any) -> Stage:
    forward = _forward_of(layer, upsample.RULES)
    in_diffusers = known.formula(forward) in known.of("diffusers upsampler")
    _known("diffusers upsampler" if in_diffusers else "upsampler", forward)
    conv = upsample.diffusers_convolution(layer) if in_diffusers else upsample.convolution(layer, forward)
    _usual(conv is not None)
    return _convolving("double", conv)


def _halver(layer: Any) -> Stage:
    in_diffusers = _known("downsampler", type(layer).forward).host == "diffusers"
    _usual(layer.use_conv and layer.padding == 0 and layer.norm is None if in_diffusers else layer.with_conv)
    return Stage("halve", (_conv(layer.conv, "halving"),), layer.conv.out_channels)


def _convolving(kind: str, conv: Any, *before: Any) -> Stage:
    return Stage(kind, (*before, _conv(conv)), conv.out_channels)


def _conv(conv: Any, geometry: str = "3 x 3") -> Any:
    _readable(conv, Conv2d)
    _require(torch_compat.convolves_as_torch_does(conv), torch_compat.convolution_method(conv))
    found = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups
    _usual(found == (*_GEOMETRIES[geometry], (1, 1), 1) and conv.padding_mode in ("zeros", "circular"))
    return conv


def _norm(layer: Any) -> Any:
    _require(type(layer).forward is norm.CLGroupNorm.forward and edits.STOCK in vars(type(layer)), type(layer).forward)
    _usual(layer.affine)
    return _readable(layer, GroupNorm)


def _readable(layer: Any, kind: type) -> Any:
    reader = layer_calls.reader(edits.stock_class(layer), kind)
    if type(reader) is layer_calls.Unknown:
        raise Declined(known.unknown(*reader))
    return layer


def _silu(activation: Any) -> None:
    _require(type(activation) is SiLU or norm.is_silu_function(activation), activation)


def _idle(dropout: Any) -> None:
    _usual(type(dropout) is Dropout and not (dropout.training and dropout.p))


def _forward_of(module: Any, rules: Any) -> Any:
    """The stock method, if a rule of ours stands in for it."""
    return next(filter(None, (rule.would_run(module) for rule in rules)), type(module).forward)


def _known(role: str, function: Any) -> Any:
    entry = known.of(role).get(known.formula(function))
    _require(entry is not None, function)
    return entry


def _require(is_known: bool, function: Any) -> None:
    if not is_known:
        raise Declined(known.unknown(function))


def _usual(is_usual: Any) -> None:
    if not is_usual:
        raise Declined("it is built in another way than Stable Diffusion's VAE")
