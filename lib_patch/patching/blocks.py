"""Fuse norm + SiLU, and the time-embedding add, in the UNet's ResBlock and the VAE's ResnetBlock.

Hosts and extensions edit blocks at any time, so every call checks that the block is still the one
that we know. If it is not, its stock code runs.
"""

import sys
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules import module as torch_module

from ..ops import backends
from . import classes
from .norm import CLGroupNorm


class FusedResBlock(classes.Mixin):
    @classes.override
    def _forward(self, x: Tensor, emb: Tensor) -> Tensor:  # training replaces `forward`, but calls this
        if not self._can_fuse():
            return super()._forward(x, emb)
        h = _run_fused(self.in_layers, x)
        h = _run_fused(self.out_layers, h, self.emb_layers(emb).type(h.dtype))
        return self.skip_connection(x) + h

    def _can_fuse(self) -> bool:
        return (
            _is_eager()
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
        h = self.conv2(self.dropout(self.norm2._norm_silu(h, add)))
        if self.in_channels != self.out_channels:
            x = self.conv_shortcut(x) if self.use_conv_shortcut else self.nin_shortcut(x)
        return x + h

    def _can_fuse(self) -> bool:
        if not _is_eager():
            return False
        home = self._fastnorm_stock.__module__
        activation = sys.modules[home].nonlinearity  # A1111 switches this between two spellings of SiLU
        return (
            (activation is functional.silu or classes.is_original(activation, home, "nonlinearity"))
            and classes.has_own_method(self._fastnorm_stock, "forward")
            and _is_our_norm(self.norm1)
            and _is_our_norm(self.norm2)
        )


MIXINS = {(classes.UNET, "ResBlock"): FusedResBlock, (classes.VAE, "ResnetBlock"): FusedResnetBlock}
_RESBLOCK_VARIANTS = ("updown", "use_scale_shift_norm", "skip_t_emb", "exchange_temb_dims")


def _run_fused(layers: Any, x: Tensor, add: Tensor | None = None) -> Tensor:
    norm, _, *rest = layers
    x = norm._norm_silu(x, add)
    for layer in rest:
        x = layer(x)
    return x


def _is_eager() -> bool:
    """No tracer is recording, and no hook watches every module."""
    return not (backends.is_tracing() or torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def _is_unwatched(layer: nn.Module) -> bool:
    """Fusing skips this layer's call, which nobody must be waiting for."""
    hooked = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks
    return not hooked and "forward" not in vars(layer)


def _is_our_norm(layer: nn.Module) -> bool:
    return isinstance(layer, CLGroupNorm) and type(layer).forward is CLGroupNorm.forward and _is_unwatched(layer)


def _is_plain(layer: nn.Module, cls: type) -> bool:
    return type(layer) is cls and classes.has_own_method(cls, "forward") and _is_unwatched(layer)


def _starts_with_norm_silu(layers: Any) -> bool:
    if not _is_plain(layers, nn.Sequential) or len(layers) < 2:
        return False
    norm, activation, *_ = layers
    return _is_our_norm(norm) and _is_plain(activation, nn.SiLU)
