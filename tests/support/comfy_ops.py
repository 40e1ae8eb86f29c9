"""Layers that behave as ComfyUI's do. Tests import this file under the name comfy.ops."""

from torch import nn
from torch.nn import functional

from support import models

loans = []
"""The layers whose paged weights are pinned."""


def run_every_op():
    pass


def cast_bias_weight(layer, x=None, dtype=None, device=None, bias_dtype=None, offloadable=False):
    """A paged layer's `_v` holds its weight and bias, and whether there are pages left for them."""
    if hasattr(layer, "_v"):
        weight, bias, fits = layer._v
        loans.append(layer)
        return weight, bias, (None, weight.device if fits else None, None)
    weight, bias = layer.weight.to(x.dtype), layer.bias.to(x.dtype)
    for function in layer.weight_function:
        weight = function(weight)
    return (weight, bias, None)[: 2 + offloadable]


def uncast_bias_weight(layer, weight, bias, loan):
    if loan:
        loans.remove(layer)


class _Casts:
    comfy_cast_weights, weight_function, bias_function = False, (), ()

    def forward(self, x):
        run_every_op()
        casts = self.comfy_cast_weights or self.weight_function
        return self.forward_comfy_cast_weights(x) if casts else super().forward(x)

    def forward_comfy_cast_weights(self, x):
        weight, bias, loan = cast_bias_weight(self, x, offloadable=True)
        y = functional.group_norm(x, self.num_groups, weight, bias, self.eps)
        uncast_bias_weight(self, weight, bias, loan)
        return y


class GroupNorm(_Casts, nn.GroupNorm):
    pass


def enter_in_the_table(monkeypatch):
    models.know(monkeypatch, "layer", GroupNorm.forward, "ComfyUI")
    models.know(monkeypatch, "casting layer", GroupNorm.forward_comfy_cast_weights, "ComfyUI", "GroupNorm.")
    models.know(monkeypatch, "weight lookup", cast_bias_weight, "ComfyUI")
