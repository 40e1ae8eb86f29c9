"""Layers that behave as the Forge family's do. Tests import this file under the forks' module names."""

import contextlib
from types import SimpleNamespace

from torch import nn
from torch.nn import functional

from support import models

_unet = models.library("ldm", "diffusionmodules.openaimodel")


stream = SimpleNamespace(should_use_stream=lambda: False)


def get_weight_and_bias(layer, *place):
    weight, bias = (t.to(*place) if place and t is not None else t for t in (layer.weight, layer.bias))
    return weight + getattr(layer, "forge_online_loras", 0), bias


def weights_manual_cast(layer, x):
    return *get_weight_and_bias(layer, x.device, x.dtype), None


@contextlib.contextmanager
def main_stream_worker():
    yield


def _operands(layer, x):
    return weights_manual_cast(layer, x)[:2] if layer.parameters_manual_cast else get_weight_and_bias(layer)


class GroupNorm(nn.GroupNorm):
    parameters_manual_cast = True

    def forward(self, x):
        if not self.parameters_manual_cast:
            return super().forward(x)
        return functional.group_norm(x, self.num_groups, *_operands(self, x), self.eps)


class LayerNorm(nn.LayerNorm):
    def forward(self, x):
        if not self.parameters_manual_cast:
            return super().forward(x)
        return functional.layer_norm(x, self.normalized_shape, *_operands(self, x), self.eps)


class Conv2d(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, *_operands(self, x))


class Linear(nn.Module):
    def forward(self, x):
        return functional.linear(x, *_operands(self, x))


def enter_in_the_table(monkeypatch):
    for cls in (GroupNorm, LayerNorm, Conv2d, Linear):
        models.know(monkeypatch, "layer", cls.forward, "Forge", f"ForgeOperations.{cls.__name__}.forward")
    for function in (get_weight_and_bias, weights_manual_cast):
        models.know(monkeypatch, "weight lookup", function, "Forge")
    models.know(monkeypatch, "stream worker", main_stream_worker.__wrapped__, "Forge")
    models.know(monkeypatch, "UNet block", ResBlock._forward, "Forge")
    models.know(monkeypatch, "spatial transformer", SpatialTransformer.forward, "Forge")


class ResBlock(_unet.ResBlock):
    def forward(self, x, emb, options=None):
        return self._forward(x, emb, options or {})

    def _forward(self, x, emb, options):
        if "group_norm_wrapper" in options:
            h = self.in_layers[1:](options["group_norm_wrapper"](self.in_layers[0], x, options))
        else:
            h = self.in_layers(x)
        return self.skip_connection(x) + self.out_layers(h + self.emb_layers(emb)[..., None, None])


class SpatialTransformer(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.norm, self.proj_in, self.proj_out = nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1)
        self.transformer_blocks, self.use_linear = nn.ModuleList(blocks), False

    def forward(self, x, context, transformer_options):
        tokens = self.proj_in(self.norm(x)).flatten(2).movedim(1, 2)
        for transformer_options["block_index"], block in enumerate(self.transformer_blocks):
            tokens = block(tokens, context=context, transformer_options=transformer_options)
        return self.proj_out(tokens.movedim(2, 1).reshape(x.shape).contiguous()) + x


class IntegratedUNet2DConditionModel(nn.Sequential):
    pass


class UNetModel(nn.Sequential):
    pass


class ControlNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.GroupNorm(2, 4)
