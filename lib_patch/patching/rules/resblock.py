"""Fuse residual blocks. Each norm takes in its SiLU and the adds before it, and the last add takes in the biases.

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
from ..layer_calls import is_idle, is_known, linear, steps_of
from . import epilogues, layers
from .norm import norm_silu

_VARIANTS = ("updown", "use_scale_shift_norm", "skip_t_emb", "exchange_temb_dims")


def folds_biases(block: nn.Module, x: Tensor) -> bool:
    """Return whether our kernels add the biases of this block's convolutions, as they do on a card."""
    state = block.__dict__[edits.STATE]
    return state.options.fuse and state.options.backend != "naive" and RESIDUAL.suits(x)


def run(
    block: nn.Module, x: Tensor, steps: tuple[Any, ...], shortcut: nn.Module | None, embed: Callable[[Tensor], Any]
) -> Tensor:
    """Return shortcut(x) + conv2(dropout(silu(norm2(h + embed(h))))), where h = conv1(silu(norm1(x)))."""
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
    if is_known(conv2, layers.Conv2d) and is_known(shortcut, layers.Conv2d):  # other code could tell the order
        return epilogues.run(conv2, h, epilogues.add_to, shortcut(x))
    h = conv2(h)
    return shortcut(x) + h


def _unet_block(
    block: nn.Module, stock: Callable[..., object], x: Tensor, emb: Tensor, transformer_options: Any = ()
) -> Any:
    parts = torch_compat.children(block)
    first, second, third = parts["in_layers"], parts["out_layers"], parts["emb_layers"]
    if not (edits.may_fuse(x) and _is_usual(block)):
        return NotImplemented
    if transformer_options and known.of("UNet block")[known.verified_digest(stock)].family.is_patched(
        transformer_options, "UNet block"
    ):
        return NotImplemented
    try:
        norm1, silu1, conv1 = steps_of(first)
        norm2, silu2, dropout, conv2 = steps_of(second)
        silu3, projection = steps_of(third)
    except ValueError:
        return NotImplemented
    are_silus = type(silu1) is type(silu2) is type(silu3) is nn.SiLU and not silu3.inplace
    if not (are_silus and torch_compat.is_unwatched(first, second, third, silu1, silu2, silu3)):
        return NotImplemented

    def embed(h: Tensor) -> Tensor:
        add = linear(projection, functional.silu(emb))
        return add if add.dtype is h.dtype else add.type(h.dtype)

    return run(block, x, (norm1, conv1, norm2, dropout, conv2), parts["skip_connection"], embed)


def _is_usual(block: nn.Module) -> bool:
    return not any(map(block.__dict__.get, _VARIANTS))


def _fusions(block: Any) -> list[str]:
    name = "conv2" if hasattr(block, "conv2") else f"out_layers.{len(block.out_layers) - 1}"
    return [f"{name} + add"] if layers.has_engine(block.get_submodule(name)) else []


def rule(name: str, method: str, forward: Callable[..., object], is_usual: Callable[[Any], bool]) -> None:
    """Make the rule for one library's residual block. `is_usual` tests whether a block is of the plain kind."""
    RULES.append(edits.override(name, method, forward, needs=("fuse",), suits=is_usual, fusions=_fusions))


RULES: list[edits.Rule] = []
rule("UNet block", "ResBlock._forward", _unet_block, _is_usual)  # training replaces `forward`
