"""Every function that FastNorm knows. To add one, read it, then add its row: docs/extending.md shows how."""

import re
from typing import NamedTuple

from .models import ATTENTION, UNET, UTIL

_LDM = {"unet": UNET, "attention": ATTENTION, "util": UTIL}
_FORGE = {**dict.fromkeys(_LDM, "nn.unet"), "layers": "operations"}
_REFORGE = {**{part: f"ldm.{module}" for part, module in _LDM.items()}, "layers": "modules.ops"}
HOSTS: dict[str, tuple[str, str, dict[str, str]]] = {
    "ldm": ("cf1d67a6", "ldm.", _LDM),
    "sgm": ("45c443b3", "sgm.", _LDM),
    "A1111": ("1.10.1", "", {"attention": "modules.sd_hijack_optimizations", "unet": "modules.sd_hijack_unet"}),
    "Forge": ("dfdcbab6", "backend.", _FORGE),
    "Neo": ("January 2026", "backend.", _FORGE),
    "reForge": ("3b56b268", "ldm_patched.", _REFORGE),
    "Classic": ("1f95d717", "ldm_patched.", _REFORGE),
    "diffusers": ("0.27-0.43", "diffusers.models.", {"tokens": "transformers.transformer_2d"}),
}
"""The versions that were read, the package, and short names for modules. A row may give other versions, after @."""

_ROWS = """
UNet block          b337ea46e43f8f5e  unet:ResBlock._forward  ldm
UNet block          5aa0a0d0e40969fe  unet:ResBlock._forward  sgm
UNet block          4fd8dec2ef46f777  unet:ResBlock._forward  Forge Neo
UNet block          1a5c2c44cf322493  unet:ResBlock._forward  reForge
UNet block          4d8e83eed34edb29  unet:ResBlock._forward  Classic
diffusers block     23341ea614ffe121  resnet:ResnetBlock2D.forward  diffusers@0.27-0.32
diffusers block     15851d2b6fe2eafe  resnet:ResnetBlock2D.forward  diffusers@0.33-0.36
diffusers block     90f2ae454ba16725  resnet:ResnetBlock2D.forward  diffusers@0.37-0.43
diffusers attention 567871ed06081b7f  attention_processor:Attention.forward  diffusers@0.27-0.28
diffusers attention 1f7444cfc84efe44  attention_processor:Attention.forward  diffusers@0.29-0.31
diffusers attention 5ce89f39d051a766  attention_processor:Attention.forward  diffusers@0.32-0.43
diffusers processor 8a4795ba7a0a84b6  attention_processor:AttnProcessor2_0.__call__  diffusers@0.27-0.29
diffusers processor 445e5bb4cf13b854  attention_processor:AttnProcessor2_0.__call__  diffusers@0.30-0.43
upsampler           bfec3e8d6924a5dd  unet:Upsample.forward  ldm
upsampler           05cfcd93a92b552a  unet:Upsample.forward  sgm
upsampler           4c98bdfb42176755  unet:Upsample.forward  Forge Neo
upsampler           a2846e970e9ab6b9  unet:Upsample.forward  reForge Classic
diffusers upsampler 24a7b9f90d097f14  upsampling:Upsample2D.forward  diffusers@0.27-0.30
diffusers upsampler 8d326fb4c661a5ec  upsampling:Upsample2D.forward  diffusers@0.31-0.31
diffusers upsampler 7bc04856df04fb57  upsampling:Upsample2D.forward  diffusers@0.32-0.42
diffusers upsampler c1f11aed76c565c3  upsampling:Upsample2D.forward  diffusers@0.43-0.43
spatial transformer 33a48e98e973bde5  attention:SpatialTransformer.forward  ldm
spatial transformer 3e9bc38ab3c97224  attention:SpatialTransformer.forward  sgm
spatial transformer 1eb98177ba0903e5  attention:SpatialTransformer.forward  Forge Neo Classic
spatial transformer 26cfa904a099c2f0  attention:SpatialTransformer.forward  reForge
diffusers output    f29dffea968b61b6  tokens:Transformer2DModel._get_output_for_continuous_inputs  diffusers@0.28-0.43
transformer block   0b490d4ed9128822  attention:BasicTransformerBlock.forward  ldm
transformer block   6fcfdb55a6356954  attention:BasicTransformerBlock.forward  sgm
transformer block   66ce249501436d8a  attention:BasicTransformerBlock.forward  Forge Neo
transformer block   e989e5bae85e80d4  attention:BasicTransformerBlock.forward  reForge
transformer block   6ec702e8dd9c5c6e  attention:BasicTransformerBlock.forward  Classic
transformer steps   075e11af90424c86  attention:BasicTransformerBlock._forward  ldm
transformer steps   784036b589b4e036  attention:BasicTransformerBlock._forward  sgm
transformer steps   30ed907ee487d251  attention:BasicTransformerBlock._forward  Forge Neo
transformer steps   61b0373f7ea4c75e  attention:BasicTransformerBlock._forward  Classic
checkpoint          55dadd9443ccf903  util:checkpoint  ldm sgm Classic
checkpoint          61ba7d33fe84bf21  util:checkpoint  Forge Neo
attention           cf321cbb63037ced  attention:scaled_dot_product_attention_forward  A1111
attention           4dab1f478148e5fe  attention:CrossAttention.forward  Forge Neo
attention           80d286809eeeca21  attention:CrossAttention.forward  reForge
attention           97358e85e915122f  attention:CrossAttention.forward  Classic
other attention     cd61bb0be3800f44  attention:xformers_attention_forward  A1111
other attention     0ea0da2d969a0ac4  attention:split_cross_attention_forward  A1111
feed-forward        d4e4d495cc35b14f  attention:FeedForward.forward  ldm sgm Forge Neo reForge Classic
GEGLU               ec99854047d9684a  attention:GEGLU.forward  ldm sgm reForge Classic
GEGLU               eda11c6be7df40d0  attention:GEGLU.forward  Forge Neo
diffusers GEGLU     4c68de9659397534  activations:GEGLU.forward  diffusers@0.27-0.27
diffusers GEGLU     d9c5783e75ff59e2  activations:GEGLU.forward  diffusers@0.28-0.43
diffusers GELU      8c65f5fc8805a84a  activations:GEGLU.gelu  diffusers@0.27-0.31
diffusers GELU      9526f9e80642fa47  activations:GEGLU.gelu  diffusers@0.32-0.42
diffusers GELU      bec66476b526f389  activations:GEGLU.gelu  diffusers@0.43-0.43
same as it wraps    eaf9ef86d508bcba  unet:spatial_transformer_forward  A1111
same as it wraps    ac901b3fbb543820  unet:<lambda>  A1111
layer               22686ac32540c199  util:GroupNorm32.forward  ldm sgm
layer               66ee314ac0e684ae  networks:network_Linear_forward  A1111
layer               bdded79e3fd628ef  networks:network_Conv2d_forward  A1111
layer               26b8879abff44c77  networks:network_GroupNorm_forward  A1111
layer               b3098e66cd909b89  networks:network_LayerNorm_forward  A1111
layer               16f0e5828297bacd  modules.devices:manual_cast_forward.forward_wrapper  A1111
layer               18743fa5c0eca576  layers:ForgeOperations.Linear.forward  Forge Neo
layer               1aac98f68264838f  layers:ForgeOperations.Conv2d.forward  Forge Neo
layer               47214fce929ba0da  layers:ForgeOperations.GroupNorm.forward  Forge Neo
layer               1c1ed02eb7395d65  layers:ForgeOperations.LayerNorm.forward  Forge Neo
layer               17b4720c36e0a677  layers:Linear.forward  reForge
layer               9388c69949cfaa21  layers:Linear.forward  Classic
casting layer       1a223bbce84e4f2c  layers:Linear.forward_ldm_patched_cast_weights  reForge
casting layer       baa7de37c5439090  layers:Conv2d.forward_ldm_patched_cast_weights  reForge
casting layer       f9d7a547c3b4c481  layers:GroupNorm.forward_ldm_patched_cast_weights  reForge
casting layer       b7424cabde3e8240  layers:LayerNorm.forward_ldm_patched_cast_weights  reForge
casting layer       927f27eca7bc0645  layers:Linear.forward_ldm_patched_cast_weights  Classic
casting layer       5cc20a5a8126cf18  layers:Conv2d.forward_ldm_patched_cast_weights  Classic
casting layer       dced8b208591aa63  layers:GroupNorm.forward_ldm_patched_cast_weights  Classic
casting layer       9d9a728413b71acc  layers:LayerNorm.forward_ldm_patched_cast_weights  Classic
weight lookup       01d8b4da4b78b3c7  layers:get_weight_and_bias  Forge Neo
weight lookup       2e5975439dfc38c0  layers:weights_manual_cast  Forge Neo
stream worker       8d70bbb7a1fb40bd  layers:main_stream_worker  Forge Neo
stream worker       89321cc3ba6edb93  layers:main_stream_worker  Neo@later
stream worker       e17b6d5e4f2429a7  layers:main_stream_worker  Classic
"""


class Known(NamedTuple):
    host: str
    """The first that has this code. Rules tell the versions of a function apart by it."""
    name: str
    places: tuple[tuple[str, str, str], ...]
    """Each host that has this code, its versions, and the module."""


def _place(word: str, part: str) -> tuple[str, str, str]:
    host, _, versions = word.partition("@")
    usual, package, modules = HOSTS[host]
    return host, versions or usual, package + modules.get(part, part)


TABLE: dict[str, dict[str | None, Known]] = {}
for _role, _digest, _part, _name, _hosts in re.findall(r"(.+?) +(\w{16})  (\S+):(\S+)  (.+)", _ROWS):
    _places = tuple(_place(word, _part) for word in _hosts.split())
    TABLE.setdefault(_role, {})[_digest] = Known(_places[0][0], _name, _places)
of = TABLE.__getitem__
"""The functions that play a role, by formula."""
