"""What FastNorm knows of reForge, whose models are those of an older ComfyUI, in the package `ldm_patched`."""

from types import FunctionType
from typing import Any

from torch import Tensor, nn

from .. import known
from ..layer_calls import Globals, Unknown
from . import ldm
from .patch_options import WithOptions

RUNS_WRAPPERS = "patcher_extension:(get_all_wrappers|new_class_executor|__init__|execute)"
CASTS = r"cast_to|sync_stream|device_supports_non_blocking|is_device_\w+|is_intel_xpu"


class ReForge(WithOptions):
    hosts, packages = "reForge@3b56b268", ("ldm_patched",)
    modules = ldm.modules_in("ldm_patched.ldm") | {"layers": "ldm_patched.modules.ops"}
    models, layers = f"ldm_patched.ldm.{ldm.MODELS}", "ldm_patched.modules.ops:.*"
    unets = f"ldm_patched.ldm.{ldm.UNET}:UNetModel"
    unet_blocks = f"ldm_patched.ldm.({ldm.UNET}:ResBlock|{ldm.ATTENTION}:SpatialTransformer)"
    replayable = (
        f"ldm_patched.(ldm.{ldm.REPLAYABLE}|ldm.{ldm.UNET}:forward_timestep_embed"
        f"|ldm.{ldm.ATTENTION}:attention_(pytorch|xformers)|modules.({RUNS_WRAPPERS}|ops:cast_bias_weight"
        f"|model_management:(get_offload_stream|{CASTS})))"
    )
    called_as_it_is = ("optimized_attention", "optimized_attention_masked")
    rows = """
UNet block          1a5c2c44cf322493  unet:ResBlock._forward
upsampler           a2846e970e9ab6b9  unet:Upsample.forward
spatial transformer 26cfa904a099c2f0  attention:SpatialTransformer.forward
transformer steps   e989e5bae85e80d4  attention:BasicTransformerBlock.forward
attention           80d286809eeeca21  attention:CrossAttention.forward
feed-forward        d4e4d495cc35b14f  attention:FeedForward.forward
GEGLU               ec99854047d9684a  attention:GEGLU.forward
layer               17b4720c36e0a677  layers:Linear.forward
casting layer       1a223bbce84e4f2c  layers:Linear.forward_ldm_patched_cast_weights
casting layer       baa7de37c5439090  layers:Conv2d.forward_ldm_patched_cast_weights
casting layer       f9d7a547c3b4c481  layers:GroupNorm.forward_ldm_patched_cast_weights
casting layer       b7424cabde3e8240  layers:LayerNorm.forward_ldm_patched_cast_weights
"""

    def weight_getter(self, chain: known.Chain, forward: FunctionType, name: str) -> Any:
        """Follow the forward that all reForge's layers share, which may call a second method that casts the weights."""
        host, rest = Globals(forward), chain.inherited(forward)
        method = chain.rely_on(chain.cls, "forward_ldm_patched_cast_weights")
        casting = known.of("casting layer").get(known.digest(method))
        if casting is None or casting.name.partition(".")[0] != chain.kind.__name__:
            return Unknown(method)
        has_one_stream = chain.rely_on(host.ldm_patched.modules.model_management, "NUM_STREAMS") <= 1

        def read(layer: nn.Module, x: Tensor) -> Any:
            if layer.ldm_patched_cast_weights or layer.weight_function or layer.bias_function:
                return host.cast_bias_weight(layer, x)[:2] if has_one_stream and layer.weight is not None else None
            return rest(layer, x)

        return read

    def block_keywords(self, options: dict[str, Any], x: Tensor, index: int) -> dict[str, Any]:
        options["activations_shape"] = list(x.shape)
        return super().block_keywords(options, x, index)

    def attend(self, scope: dict[str, Any], attention: nn.Module, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return scope["optimized_attention"](q, k, v, attention.heads, attn_precision=attention.attn_precision)
