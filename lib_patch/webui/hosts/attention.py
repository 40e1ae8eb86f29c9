"""Replace A1111's "Automatic" cross attention by A1111's own scaled dot-product attention (SDP), which is faster.

"Automatic" means Doggettx's attention on a card and InvokeAI's on a CPU. The VAE gets SDP only while FastNorm records
its calls. Otherwise SDP builds every score there, which takes 8.6 GB at 2048 pixels.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

from modules import devices, shared
from torch import Tensor, nn

from ...patching import known
from ...patching.edits import modules_of
from ...patching.families import a1111, ldm
from ...runtime import torch_compat
from ...runtime.cuda import cards

_SLOW = {
    ("cuda", "Doggettx"): "split_cross_attention_forward",
    ("cpu", "InvokeAI"): "split_cross_attention_forward_invokeAI",
}


class Attention:
    def __init__(self) -> None:
        self._replaced: object = None  # the host's optimizer, while SDP stands in for it
        self._seen: object = None

    def sync(self, wanted: bool, unets: Sequence[nn.Module]) -> None:
        """Put SDP in place if it is `wanted`, or else the host's choice.

        The host applies its choice anew at each load, and an extension may have put its own code there.
        """
        current, self._seen = _optimizer(), _hosts_choice()
        functions: Any = sys.modules.get("modules.sd_hijack_optimizations")
        _choose_for_the_vae(functions, wanted)
        slow = getattr(functions, _SLOW.get((devices.device.type, getattr(current, "name", "")), ""), None)
        if slow is None:
            self._replaced = None
            return
        sdp = _sdp_or(slow, functions.scaled_dot_product_attention_forward)
        wanted = wanted and _is_left_to_the_host()
        classes = [sys.modules[f"{library}.{ldm.ATTENTION}"].CrossAttention for library in ldm.LIBRARIES]
        if wanted or self._replaced is current:
            _unpin(unets, classes)
        for cls in classes:
            if wanted and cls.forward is slow:
                cls.forward = sdp
            elif not wanted and self._replaced is current and cls.forward is sdp:
                cls.forward = slow
        self._replaced = current if wanted and any(cls.forward is sdp for cls in classes) else None

    def is_behind(self) -> bool:
        """Return whether the host has chosen an attention anew since `sync`. The host has no callback for that."""
        return self._seen not in (None, _hosts_choice())

    def has_a_choice(self) -> bool:
        return (devices.device.type, getattr(_optimizer(), "name", "")) in _SLOW and _is_left_to_the_host()

    def name(self) -> str | None:
        current = _optimizer()
        return current and ("sdp" if current is self._replaced else current.name)


@functools.cache
def _sdp_or(slow: Callable[..., Tensor], sdp: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Return a forward that runs `sdp` where it answers as `slow` would. SDP fails on a mask, which `slow` ignores."""

    @functools.wraps(sdp)
    def forward(
        self: nn.Module, x: Tensor, context: Tensor | None = None, mask: Tensor | None = None, **kwargs: object
    ) -> Tensor:
        suits = mask is None and a1111.suits_sdp(self, x)
        return (sdp if suits else slow)(self, x, context, mask, **kwargs)

    known.vouch(forward, sdp)  # a fused block passes no mask, and asks `suits_sdp` too
    return forward


def _choose_for_the_vae(functions: Any, wanted: bool) -> None:
    """Give a recorded VAE SDP, if that is `wanted`.

    Doggettx's attention writes its slices into a real tensor, for which the queries, keys and values must be whole.
    """
    if slow := getattr(functions, "cross_attention_attnblock_forward", None):
        ours = _when_recorded(functions.sdp_attnblock_forward, slow)
        for library in ldm.LIBRARIES:
            cls = sys.modules[f"{library}.{ldm.VAE}"].AttnBlock
            if cls.forward in (slow, ours):
                cls.forward = ours if wanted else slow


@functools.cache
def _when_recorded(sdp: Callable[..., Tensor], slow: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return functools.wraps(slow)(lambda self, x: (sdp if torch_compat.in_recorder() else slow)(self, x))


def _unpin(unets: Sequence[nn.Module], classes: list[type]) -> None:
    """Delete each attention layer's own copy of its class's forward, which a swap on the class would not reach.

    ControlNet's IP-Adapter leaves such copies behind.
    """
    for layer in (layer for unet in unets for layer in modules_of(unet) if type(layer) in classes):
        if vars(layer).get("forward") == MethodType(type(layer).forward, layer):
            del layer.forward


def _optimizer() -> Any:
    return getattr(sys.modules.get("modules.sd_hijack"), "current_optimizer", None)


def _hosts_choice() -> tuple[object, ...]:
    return _optimizer(), *map(shared.opts.data.get, ("cross_attention_optimization", "upcast_attn"))


def _is_left_to_the_host() -> bool:
    """Return whether the user has left the choice of attention to the host.

    "Upcast cross attention layer to float32" counts as a choice, because autocast would undo it in the host's SDP.
    """
    flags = (optimizer.cmd_opt for optimizer in sys.modules["modules.sd_hijack"].optimizers)
    return (
        shared.opts.data.get("cross_attention_optimization", "Automatic") == "Automatic"
        and not any(flag and getattr(shared.cmd_opts, flag, False) for flag in flags)
        and not shared.opts.data.get("upcast_attn")
        and (devices.device.type == "cpu" or cards.nvidia(devices.device) is not None)
    )
