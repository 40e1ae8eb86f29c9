"""Fuse norm + SiLU, the time-embedding add and the residual add, in the UNet's ResBlock and the VAE's ResnetBlock.

Hosts and extensions edit blocks at any time, so every call checks that the block is still the one that we know.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from ...runtime import torch_compat
from .. import edits, known
from . import epilogues, layers
from .norm import norm_silu

UNET_FORMULAS = {
    "b337ea46e43f8f5e": "ldm",
    "5aa0a0d0e40969fe": "sgm",
    "4fd8dec2ef46f777": "Forge",
    "1a5c2c44cf322493": "reForge",
}
VAE_FORMULAS = {"0ee86772eec65933": "ldm and sgm", "ba5f0e0e8bdc5516": "forks"}
_X_SIGMOID_X = "0f442ffe91cc9a1c"
_VARIANTS = ("updown", "use_scale_shift_norm", "skip_t_emb", "exchange_temb_dims")


def _unet_block(block: Any, _: Any, x: Tensor, emb: Tensor, transformer_options: Any = ()) -> Any:
    """Through Forge's `transformer_options`, an extension may take over the norms."""
    parts = torch_compat.children(block)
    first, second = _norm_silu_and_rest(parts["in_layers"]), _norm_silu_and_rest(parts["out_layers"])
    if not (first and second and edits.may_fuse(x) and _is_usual(block)) or "group_norm_wrapper" in transformer_options:
        return NotImplemented
    h = norm_silu(first[0], x)
    for layer in first[2:]:
        h = layer(h)
    h = norm_silu(second[0], h, parts["emb_layers"](emb).type(h.dtype))
    for layer in second[2:-1]:
        h = layer(h)
    return _residual(second[-1], h, parts["skip_connection"], x)


def _vae_block(block: Any, stock: Any, x: Tensor, temb: Tensor | None) -> Any:
    if not (edits.may_fuse(x) and _activates_with_silu(block, stock)):
        return NotImplemented
    h = block.conv1(norm_silu(block.norm1, x))
    h = block.dropout(norm_silu(block.norm2, h, None if temb is None else block.temb_proj(functional.silu(temb))))
    shortcut = None
    if block.in_channels != block.out_channels:
        shortcut = block.conv_shortcut if block.use_conv_shortcut else block.nin_shortcut
    return _residual(block.conv2, h, shortcut, x)


def _residual(conv: Any, h: Tensor, shortcut: Any, x: Tensor) -> Tensor:
    """shortcut(x) + conv(h). To fuse the add, the shortcut has to run first, which a hook could tell."""
    if shortcut is None:
        return epilogues.run(conv, h, epilogues.add_to, x)
    if torch_compat.is_unwatched(conv) and torch_compat.is_unwatched(shortcut):
        return epilogues.run(conv, h, epilogues.add_to, shortcut(x))
    h = conv(h)
    return shortcut(x) + h


def _is_usual(block: Any) -> bool:
    return not any(map(block.__dict__.get, _VARIANTS))


def _norm_silu_and_rest(sequence: Any) -> tuple[Any, ...]:
    """Its layers, if they are that."""
    if not edits.is_plain(sequence, nn.Sequential):
        return ()
    steps = tuple(torch_compat.children(sequence).values())
    return steps if len(steps) > 2 and is_silu(steps[1]) else ()


def is_silu(layer: Any) -> bool:
    return edits.is_plain(layer, nn.SiLU) and known.is_torchs(functional.silu, "silu")


def _activates_with_silu(block: Any, stock: Any) -> bool:
    if VAE_FORMULAS[known.formula(stock) or ""] == "forks":
        return is_silu(block.swish)
    activation = stock.__globals__["nonlinearity"]  # A1111 switches this between two spellings of SiLU
    is_known = activation is functional.silu or known.formula(activation) == _X_SIGMOID_X
    return is_known and known.is_torchs(functional.silu, "silu")


def _fusions(block: Any) -> list[str]:
    name = "conv2" if VAE_RULE.is_on(block) else f"out_layers.{len(block.out_layers) - 1}"
    return [f"{name} + add"] if layers.has_engine(block.get_submodule(name)) else []


# Training replaces the ResBlock's `forward`, but calls its `_forward`.
UNET_RULE = edits.override(
    "UNet block",
    "ResBlock._forward",
    UNET_FORMULAS,
    _unet_block,
    lambda block, options: options.fuse and _is_usual(block),
    fusions=_fusions,
)
VAE_RULE = edits.override(
    "VAE block", "ResnetBlock.forward", VAE_FORMULAS, _vae_block, lambda _, options: options.fuse, fusions=_fusions
)
