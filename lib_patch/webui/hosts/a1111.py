"""A1111, and what its forks have in common with it."""

import inspect
import sys
from collections.abc import Sequence
from typing import Any

import torch
from modules import devices, sd_models, shared
from torch import nn

from ...patching import known
from ...patching.families import ldm
from ...runtime.undo import UndoLog
from .attention import Attention
from .half_mode import HalfMode, flag_is_given
from .places import locate, module_at

_WRAPPED = (
    *(f"ldm.{ldm.ATTENTION}:{cls}.forward" for cls in ("GEGLU", "SpatialTransformer")),
    f"ldm.{ldm.UTIL}:GroupNorm32.forward",
)
_PARTS = ("orig", "sub", "cond")


class A1111:
    name = "A1111 or compatible"
    control_models: tuple[str, ...] = ()
    """Classes that the host builds with no callback, from blocks that are neither ldm's nor sgm's."""

    def __init__(self) -> None:
        self._half_mode, self._attention = HalfMode(), Attention()

    def parts(self, sd_model: Any) -> dict[str, nn.Module | None]:
        """The UNet and the VAE, or None for one that is missing. A diffusers pipeline has them by those names."""
        return {
            "unet": module_at(sd_model, "model.diffusion_model", "unet"),
            "vae": module_at(sd_model, "first_stage_model", "vae"),
        }

    def load_model(self) -> Any:
        """The model that the next picture would use."""
        sd_models.reload_model_weights()  # a refiner or a hires checkpoint may still be loaded
        return shared.sd_model

    def accounts(self) -> tuple[list[str], list[str]]:
        """The UI's and the API's, each as "name:password"."""
        from modules import initialize_util  # which not every host has

        for_the_api = shared.cmd_opts.api_auth.split(",") if shared.cmd_opts.api_auth else []
        return [":".join(account) for account in initialize_util.get_gradio_auth_creds()], for_the_api

    def settings_are_frozen(self) -> bool:
        return getattr(shared.cmd_opts, "freeze_settings", False)

    def list_upscalers(self, upscalers: Any, log: UndoLog) -> None:
        """Given our module of them. A1111 finds their class by itself, as it makes its list after the scripts load."""

    def full_precision_flags(self) -> str:
        """The flags, if any, by which the user keeps the model in fp32."""
        flags = vars(shared.cmd_opts)
        given = {"--no-half": flags.get("no_half"), "--precision full": flags.get("precision") == "full"}
        return " ".join(flag for flag in given if given[flag])

    def needs_half_mode(self) -> bool:
        """Whether it cannot generate without: A1111 runs fp16 weights through CUDA's autocast, even on a CPU."""
        flags = vars(shared.cmd_opts)
        is_half = getattr(devices, "dtype", None) is torch.float16 and not flags.get("no_half")
        return devices.device.type == "cpu" and is_half and flags.get("precision") != "half"

    def chosen_checkpoint(self) -> str:
        """Without its hash, which the host adds when it likes."""
        return str(shared.opts.data.get("sd_model_checkpoint")).rsplit(" [", 1)[0]

    def enter_half_mode(self, log: UndoLog) -> None:
        self._half_mode.enter(log)

    def can_try_half_mode(self) -> bool:
        """Whether it can be switched under a loaded model, to compare. A CPU has no other way to run fp16."""
        is_fixed = flag_is_given() or self.full_precision_flags() or getattr(shared.cmd_opts, "precision", "") == "half"
        return devices.device.type != "cpu" and hasattr(devices, "force_fp16") and not (is_fixed or devices.fp8)

    def casting(self) -> Any:
        """The context that the host calls its UNet in."""
        return devices.autocast()

    def is_in_half_mode(self) -> bool:
        return bool(getattr(devices, "force_fp16", False))

    def choose_attention(self, fastest: bool, unets: Sequence[nn.Module] = ()) -> None:
        self._attention.sync(fastest, unets)

    def can_choose_attention(self) -> bool:
        return self._attention.has_a_choice()

    def attention_is_behind(self) -> bool:
        return self._attention.is_behind()

    def attention(self) -> str | None:
        """The name of the UNet's attention."""
        return self._attention.name()

    def vouch_for_wrappers(self) -> None:
        """The host wraps three of ldm's forwards: two for --upcast-sampling, and one to save copies."""
        for_upcasting = getattr(sys.modules.get("modules.sd_hijack_unet"), "unet_needs_upcast", None)
        for cls, name in locate(_WRAPPED) if for_upcasting else ():
            forward = getattr(cls, name)
            wrapper = inspect.getclosurevars(forward).nonlocals.get("self") if inspect.isfunction(forward) else None
            original, substitute, condition = (getattr(wrapper, f"_CondFunc__{part}_func", None) for part in _PARTS)
            is_idle = condition is for_upcasting and not shared.cmd_opts.upcast_sampling
            if is_idle or known.formula(substitute) in known.of("same as it wraps"):
                known.vouch(forward, original)
            elif condition is for_upcasting:
                known.CHOSEN[forward] = "--upcast-sampling"

    def follow(self, sd_model: Any) -> None:
        """Bring the host's own state in step with the model, as FastNorm has just left it."""
        self._half_mode.sync(sd_model)
