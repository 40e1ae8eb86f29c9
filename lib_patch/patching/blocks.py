"""Fuse norm + SiLU, the time-embedding add and the residual add, in the UNet's ResBlock and the VAE's ResnetBlock.

Hosts and extensions edit blocks at any time, so every call checks that the block is still the one
that we know. If it is not, its stock code runs.
"""

import sys
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from . import classes, layers, patterns
from .forwards import is_eager, is_unwatched
from .norm import CLGroupNorm


class FusedResBlock(classes.Mixin):
    @classes.override
    def _forward(self, x: Tensor, emb: Tensor, *rest: Any) -> Tensor:  # training replaces `forward`, but calls this
        """Forge also passes its `transformer_options`, through which an extension may take over the norms."""
        if not self._can_fuse() or (rest and "group_norm_wrapper" in rest[0]):
            return super()._forward(x, emb, *rest)
        h = _run_fused(self.in_layers, x)
        *out_layers, last = self.out_layers
        h = _run_fused(out_layers, h, self.emb_layers(emb).type(h.dtype))
        return patterns.run(last, h, patterns.add_to, self.skip_connection(x))

    def _can_fuse(self) -> bool:
        return (
            is_eager()
            and not any(vars(self).get(variant) for variant in _RESBLOCK_VARIANTS)
            and classes.has_own_method(self._fastnorm_stock, "_forward")
            and _starts_with_norm_silu(self.in_layers)
            and _starts_with_norm_silu(self.out_layers)
        )


class FusedResnetBlock(classes.Mixin):
    @classes.override
    def forward(self, x: Tensor, temb: Tensor | None) -> Tensor:
        if not self._can_fuse():
            return super().forward(x, temb)
        h = self.conv1(self.norm1._norm_silu(x))
        add = None if temb is None else self.temb_proj(functional.silu(temb))
        h = self.dropout(self.norm2._norm_silu(h, add))
        if self.in_channels != self.out_channels:
            x = self.conv_shortcut(x) if self.use_conv_shortcut else self.nin_shortcut(x)
        return patterns.run(self.conv2, h, patterns.add_to, x)

    def _can_fuse(self) -> bool:
        return (
            is_eager()
            and self._activates_with_silu()
            and classes.has_own_method(self._fastnorm_stock, "forward")
            and _is_our_norm(self.norm1)
            and _is_our_norm(self.norm2)
        )

    def _activates_with_silu(self) -> bool:
        if "swish" in self._modules:  # the Forge family
            return _is_plain(self.swish, nn.SiLU)
        home = self._fastnorm_stock.__module__
        activation = sys.modules[home].nonlinearity  # A1111 switches this between two spellings of SiLU
        return activation is functional.silu or classes.is_original(activation, home, "nonlinearity")


MIXINS = {(classes.UNET, "ResBlock"): FusedResBlock, (classes.VAE, "ResnetBlock"): FusedResnetBlock}
_RESBLOCK_VARIANTS = ("updown", "use_scale_shift_norm", "skip_t_emb", "exchange_temb_dims")


def fusions(block: nn.Module) -> list[str]:
    """The residual add, as `graphs.fusions` would name it."""
    if isinstance(block, FusedResBlock):
        name = f"out_layers.{len(block.out_layers) - 1}"
    elif isinstance(block, FusedResnetBlock):
        name = "conv2"
    else:
        return []
    return [f"{name} + add"] if layers.is_ours(block.get_submodule(name)) and block._can_fuse() else []


def _run_fused(sequence: Any, x: Tensor, add: Tensor | None = None) -> Tensor:
    norm, _, *rest = sequence
    x = norm._norm_silu(x, add)
    for layer in rest:
        x = layer(x)
    return x


def _is_our_norm(layer: nn.Module) -> bool:
    return isinstance(layer, CLGroupNorm) and type(layer).forward is CLGroupNorm.forward and is_unwatched(layer)


def _is_plain(layer: nn.Module, cls: type) -> bool:
    return type(layer) is cls and classes.has_own_method(cls, "forward") and is_unwatched(layer)


def _starts_with_norm_silu(sequence: Any) -> bool:
    if not _is_plain(sequence, nn.Sequential) or len(sequence) < 3:
        return False
    norm, activation, *_ = sequence
    return _is_our_norm(norm) and _is_plain(activation, nn.SiLU)
