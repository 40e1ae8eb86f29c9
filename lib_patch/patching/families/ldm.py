"""What FastNorm knows of ldm and sgm, which are Stability's own code for SD1 and SD2, and for SDXL.

The forks and ComfyUI descend from ldm, so their families reuse the module names that are defined here.
"""

from types import FunctionType
from typing import Any

from torch import Tensor
from torch.nn import GroupNorm

from .. import known
from ..layer_calls import Unknown

LIBRARIES = ("ldm", "sgm")
UNET, VAE = "modules.diffusionmodules.openaimodel", "modules.diffusionmodules.model"
UTIL, ATTENTION = "modules.diffusionmodules.util", "modules.attention"
MODELS = f"({UNET}:UNetModel|{VAE}:(En|De)coder)"
UNET_FUNCTIONS = "(_?forward|timestep_embedding|apply_control|checkpoint|default|exists)"
REPLAYABLE = f"({UNET}|{UTIL}|{ATTENTION}|util):{UNET_FUNCTIONS}"
BUILDERS: dict[str, dict[str, tuple[str, ...]]] = {
    "unet": {UTIL: ("normalization", "GroupNorm32"), UNET: ("normalization", "ResBlock"), ATTENTION: ("Normalize",)},
    "vae": {VAE: ("Normalize",)},
}
"""For each model, this lists by module the functions and classes that construct a norm or a block to fuse."""


def modules_in(package: str) -> dict[str, str]:
    """Return a family's `modules` for a copy of ldm that lives in the given package."""
    return {"unet": f"{package}.{UNET}", "attention": f"{package}.{ATTENTION}", "util": f"{package}.{UTIL}"}


def is_from_a_library(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in LIBRARIES


def without_upcast(norm: GroupNorm, x: Tensor) -> Tensor:
    """Stand in for GroupNorm32's forward in half mode. --upcast-sampling may have turned the weights to float32."""
    return GroupNorm.forward(norm, x.to(norm.weight.dtype)).to(x.dtype)


class Ldm(known.Family):
    hosts, packages, modules = "ldm@cf1d67a6", LIBRARIES, modules_in("ldm")
    models, layers, token_blocks = f"(ldm|sgm).{MODELS}", ".*:GroupNorm32", ".*:BasicTransformerBlock"
    unets, unet_blocks = f"(ldm|sgm).{UNET}:UNetModel", f"(ldm|sgm).{UNET}:TimestepEmbedSequential"
    replayable = f"(ldm|sgm).{REPLAYABLE}"
    rows = """
UNet block          b337ea46e43f8f5e  unet:ResBlock._forward
upsampler           bfec3e8d6924a5dd  unet:Upsample.forward
spatial transformer 33a48e98e973bde5  attention:SpatialTransformer.forward
transformer block   0b490d4ed9128822  attention:BasicTransformerBlock.forward
transformer steps   075e11af90424c86  attention:BasicTransformerBlock._forward
checkpoint          55dadd9443ccf903  util:checkpoint
feed-forward        d4e4d495cc35b14f  attention:FeedForward.forward
GEGLU               ec99854047d9684a  attention:GEGLU.forward
layer               22686ac32540c199  util:GroupNorm32.forward
"""

    def weight_getter(self, chain: known.Chain, forward: FunctionType, name: str) -> Any:
        """Skip GroupNorm32's copies to float32, which FastNorm's kernel does not need."""
        return chain.follow(GroupNorm, "forward") if chain.cls.__base__ is GroupNorm else Unknown(forward)


class Sgm(known.Family):
    hosts, modules = "sgm@45c443b3", modules_in("sgm")
    attention_keywords = {"additional_tokens": None, "n_times_crossframe_attn_in_self": 0}, {"additional_tokens": None}
    rows = """
UNet block          5aa0a0d0e40969fe  unet:ResBlock._forward
upsampler           05cfcd93a92b552a  unet:Upsample.forward
spatial transformer 3e9bc38ab3c97224  attention:SpatialTransformer.forward
transformer block   6fcfdb55a6356954  attention:BasicTransformerBlock.forward
transformer steps   784036b589b4e036  attention:BasicTransformerBlock._forward
checkpoint          55dadd9443ccf903  util:checkpoint
feed-forward        d4e4d495cc35b14f  attention:FeedForward.forward
GEGLU               ec99854047d9684a  attention:GEGLU.forward
layer               22686ac32540c199  util:GroupNorm32.forward
"""


known.vouch(without_upcast, "22686ac32540c199")
