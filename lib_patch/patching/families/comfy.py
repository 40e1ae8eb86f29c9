"""What FastNorm knows of ComfyUI's UNet and ControlNet, and a rule that speeds up their attention on a CPU.

reForge has an older copy of this code, so this family extends reForge's.
"""

from collections.abc import Container, Iterable
from itertools import chain
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.nn import GroupNorm, Parameter

from ...runtime import torch_compat
from .. import edits, filters, known
from ..layer_calls import Globals, Unknown
from . import ldm
from .reforge import CASTS, RUNS_WRAPPERS, ReForge


class ComfyUI(ReForge):
    hosts, packages = "ComfyUI@0.19.3 ComfyUI@later", ("comfy",)
    modules = ldm.modules_in("comfy.ldm") | {"layers": "comfy.ops"}
    models, layers = f"comfy.(ldm.{ldm.UNET}:UNetModel|cldm.cldm:ControlNet)", "comfy.ops:.*"
    unets = f"comfy.ldm.{ldm.UNET}:UNetModel"
    unet_blocks = f"comfy.ldm.({ldm.UNET}:ResBlock|{ldm.ATTENTION}:SpatialTransformer)"
    replayable = (
        f"comfy.(ldm.{ldm.REPLAYABLE}|ldm.{ldm.UNET}:forward_timestep_embed"
        f"|ldm.{ldm.ATTENTION}:(wrapper|attention_(pytorch|xformers)|_reshape_qkv_to_heads)"
        "|ops:(run_every_op|scaled_dot_product_attention|(un)?cast_bias_weight)"
        f"|model_management:(throw_exception_if_processing_interrupted|{CASTS})|{RUNS_WRAPPERS})"
    )
    rows = """
UNet block          1a5c2c44cf322493  unet:ResBlock._forward
upsampler           a2846e970e9ab6b9  unet:Upsample.forward
spatial transformer 26cfa904a099c2f0  attention:SpatialTransformer.forward
transformer steps   4e8ecabead1d3605  attention:BasicTransformerBlock.forward
attention           cca0d65a787a9899  attention:CrossAttention.forward  ComfyUI@0.19.3
attention           f3b150d1239d8ac2  attention:CrossAttention.forward  ComfyUI@later
feed-forward        d4e4d495cc35b14f  attention:FeedForward.forward
GEGLU               ec99854047d9684a  attention:GEGLU.forward
layer               9cc9bf4b87f7b468  layers:Linear.forward
casting layer       28100ecc2a301fb8  layers:Linear.forward_comfy_cast_weights  ComfyUI@0.19.3
casting layer       28aa989fc6b41ca1  layers:Conv2d.forward_comfy_cast_weights  ComfyUI@0.19.3
casting layer       c450089c5738d0d2  layers:GroupNorm.forward_comfy_cast_weights  ComfyUI@0.19.3
casting layer       00d4c8d071d7c1ce  layers:LayerNorm.forward_comfy_cast_weights  ComfyUI@0.19.3
casting layer       0bcda5732c19e434  layers:Linear.forward_comfy_cast_weights  ComfyUI@later
casting layer       a938013b594fe980  layers:Conv2d.forward_comfy_cast_weights  ComfyUI@later
casting layer       333e9a54566938d2  layers:GroupNorm.forward_comfy_cast_weights  ComfyUI@later
casting layer       b60df1422e9827e1  layers:LayerNorm.forward_comfy_cast_weights  ComfyUI@later
weight lookup       d232f721d88ad97a  layers:cast_bias_weight  ComfyUI@0.19.3
weight lookup       b65cbbb20e57f47a  layers:cast_bias_weight  ComfyUI@later
"""

    def weight_getter(self, chain: known.Chain, forward: FunctionType, name: str) -> Any:
        """Follow the forward that all ComfyUI's layers share.

        That forward checks for Interrupt, and may call a second method that casts the weights.
        """
        host, rest = Globals(forward), chain.inherited(forward)
        method = chain.rely_on(chain.cls, "forward_comfy_cast_weights")
        casting = known.of("casting layer").get(known.digest(method))
        if casting is None or casting.name.partition(".")[0] != chain.kind.__name__:
            return Unknown(method)
        knows_lookup = known.digest(chain.rely_on(host, "cast_bias_weight")) in known.of("weight lookup")
        is_group_norm = chain.kind is GroupNorm

        def read(layer: nn.Module, x: Tensor) -> Any:
            if is_group_norm:  # each block begins with one, which is often enough
                host.run_every_op()
            has_functions = layer.weight_function or layer.bias_function
            if not (layer.comfy_cast_weights or has_functions):
                return rest(layer, x)
            weight = filters.peek(layer)
            if weight is None or "_v" in layer.__dict__:
                return None  # dynamic VRAM lends a weight only for the layer's call
            if knows_lookup and type(weight) is Parameter and not has_functions:
                device, dtype = x.device, x.dtype
                tensors = torch_compat.weight_and_bias(layer)
                return [t if t is None else t.to(device, non_blocking=x.is_cuda).to(dtype) for t in tensors]
            filters.give_back(layer)  # other code must get stock's layout
            return host.cast_bias_weight(layer, x)

        return read

    def patches(self, kwargs: dict[str, Any]) -> Iterable[Any]:
        for patch in super().patches(kwargs):
            yield patch[1] if isinstance(patch, tuple) else patch  # a class of layers, and the function that runs them
        wrappers = (kwargs.get("transformer_options") or {}).get("wrappers", {})
        yield from chain.from_iterable(wrappers.get("diffusion_model", {}).values())

    def can_attend(self, scope: dict[str, Any], attention: nn.Module, x: Tensor) -> bool:
        """Refuse an extension's attention function, which may read the `transformer_options` that `attend` omits."""
        function = scope["optimized_attention"]
        return known.is_own(function) and known.is_own(getattr(function, "__wrapped__", function))

    def attend(self, scope: dict[str, Any], attention: nn.Module, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Call ComfyUI's attention. In newer versions, a checkpoint may name the function that each layer prefers."""
        preferred = {"preferred_attention": attention.comfy_attention} if "ComfyAttention" in scope else {}
        function = scope["optimized_attention"]
        return function(q, k, v, attention.heads, attn_precision=attention.attn_precision, **preferred)


def _attention(
    module: Any,
    stock: FunctionType,
    x: Tensor,
    context: Tensor | None = None,
    value: Tensor | None = None,
    mask: Tensor | None = None,
    transformer_options: Container[str] | None = (),
) -> Any:
    """Replace ComfyUI's default attention on a CPU, which takes many calls, by its `attention_pytorch`.

    That function makes a single call to torch, which FastNorm's kernel can take over.
    """
    scope, preferred = known.globals_of(stock), getattr(getattr(module, "comfy_attention", None), "function", None)
    is_chosen = preferred or "optimized_attention_override" in (transformer_options or ())
    is_default = scope["optimized_attention"] is scope["attention_sub_quad"] and not is_chosen
    if mask is not None or not (is_default and edits.may_fuse(x) and x.is_cpu):
        return NotImplemented
    if not all(known.origin(scope[name]) == scope["__name__"] for name in ("attention_sub_quad", "attention_pytorch")):
        return NotImplemented
    context = x if context is None else context
    q, k, v = module.to_q(x), module.to_k(context), module.to_v(context if value is None else value)
    return module.to_out(scope["attention_pytorch"](q, k, v, module.heads))


def _is_comfyuis(forward: object) -> bool:
    entry = known.of("attention").get(known.verified_digest(forward))
    return bool(entry and isinstance(entry.family, ComfyUI))


def _applies(module: nn.Module, options: edits.Options) -> bool:
    cls = edits.stock_class(module)
    return options.on_cpu and options.fuse and options.kernels and _is_comfyuis(vars(cls).get("forward"))


edits.Override("ComfyUI's attention", applies=_applies, method="forward", run=_attention, is_known=_is_comfyuis)
