"""The adapter for Forge Neo, which since January 2026 has other flags than Forge, among them its own --force-fp16."""

import sys

from modules import shared
from PIL import Image
from torch import Tensor

from ...runtime.undo import UndoLog
from .base import Host
from .forge_family import ForgeFamily
from .places import locate

_BLOCKS = "spandrel.architectures.__arch_helpers.block"


class Neo(ForgeFamily):
    name = "Forge Neo"

    def __init__(self) -> None:
        if _has_later_flags():
            self._half_flag, self._full_flag = "force_fp16", "force_fp32"

    @staticmethod
    def is_running() -> bool:
        version = getattr(sys.modules.get("modules_forge.forge_version"), "version", None)
        is_a_forge = "modules_forge" in sys.modules and "backend.operations" in sys.modules
        return is_a_forge and (version == "neo" or _has_later_flags())

    def prepare_upscaler(self, log: UndoLog) -> None:
        """Put spandrel's forwards for ESRGAN's blocks back. Neo's give the same result, but write into a buffer."""
        for cls, name in locate(f"{_BLOCKS}:{block}.forward" for block in ("RRDB", "ResidualDenseBlock_5C")):
            if getattr(cls.forward, "__globals__", {}).get("__name__") == "modules.upscaler_utils":
                log.replace(cls, name, cls.forward.__wrapped__)

    def upscalers_input(self, image: Image.Image, weight: Tensor) -> Tensor:
        if _composites_on_the_card():
            return sys.modules["modules.upscaler_utils"].pil_rgb_to_tensor_bgr(image, weight)
        return super().upscalers_input(image, weight)

    def upscalers_picture(self, result: Tensor) -> Image.Image:
        if _composites_on_the_card():
            return sys.modules["modules.upscaler_utils"].tensor_bgr_to_pil_rgb(result)
        return super().upscalers_picture(result)

    def enter_half_mode(self, log: UndoLog) -> None:
        (Host if _has_later_flags() else ForgeFamily).enter_half_mode(self, log)

    def why_half_mode_is_fixed(self) -> str | None:
        return (Host if _has_later_flags() else ForgeFamily).why_half_mode_is_fixed(self)


def _composites_on_the_card() -> bool:
    """Return whether Neo's setting is on that makes it round in the model's dtype, not truncate in float32."""
    return getattr(shared.opts, "composite_tiles_on_gpu", False)


def _has_later_flags() -> bool:
    return hasattr(getattr(sys.modules.get("backend.memory_management"), "args", None), "force_fp32")
