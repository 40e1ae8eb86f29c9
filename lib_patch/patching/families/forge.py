"""What FastNorm knows of Forge and of its fork Neo, and a rule that speeds up their attention on a CPU."""

from types import FunctionType
from typing import Any

from torch import Tensor, float32, nn
from torch.nn import GroupNorm, LayerNorm, functional

from ...runtime import torch_compat
from .. import edits, known
from ..layer_calls import Globals, Unknown
from . import ldm
from .patch_options import WithOptions


class Forge(WithOptions):
    hosts, packages = "Forge@dfdcbab6 Neo@2026-01", ("backend",)
    modules = dict.fromkeys(("unet", "attention", "util"), "backend.nn.unet") | {"layers": "backend.operations"}
    modules |= {"chunks": "backend.misc.sub_quadratic_attention"}
    models, layers = "backend.nn.(unet:IntegratedUNet2DConditionModel|vae:(En|De)coder)", "backend.operations:.*"
    unets, unet_blocks = "backend.nn.unet:IntegratedUNet2DConditionModel", "backend.nn.unet:TimestepEmbedSequential"
    replayable = (
        f"backend.(nn.unet:{ldm.UNET_FUNCTIONS}|attention:attention_(pytorch|xformers)|stream:should_use_stream)"
    )
    called_as_it_is = ("attention_function",)
    rows = """
UNet block          4fd8dec2ef46f777  unet:ResBlock._forward
upsampler           4c98bdfb42176755  unet:Upsample.forward
spatial transformer 1eb98177ba0903e5  attention:SpatialTransformer.forward
transformer block   66ce249501436d8a  attention:BasicTransformerBlock.forward
transformer steps   30ed907ee487d251  attention:BasicTransformerBlock._forward
checkpoint          61ba7d33fe84bf21  util:checkpoint
attention           4dab1f478148e5fe  attention:CrossAttention.forward
slow attention      bc9ffefb2b732cb0  backend.attention:attention_sub_quad  Forge@dfdcbab6
slow attention      c8cfa1c8b8c76191  chunks:efficient_dot_product_attention  Forge@dfdcbab6
slow attention      c2feb4ed9ab6bcce  backend.attention:attention_basic  Neo@2026-01
feed-forward        d4e4d495cc35b14f  attention:FeedForward.forward
GEGLU               eda11c6be7df40d0  attention:GEGLU.forward
layer               18743fa5c0eca576  layers:ForgeOperations.Linear.forward
layer               1aac98f68264838f  layers:ForgeOperations.Conv2d.forward
layer               47214fce929ba0da  layers:ForgeOperations.GroupNorm.forward
layer               1c1ed02eb7395d65  layers:ForgeOperations.LayerNorm.forward
weight lookup       01d8b4da4b78b3c7  layers:get_weight_and_bias
weight lookup       2e5975439dfc38c0  layers:weights_manual_cast
stream worker       8d70bbb7a1fb40bd  layers:main_stream_worker
stream worker       89321cc3ba6edb93  layers:main_stream_worker  Neo@later
"""

    def weight_getter(self, chain: known.Chain, forward: FunctionType, name: str) -> Any:
        """Follow Forge's layers, which cast, fetch offloaded weights and add online LoRAs.

        The getter declines when Forge fetches weights on a second stream.
        """
        if name != f"ForgeOperations.{chain.kind.__name__}.forward":
            return Unknown(forward)
        host, own = Globals(forward), torch_compat.weight_and_bias
        rest = chain.inherited(forward) if chain.kind in (GroupNorm, LayerNorm) else None
        lookups = [chain.rely_on(host, name) for name in ("get_weight_and_bias", "weights_manual_cast")]
        knows_lookups = all(known.digest(lookup) in known.of("weight lookup") for lookup in lookups)
        worker = getattr(chain.rely_on(host, "main_stream_worker"), "__wrapped__", None)
        knows_worker = known.digest(worker) in known.of("stream worker")

        def read(layer: nn.Module, x: Tensor) -> Any:
            is_plain = knows_lookups and torch_compat.lacks(layer, "scale_weight", "forge_online_loras")
            if not layer.parameters_manual_cast:
                return rest(layer, x) if rest else own(layer) if is_plain else host.get_weight_and_bias(layer)
            if not knows_worker or host.stream.should_use_stream():
                return None
            if is_plain and x.is_cuda:
                return [t if t is None else t.to(x.device, x.dtype, non_blocking=True) for t in own(layer)]
            return host.weights_manual_cast(layer, x)[:2]

        return read

    def attend(self, scope: dict[str, Any], attention: nn.Module, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return scope["attention_function"](q, k, v, attention.heads, None)


def _attention(
    module: Any,
    _: object,
    x: Tensor,
    context: Tensor | None = None,
    value: Tensor | None = None,
    mask: Tensor | None = None,
    *rest: object,
    **options: object,
) -> Any:
    """Replace Forge's default attention on a CPU, which takes many calls, by torch's single call.

    That call is faster, and `rules.widening` can run it with FastNorm's kernel.
    """
    if mask is not None or not (edits.may_fuse(x) and x.is_cpu and x.dtype is float32 and x.dim() == 3):
        return NotImplemented
    context = x if context is None else context
    projected = module.to_q(x), module.to_k(context), module.to_v(context if value is None else value)
    q, k, v = (t.reshape(len(x), -1, module.heads, t.shape[-1] // module.heads).transpose(1, 2) for t in projected)
    return module.to_out(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def _is_slow(forward: Any) -> bool:
    entry = known.of("attention").get(known.verified_digest(forward))
    if not (entry and isinstance(entry.family, Forge)):
        return False
    function = known.globals_of(forward)["attention_function"]
    inner = getattr(function, "__globals__", {}).get("efficient_dot_product_attention", function)
    return all(known.verified_digest(each) in known.of("slow attention") for each in (function, inner))


def _applies(module: nn.Module, options: edits.Options) -> bool:
    cls = edits.stock_class(module)
    return options.on_cpu and options.fuse and options.kernels and _is_slow(vars(cls).get("forward"))


edits.Override("Forge's attention", applies=_applies, method="forward", run=_attention, is_known=_is_slow)
