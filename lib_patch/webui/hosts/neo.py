"""Forge Neo: as Forge, but with other flags. It has its own --force-fp16."""

from ...runtime import notices
from ...runtime.undo import UndoLog
from . import half_mode
from .forge import Forge


class Neo(Forge):
    name = "Forge Neo"

    def full_precision_flag(self) -> str | None:
        return "--force-fp32" if self._has_flag("force_fp32") else None

    def enter_half_mode(self, log: UndoLog) -> None:
        notices.post(half_mode.TOPIC, "half mode is ignored, as this WebUI chooses its own precision.")

    def is_in_half_mode(self) -> bool:
        return self._has_flag("force_fp16")
