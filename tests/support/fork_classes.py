"""Layers that behave as the Forge family's do. test_forks.py imports this file under the forks' module names."""

from torch import nn
from torch.nn import functional

from support import models

_unet, _vae = (models.library("ldm", f"diffusionmodules.{file}") for file in ("openaimodel", "model"))


class GroupNorm(nn.GroupNorm):
    online_lora = 0

    def forward(self, x):
        weight = self.weight.to(x.device, x.dtype) + self.online_lora
        return functional.group_norm(x, self.num_groups, weight, self.bias.to(x.device, x.dtype), self.eps)


class ResBlock(_unet.ResBlock):
    def forward(self, x, emb, options=None):
        return self._forward(x, emb, options or {})

    def _forward(self, x, emb, options):
        if "group_norm_wrapper" in options:
            h = self.in_layers[1:](options["group_norm_wrapper"](self.in_layers[0], x, options))
        else:
            h = self.in_layers(x)
        return self.skip_connection(x) + self.out_layers(h + self.emb_layers(emb)[..., None, None])


class ResnetBlock(_vae.ResnetBlock):
    def forward(self, x, temb):
        h = self.conv1(self.swish(self.norm1(x))) + self.temb_proj(self.swish(temb))[..., None, None]
        return self.nin_shortcut(x) + self.conv2(self.swish(self.norm2(h)))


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
