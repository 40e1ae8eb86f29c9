"""Residual blocks: each norm takes in its SiLU and the adds before it, and the last add the biases before it.

Hosts and extensions edit blocks at any time, so every call checks that the block is still the one that we know.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...ops.residual import RESIDUAL
from ...runtime import torch_compat
from .. import edits, known
from . import epilogues, layers
from .norm import is_silu, norm_silu
from .skipping import Calls, is_idle, steps_of

_VARIANTS = ("updown", "use_scale_shift_norm", "skip_t_emb", "exchange_temb_dims")


def folds_biases(block: Any, x: Tensor) -> bool:
    """Whether kernels of ours add the biases of this block's convolutions, as they do on a card."""
    record = block.__dict__[edits.RECORD]
    return record["fuse"] and record["backend"] != "naive" and RESIDUAL.suits(x)


def run(block: Any, x: Tensor, steps: tuple[Any, ...], shortcut: Any, embed: Callable[[Tensor], Any]) -> Tensor:
    """shortcut(x) + conv2(dropout(silu(norm2(h + embed(h))))), for h = conv1(silu(norm1(x)))."""
    norm1, conv1, norm2, dropout, conv2 = steps
    folds = folds_biases(block, x)
    h = norm_silu(norm1, x)
    h, bias = layers.without_bias(conv1, h) if folds else (layers.run(conv1, h)[0], None)
    h = norm_silu(norm2, h, embed(h), bias)
    if not is_idle(dropout):
        h = dropout(h)
    if type(shortcut) is nn.Identity and torch_compat.is_unwatched(shortcut):
        shortcut = None

    if folds and h.is_contiguous(memory_format=torch.channels_last):
        h, bias = layers.without_bias(conv2, h)
        x, shortcut_bias = (x, None) if shortcut is None else layers.without_bias(shortcut, x)
        return RESIDUAL.run("auto", (x, h, shortcut_bias, bias))
    if shortcut is None:
        return epilogues.run(conv2, h, epilogues.add_to, x)
    if torch_compat.is_unwatched(conv2) and torch_compat.is_unwatched(shortcut):  # a hook could tell the order
        return epilogues.run(conv2, h, epilogues.add_to, shortcut(x))
    h = conv2(h)
    return shortcut(x) + h


def _unet_block(block: Any, _: Any, x: Tensor, emb: Tensor, transformer_options: Any = ()) -> Any:
    """Through Forge's `transformer_options`, an extension may take over the norms."""
    parts = torch_compat.children(block)
    first, second, third = parts["in_layers"], parts["out_layers"], parts["emb_layers"]
    if not (edits.may_fuse(x) and _is_usual(block)) or "group_norm_wrapper" in transformer_options:
        return NotImplemented
    try:
        norm1, silu1, conv1 = steps_of(first)
        norm2, silu2, dropout, conv2 = steps_of(second)
        silu3, linear = steps_of(third)
    except ValueError:
        return NotImplemented
    are_silus = type(silu1) is type(silu2) is type(silu3) is nn.SiLU and not silu3.inplace
    if not (are_silus and torch_compat.is_unwatched(first, second, third, silu1, silu2, silu3)):
        return NotImplemented

    def embed(h: Tensor) -> Tensor:
        add = Calls().linear(linear, functional.silu(emb))
        return add if add.dtype is h.dtype else add.type(h.dtype)

    return run(block, x, (norm1, conv1, norm2, dropout, conv2), parts["skip_connection"], embed)


def _diffusers_block(block: Any, _: Any, input_tensor: Tensor, temb: Any, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs or not (edits.may_fuse(input_tensor) and _is_usual_in_diffusers(block)):
        return NotImplemented
    if not is_silu(block.nonlinearity) or block.nonlinearity.inplace or (block.time_emb_proj is None) != (temb is None):
        return NotImplemented

    def embed(_: Tensor) -> Tensor | None:
        return None if temb is None else block.time_emb_proj(temb if block.skip_time_act else functional.silu(temb))

    steps = tuple(map(torch_compat.children(block).get, ("norm1", "conv1", "norm2", "dropout", "conv2")))
    y = run(block, input_tensor, steps, block.conv_shortcut, embed)
    return y if block.output_scale_factor == 1 else y / block.output_scale_factor


def _is_usual(block: Any) -> bool:
    return not any(map(block.__dict__.get, _VARIANTS))


def _is_usual_in_diffusers(block: Any) -> bool:
    kinds = ("default",) if block.time_emb_proj is not None else ("default", "group")
    return block.upsample is None and block.downsample is None and block.time_embedding_norm in kinds


def _fusions(block: Any) -> list[str]:
    name = "conv2" if hasattr(block, "conv2") else f"out_layers.{len(block.out_layers) - 1}"
    return [f"{name} + add"] if layers.has_engine(block.get_submodule(name)) else []


def _rule(name: str, method: str, forward: Any, is_usual: Callable[[Any], bool]) -> edits.Rule:
    def wanted(block: Any, options: edits.Options) -> bool:
        return options.fuse and is_usual(block)

    needs = "fusing, and a block that neither resamples nor scales and shifts its norm"
    return edits.override(name, method, known.of(name), forward, wanted, fusions=_fusions, needs=needs)


RULES = (
    _rule("UNet block", "ResBlock._forward", _unet_block, _is_usual),  # training replaces `forward`
    _rule("diffusers block", "ResnetBlock2D.forward", _diffusers_block, _is_usual_in_diffusers),
)
