"""Forge, and its forks reForge and Neo."""

import sys
from collections.abc import Sequence
from typing import Any

from modules import devices, modelloader, sd_models, shared
from torch import nn

from ...runtime import notices
from ...runtime.cuda import cards
from ...runtime.undo import UndoLog
from . import estimates, half_mode
from .a1111 import A1111
from .places import locate, module_at


class Forge(A1111):
    name = "Forge"
    control_models: tuple[str, ...] = ("backend.nn.cnets.cldm:ControlNet",)
    _attention_function = "backend.attention:attention_function"
    _manager = "backend.memory_management"

    def parts(self, sd_model: Any) -> dict[str, nn.Module | None]:
        return {
            "unet": module_at(sd_model, "forge_objects.unet.model.diffusion_model"),
            "vae": module_at(sd_model, "forge_objects.vae.first_stage_model"),
        }

    def load_model(self) -> Any:
        """Forge puts that off until a picture is asked for. reForge does not."""
        if hasattr(sd_models, "forge_model_reload"):
            sd_models.forge_model_reload()
            return shared.sd_model
        return super().load_model()

    def full_precision_flags(self) -> str:
        """It accepts A1111's flags, and ignores them."""
        return "--all-in-fp32" if self._has_flag("all_in_fp32") else ""

    def needs_half_mode(self) -> bool:
        return False

    def enter_half_mode(self, log: UndoLog) -> None:
        """What its own --all-in-fp16 does. It holds from the next model that is loaded."""
        manager, card = sys.modules[self._manager], cards.nvidia(devices.device)
        if card and not card.has_tensor_cores:  # fp16 is very slow on a GTX 10, and gives black pictures on a GTX 16
            notices.post(
                half_mode.TOPIC, f"{half_mode.name()} is ignored, as this WebUI knows what suits the {card.name}."
            )
            return
        log.replace(manager.args, "all_in_fp16", True)
        log.replace(manager, "FORCE_FP16", True)
        for name in ("dtype", "dtype_unet", "dtype_inference"):
            log.replace(devices, name, manager.unet_dtype())

    def can_try_half_mode(self) -> bool:
        return False

    def can_choose_attention(self) -> bool:
        return False

    def is_in_half_mode(self) -> bool:
        return self._has_flag("all_in_fp16")

    def choose_attention(self, fastest: bool, unets: Sequence[nn.Module] = ()) -> None:
        """It chooses well by itself."""

    def attention(self) -> str | None:
        names = [getattr(owner, name).__name__ for owner, name in locate([self._attention_function])]
        return names[0].removeprefix("attention_").replace("pytorch", "sdp") if names else None

    def follow(self, sd_model: Any) -> None:
        if self.parts(sd_model)["vae"] is not None:
            estimates.answer_for(sd_model.forge_objects.vae, sys.modules[self._manager])

    def _has_flag(self, name: str) -> bool:
        return getattr(sys.modules[self._manager].args, name, False)


class ReForge(Forge):
    """As Forge, but on the `ldm_patched` package. Forge Classic is one too."""

    name = "reForge"
    control_models = ("ldm_patched.controlnet.cldm:ControlNet",)
    _attention_function = "ldm_patched.ldm.modules.attention:optimized_attention"
    _manager = "ldm_patched.modules.model_management"


class Neo(Forge):
    """As Forge, but with a fixed list of upscalers."""

    name = "Forge Neo"

    def list_upscalers(self, upscalers: Any, log: UndoLog) -> None:
        """Its refresh button holds the function that makes the list, so ours come with one of that function's parts."""

        def with_ours(stock: Any) -> Any:
            nearest = stock()
            nearest.scalers = [*nearest.scalers, *upscalers.UpscalerFIR().scalers]
            return nearest

        log.wrap(modelloader, "UpscalerNearest", with_ours)


class LaterNeo(Neo):
    """Since January 2026 it has other flags, among them its own --force-fp16."""

    def full_precision_flags(self) -> str:
        return "--force-fp32" if self._has_flag("force_fp32") else ""

    def enter_half_mode(self, log: UndoLog) -> None:
        notices.post(half_mode.TOPIC, "half mode is ignored, as this WebUI chooses its own precision.")

    def is_in_half_mode(self) -> bool:
        return self._has_flag("force_fp16")
