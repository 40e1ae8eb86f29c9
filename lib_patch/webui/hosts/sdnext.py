"""SD.Next, whose models are diffusers pipelines. It chooses its own precision and attention."""

import logging
from typing import Any

from modules import shared

from ...runtime import notices
from ...runtime.undo import UndoLog
from . import half_mode
from .a1111 import A1111


class SDNext(A1111):
    name = "SD.Next"

    def __init__(self) -> None:
        super().__init__()
        notices.LOG.parent = logging.getLogger("sd")  # it discards every other logger's lines

    def accounts(self) -> tuple[list[str], list[str]]:
        return [":".join(account) for account in shared.api.credentials.items()], []

    def settings_are_frozen(self) -> bool:
        return shared.cmd_opts.freeze

    def list_upscalers(self, upscalers: Any, log: UndoLog) -> None:
        listed = {upscaler.name for upscaler in shared.sd_upscalers}
        shared.sd_upscalers += [upscaler for upscaler in upscalers.UpscalerFIR().scalers if upscaler.name not in listed]

    def enter_half_mode(self, log: UndoLog) -> None:
        notices.post(half_mode.TOPIC, f"{half_mode.name()} is ignored, as this WebUI chooses its own precision.")

    def needs_half_mode(self) -> bool:
        return False

    def attention(self) -> str | None:
        return shared.opts.cross_attention_optimization
