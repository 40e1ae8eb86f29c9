"""The adapter for SD.Next, whose models are diffusers pipelines. SD.Next chooses its own precision and attention."""

import logging
import sys
from types import ModuleType
from typing import Any

from modules import shared

from ...runtime import notices
from ...runtime.undo import UndoLog
from .base import Host


class SDNext(Host):
    name = "SD.Next"

    def __init__(self) -> None:
        notices.LOG.parent = logging.getLogger("sd")  # it discards every other logger's lines

    @staticmethod
    def is_running() -> bool:
        return "modules.scripts_manager" in sys.modules

    def accounts(self) -> tuple[list[str], list[str]]:
        return [":".join(account) for account in shared.api.credentials.items()], []

    def settings_are_frozen(self) -> bool:
        return shared.cmd_opts.freeze

    def list_upscalers(self, upscalers: ModuleType, log: UndoLog) -> None:
        listed = {upscaler.name for upscaler in shared.sd_upscalers}
        shared.sd_upscalers += [upscaler for upscaler in upscalers.UpscalerFIR().scalers if upscaler.name not in listed]

    def extras_upscalers(self) -> list[tuple[Any, str]]:
        return []

    def attention(self) -> str | None:
        return shared.opts.cross_attention_optimization
