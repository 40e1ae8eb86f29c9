"""The adapter that Forge and its forks share. The dotted names here are those of their `backend` package."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from modules import devices, sd_models, shared
from torch import nn

from ...runtime import notices
from ...runtime.cuda import cards
from ...runtime.undo import UndoLog
from . import estimates, half_mode
from .base import Host
from .places import locate, module_at


class ForgeFamily(Host):
    control_models: tuple[str, ...] = ("backend.nn.cnets.cldm:ControlNet",)
    _attention_function = "backend.attention:attention_function"
    _manager = "backend.memory_management"
    _half_flag, _full_flag = "all_in_fp16", "all_in_fp32"

    def parts(self, sd_model: object) -> dict[str, nn.Module | None]:
        return {
            "unet": module_at(sd_model, "forge_objects.unet.model.diffusion_model"),
            "vae": module_at(sd_model, "forge_objects.vae.first_stage_model"),
        }

    def load_model(self) -> Any:
        """Load and return the model. Forge puts off loading until a picture is asked for, but reForge does not."""
        if hasattr(sd_models, "forge_model_reload"):
            sd_models.forge_model_reload()
            return shared.sd_model
        return super().load_model()

    def list_upscalers(self, upscalers: ModuleType, log: UndoLog) -> None:
        """Add the FIR upscalers to the fixed list of Neo and reForge.

        A button holds the function that makes the list, so that cannot be wrapped, and the FIR upscalers join the
        entries of the upscaler Nearest.
        """

        def with_ours(stock: Callable[[], Any]) -> object:
            nearest = stock()
            nearest.scalers = [*nearest.scalers, *upscalers.UpscalerFIR().scalers]
            return nearest

        for loader, name in locate(["modules.modelloader:UpscalerNearest"]):
            if "__subclasses__" not in loader.load_upscalers.__code__.co_names:
                log.wrap(loader, name, with_ours)

    def full_precision_flags(self) -> str:
        """Return Forge's own flag for fp32, if it is given. Forge accepts A1111's flags, and ignores them."""
        return f"--{self._full_flag.replace('_', '-')}" if self._has_flag(self._full_flag) else ""

    def enter_half_mode(self, log: UndoLog) -> None:
        """Do what Forge's own --all-in-fp16 does. That holds from the next model that is loaded."""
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

    def is_in_half_mode(self) -> bool:
        return self._has_flag(self._half_flag)

    def own_half_mode_flag(self) -> str:
        return f"--{self._half_flag.replace('_', '-')}"

    def why_half_mode_is_fixed(self) -> str | None:
        return "this WebUI chooses a model's precision when it loads the model"

    def attention(self) -> str | None:
        names = [getattr(owner, name).__name__ for owner, name in locate([self._attention_function])]
        return names[0].removeprefix("attention_").replace("pytorch", "sdp") if names else None

    def unloaders(self) -> list[tuple[Any, str]]:
        return [*locate([f"{self._manager}:free_memory"])]

    def follow(self, sd_model: Any) -> None:
        if self.parts(sd_model)["vae"] is not None:
            estimates.answer_for(sd_model.forge_objects.vae, sys.modules[self._manager])

    def _has_flag(self, name: str) -> bool:
        return getattr(sys.modules[self._manager].args, name, False)
