"""Every function that FastNorm knows. To add one, read it, then add its row: docs/extending.md shows how."""

import re
from typing import NamedTuple

from .models import ATTENTION, UNET, UTIL, VAE

_LDM = {"unet": UNET, "attention": ATTENTION, "util": UTIL, "vae": VAE}
_FORGE = {**dict.fromkeys(_LDM, "nn.unet"), "vae": "nn.vae", "layers": "operations", "kernels": "attention"}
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
VAE block           0ee86772eec65933  vae:ResnetBlock.forward  ldm sgm
VAE block           ba5f0e0e8bdc5516  vae:ResnetBlock.forward  Forge Neo reForge Classic
diffusers block     23341ea614ffe121  resnet:ResnetBlock2D.forward  diffusers@0.27-0.32
diffusers block     15851d2b6fe2eafe  resnet:ResnetBlock2D.forward  diffusers@0.33-0.36
diffusers block     90f2ae454ba16725  resnet:ResnetBlock2D.forward  diffusers@0.37-0.43
SiLU                0f442ffe91cc9a1c  vae:nonlinearity  ldm sgm Forge Neo reForge Classic
VAE decoder         7748fa768bcfb91d  vae:Decoder.forward  ldm
VAE decoder         4647ad0460efca58  vae:Decoder.forward  sgm Classic
VAE decoder         b7391b94e944456b  vae:Decoder.forward  Forge reForge
VAE decoder         361779e524a0976f  vae:Decoder.forward  Neo
VAE encoder         7d563cb19b9f3015  vae:Encoder.forward  ldm sgm
VAE encoder         ed42df091dac20ad  vae:Encoder.forward  Forge Neo reForge Classic
downsampler         c5c46459af322933  vae:Downsample.forward  ldm sgm Forge Neo Classic
downsampler         c8888686d3aafed5  vae:Downsample.forward  Neo@later
downsampler         58356502e7d23598  vae:Downsample.forward  reForge
VAE attention       54c21a2d9acbf558  vae:AttnBlock.forward  ldm
VAE attention       0df67c3b02fa0951  vae:AttnBlock.forward  sgm
VAE attention       eeb71ad248aadd57  vae:AttnBlock.forward  Forge Neo
VAE attention       dc4d75a0dcad7056  vae:AttnBlock.forward  Neo@later
VAE attention       f2672d0665323a26  vae:AttnBlock.forward  reForge Classic
VAE attention       0c727a17703928e7  vae:MemoryEfficientAttnBlock.forward  ldm
VAE attention       09e7ce40f039b3e4  attention:cross_attention_attnblock_forward  A1111
VAE attention       b7b1e1165442304b  attention:xformers_attnblock_forward  A1111
VAE attention       2d1846fa2701b8eb  attention:sdp_attnblock_forward  A1111
VAE attention       163b992dfe393887  attention:sdp_no_mem_attnblock_forward  A1111
VAE attention       b1f7ad388ea8466d  attention:sub_quad_attnblock_forward  A1111
VAE attention core  c2723f2f4f3d931c  vae:AttnBlock.attention  sgm
VAE attention core  ab0c7f6601b82e7e  vae:MemoryEfficientAttnBlock.attention  sgm
VAE attention core  e4b6655a1dc607a6  kernels:normal_attention_single_head_spatial  Forge
VAE attention core  3f8ffeacb8025937  kernels:normal_attention_single_head_spatial  Neo
VAE attention core  2061555b0ed2a2d1  vae:normal_attention  reForge
VAE attention core  1af904536bd93ac7  vae:normal_attention  Classic
VAE attention core  00b0b73c0c0f4479  kernels:xformers_attention_single_head_spatial  Forge
VAE attention core  ba3438e64d4b4f82  kernels:xformers_attention_single_head_spatial  Neo
VAE attention core  23c1c06da7bc2d84  vae:xformers_attention  reForge
VAE attention core  39e0b6449ec387fd  vae:xformers_attention  Classic
VAE attention core  838fdd39a4e3f65b  kernels:pytorch_attention_single_head_spatial  Forge
VAE attention core  678679224b3652be  kernels:pytorch_attention_single_head_spatial  Neo
VAE attention core  c92fbd03a034424e  vae:pytorch_attention  reForge
VAE attention core  b1fb0a9314a14a04  vae:pytorch_attention  Classic
VAE attention core  fb575c4b4b17d48f  kernels:normal_attention_vae  Neo@later
VAE attention core  eccc05f249da8e36  kernels:xformers_attention_vae  Neo@later
VAE attention core  a6fe6a9c103740aa  kernels:pytorch_attention_vae  Neo@later
VAE attention core  6b57bb0173f00133  kernels:pytorch_attention_vae  Neo@later
diffusers encoder   a607f8573f050852  autoencoders.vae:Encoder.forward  diffusers@0.27-0.31
diffusers encoder   91bf5caf1ffd977c  autoencoders.vae:Encoder.forward  diffusers@0.32-0.32
diffusers encoder   26d2946b2563eb05  autoencoders.vae:Encoder.forward  diffusers@0.33-0.43
diffusers decoder   a2220004c13c2e14  autoencoders.vae:Decoder.forward  diffusers@0.27-0.31
diffusers decoder   664b2c01b1ef9898  autoencoders.vae:Decoder.forward  diffusers@0.32-0.32
diffusers decoder   a273f668f19c37e1  autoencoders.vae:Decoder.forward  diffusers@0.33-0.35
diffusers decoder   793c45494cd0690c  autoencoders.vae:Decoder.forward  diffusers@0.36-0.43
diffusers middle    1a66a2eed55404ff  unets.unet_2d_blocks:UNetMidBlock2D.forward  diffusers@0.27-0.31
diffusers middle    87bcb06c5a3fe3c7  unets.unet_2d_blocks:UNetMidBlock2D.forward  diffusers@0.32-0.32
diffusers middle    e15ceb609f81ea37  unets.unet_2d_blocks:UNetMidBlock2D.forward  diffusers@0.33-0.43
diffusers level     8c2d7c27ba500498  unets.unet_2d_blocks:UpDecoderBlock2D.forward  diffusers@0.27-0.43
diffusers level     e0e16b3983f9f83f  unets.unet_2d_blocks:DownEncoderBlock2D.forward  diffusers@0.27-0.43
downsampler         bfe99a9e978c5c8d  downsampling:Downsample2D.forward  diffusers@0.27-0.43
diffusers attention 567871ed06081b7f  attention_processor:Attention.forward  diffusers@0.27-0.28
diffusers attention 1f7444cfc84efe44  attention_processor:Attention.forward  diffusers@0.29-0.31
diffusers attention 5ce89f39d051a766  attention_processor:Attention.forward  diffusers@0.32-0.43
diffusers processor 8a4795ba7a0a84b6  attention_processor:AttnProcessor2_0.__call__  diffusers@0.27-0.29
diffusers processor 445e5bb4cf13b854  attention_processor:AttnProcessor2_0.__call__  diffusers@0.30-0.43
upsampler           bfec3e8d6924a5dd  unet:Upsample.forward  ldm
upsampler           05cfcd93a92b552a  unet:Upsample.forward  sgm
upsampler           4c98bdfb42176755  unet:Upsample.forward  Forge Neo
upsampler           a2846e970e9ab6b9  unet:Upsample.forward  reForge Classic
upsampler           a87f6bc2f3fb5ce5  vae:Upsample.forward  ldm sgm
upsampler           e6fbd8a8347a2f30  vae:Upsample.forward  Forge Neo
upsampler           b2aa3a05d280186e  vae:Upsample.forward  Neo@later
upsampler           e068b114c7ed64f9  vae:Upsample.forward  reForge
upsampler           04a8ff014cbc4501  vae:Upsample.forward  Classic
interpolation       5a6b32c56a64b663  vae:interpolate_up  reForge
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
