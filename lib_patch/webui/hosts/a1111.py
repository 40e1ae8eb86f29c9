"""The adapter for AUTOMATIC1111's WebUI. It also serves any unknown WebUI, so it takes no part of A1111 for granted."""

import inspect
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from modules import devices, shared
from torch import nn

from ...ops.widening import cpu_has_half_operations
from ...patching import known
from ...patching.families import ldm
from ...runtime.undo import UndoLog
from .attention import Attention
from .base import Host
from .half_mode import HalfMode, flag_is_given
from .places import locate

_WRAPPED = (
    *(f"ldm.{ldm.ATTENTION}:{cls}.forward" for cls in ("GEGLU", "SpatialTransformer")),
    f"ldm.{ldm.UTIL}:GroupNorm32.forward",
)
_PARTS = ("orig", "sub", "cond")


class A1111(Host):
    name = "A1111 or compatible"
    flags_against_black_pictures = "--upcast-sampling --no-half-vae"

    def __init__(self) -> None:
        self._half_mode, self._attention = HalfMode(), Attention()

    @staticmethod
    def is_running() -> bool:
        return True

    def needs_half_mode(self) -> bool:
        """Return whether the model is in fp16 on a CPU. A1111 runs fp16 weights through CUDA's autocast, even there."""
        flags = vars(shared.cmd_opts)
        is_half = getattr(devices, "dtype", None) is torch.float16 and not flags.get("no_half")
        return devices.device.type == "cpu" and is_half and flags.get("precision") != "half"

    def has_half_mode_on_a_cpu(self) -> bool:
        return hasattr(devices, "force_fp16") and cpu_has_half_operations()

    def enter_half_mode(self, log: UndoLog) -> None:
        self._half_mode.enter(log)

    def why_half_mode_is_fixed(self) -> str | None:
        flags = self.full_precision_flags()
        reasons = (
            (not hasattr(devices, "force_fp16"), "this WebUI has no half mode"),
            (flags, f"it is ignored under {flags}"),
            (flag_is_given(), "--force-fp16 keeps it on"),
            (getattr(shared.cmd_opts, "precision", "") == "half", "--precision half keeps it on"),
            (devices.device.type == "cpu", "a CPU cannot run a half-precision model without it"),
            (getattr(devices, "fp8", False), "FP8 weights keep casting on"),
        )
        return next((reason for holds, reason in reasons if holds), None)

    def casting(self) -> AbstractContextManager[object]:
        return devices.autocast()

    def is_in_half_mode(self) -> bool:
        return bool(getattr(devices, "force_fp16", False))

    def own_half_mode_flag(self) -> str:
        return "--precision half"

    def choose_attention(self, fastest: bool, unets: Sequence[nn.Module] = ()) -> None:
        self._attention.sync(fastest, unets)

    def can_choose_attention(self) -> bool:
        return self._attention.has_a_choice()

    def attention_is_behind(self) -> bool:
        return self._attention.is_behind()

    def attention(self) -> str | None:
        return self._attention.name()

    def vouch_for_wrappers(self) -> None:
        """Vouch for the host's wrappers on ldm's forwards: two for --upcast-sampling, and one to save copies."""
        for_upcasting = getattr(sys.modules.get("modules.sd_hijack_unet"), "unet_needs_upcast", None)
        for cls, name in locate(_WRAPPED) if for_upcasting else ():
            forward = getattr(cls, name)
            wrapper = inspect.getclosurevars(forward).nonlocals.get("self") if inspect.isfunction(forward) else None
            original, substitute, condition = (getattr(wrapper, f"_CondFunc__{part}_func", None) for part in _PARTS)
            is_idle = condition is for_upcasting and not shared.cmd_opts.upcast_sampling
            if is_idle or known.verified_digest(substitute) in known.of("same as it wraps"):
                known.vouch(forward, original)
            elif condition is for_upcasting:
                known.CHOSEN[forward] = "--upcast-sampling"

    def follow(self, sd_model: object) -> None:
        self._half_mode.sync(sd_model)
