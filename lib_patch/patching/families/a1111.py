"""What FastNorm knows of A1111's code: its attentions, and the wrappers that it puts on ldm's and torch's layers."""

import functools
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from ...runtime import torch_compat
from .. import known
from ..layer_calls import Globals, Unknown, steps_of


class A1111(known.Family):
    hosts, packages = "A1111@1.10.1", ("modules", "networks", "tomesd")
    modules = {"attention": "modules.sd_hijack_optimizations", "unet": "modules.sd_hijack_unet"}  # noqa: RUF012
    called_as_it_is = ("scaled_dot_product_attention",)
    replayable = (
        "networks:network_apply_weights|modules.(options:__getattr__|sd_unet:UNetModel_forward"
        "|sd_hijack_utils:(<lambda>|__call__)|sd_hijack_unet:(<lambda>|cat|__getattr__|timestep_embedding.*)"
        "|sd_hijack_optimizations:(scaled_dot_product_no_mem_attention_forward|get_xformers_flash_attention_op)"
        "|hypernetworks.hypernetwork:apply_hypernetworks)"
    )
    rows = """
attention           cf321cbb63037ced  attention:scaled_dot_product_attention_forward
other attention     cd61bb0be3800f44  attention:xformers_attention_forward
other attention     0ea0da2d969a0ac4  attention:split_cross_attention_forward
same as it wraps    eaf9ef86d508bcba  unet:spatial_transformer_forward
same as it wraps    ac901b3fbb543820  unet:<lambda>
layer               66ee314ac0e684ae  networks:network_Linear_forward
layer               bdded79e3fd628ef  networks:network_Conv2d_forward
layer               26b8879abff44c77  networks:network_GroupNorm_forward
layer               b3098e66cd909b89  networks:network_LayerNorm_forward
layer               16f0e5828297bacd  modules.devices:manual_cast_forward.forward_wrapper
"""

    def weight_getter(self, chain: known.Chain, forward: FunctionType, name: str) -> Any:
        if name.startswith("manual_cast"):
            return _with_manual_cast(chain, forward, Globals(forward))
        is_its_own = name == f"network_{chain.kind.__name__}_forward"
        return _with_loras(chain, forward, Globals(forward)) if is_its_own else Unknown(forward)

    def can_attend(self, scope: dict[str, Any], attention: nn.Module, x: Tensor) -> bool:
        return not scope["shared"].opts.upcast_attn and _has_usual_scale(attention, x)

    def adapter(self, scope: dict[str, Any]) -> Any:
        loaded = scope["shared"].loaded_hypernetworks
        return functools.partial(scope["hypernetwork"].apply_hypernetworks, loaded) if loaded else None

    def attend(self, scope: dict[str, Any], attention: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = _by_heads(q, heads := attention.heads), _by_heads(k, heads), _by_heads(v, heads)
        y = functional.scaled_dot_product_attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False)
        y = y.transpose(1, 2).flatten(2)
        return y if y.dtype is q.dtype else y.to(q.dtype)


def suits_sdp(attention: nn.Module, x: Tensor) -> bool:
    """Return whether A1111's scaled dot product attention computes what the layer's own forward would.

    A1111's version ignores the layer's `scale`, takes its width from the input, and skips the call of `to_out`.
    """
    last = torch_compat.children(attention)["to_out"]
    return _has_usual_scale(attention, x) and len(steps_of(last)) == 2 and torch_compat.is_unwatched(last)


def _has_usual_scale(attention: Any, x: Tensor) -> bool:
    return attention.scale == (x.shape[-1] // attention.heads) ** -0.5


def _by_heads(x: Tensor, heads: int) -> Tensor:
    """Split the last dimension into heads with one view, where stock makes two views."""
    (samples, tokens, width), (sample, token, step) = x.shape, x.stride()
    return x.as_strided((samples, heads, tokens, width // heads), (sample, width // heads * step, token, step))


def _with_loras(chain: known.Chain, forward: FunctionType, host: Globals) -> Any:
    """Return a weight getter that first lets A1111 merge the active LoRAs into the layer."""
    if chain.rely_on(host.shared.opts, "lora_functional"):
        return Unknown(forward, "the WebUI's old method of applying LoRAs")
    rest = chain.follow(chain.rely_on(host, "originals"), f"{chain.kind.__name__}_forward")

    def read(layer: nn.Module, x: Tensor) -> Any:
        host.network_apply_weights(layer)
        return rest(layer, x)

    return read


def _with_manual_cast(chain: known.Chain, forward: Any, host: Globals) -> Any:
    """Return a weight getter for A1111's manual cast, which runs on a GTX 16 card, for example.

    The getter casts the layer itself for the call, as A1111 does, so that LoRAs merge into the cast weights.
    """
    dtype, rest = forward.__closure__[0].cell_contents, chain.follow(chain.cls, "org_forward")
    if chain.rely_on(host, "dtype_inference") is not dtype:  # then it casts each result too
        return Unknown(forward, "FP8 weights with --precision full")

    def read(layer: nn.Module, x: Tensor) -> Any:
        stored = [p.dtype for p in torch_compat.parameters(layer).values() if p is not None and p.dtype != dtype]
        if x.dtype is not dtype or not stored:
            return rest(layer, x) if x.dtype is dtype else None
        found = [None if tensor is None else tensor.data for tensor in rest(layer.to(dtype), x)]
        layer.to(stored[0])
        return found

    return read
