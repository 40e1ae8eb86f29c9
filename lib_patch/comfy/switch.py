"""Follow the switch "Use FastNorm in every workflow", which makes ComfyUI's own nodes run FastNorm's code.

ComfyUI stores the switch with its other settings. The server reads it from there, so it also holds for API clients.
"""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable
from pathlib import Path

import folder_paths
import nodes
from aiohttp import web
from comfy_api.latest import io
from server import PromptServer
from torch import Tensor

from ..runtime import notices
from ..runtime.undo import UndoLog
from . import model, upscaler, vae
from .lines import Line
from .protocols import Upscaler

SETTING = "FastNorm.EveryWorkflow"
_log: UndoLog | None = None
"""FastNorm's changes to ComfyUI while the switch is on, or None while it is off."""


def start() -> None:
    _follow_the_setting()
    PromptServer.instance.app.middlewares.append(_watch_settings)


@web.middleware
async def _watch_settings(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    response = await handler(request)
    is_setting = request.method == "POST" and request.path.removeprefix("/api").startswith("/settings")
    if is_setting and _follow_the_setting():
        await _clear_cache()
    return response


async def _clear_cache() -> None:
    """Clear ComfyUI's cache, which would otherwise answer the next run with the black picture that it has kept.

    The worker reads flags after each run, and when it is woken. It misses a waking while it collects garbage.
    """
    queue = PromptServer.instance.prompt_queue
    for _ in range(50):
        queue.set_flag("free_memory", True)
        await asyncio.sleep(0.1)
        if queue.currently_running or not queue.get_flags(reset=False).get("free_memory"):
            return


def _follow_the_setting() -> bool:
    """Add or remove FastNorm's changes as the stored setting says. Return whether the switch has moved."""
    global _log
    if _is_on() == (_log is not None):
        return False
    if _log is None:
        _log = UndoLog()
        model.wrap_samplers(_log, Line("FastNorm Model"))
        vae.wrap_methods(_log, vae.Choice(show=Line("FastNorm VAE")))
        _wrap_upscalers(_log)
    else:
        _log.undo()
        _log = None
    notices.say("it runs in every workflow." if _log else "it runs only where a workflow has its nodes.")
    return True


def _is_on() -> bool:
    """Return whether the switch is on for any user. Under --multi-user each has settings, but all share the models."""
    for file in Path(folder_paths.get_user_directory()).glob("*/comfy.settings.json"):
        with contextlib.suppress(OSError, ValueError):  # ComfyUI too takes a damaged file for an empty one
            if json.loads(file.read_bytes()).get(SETTING) is True:
                return True
    return False


def _wrap_upscalers(log: UndoLog) -> None:
    """Make ComfyUI's own upscaling node run without tiles, until the log is undone.

    The node's class exists twice: ComfyUI loads its file under one name, and nodes such as Ultimate SD Upscale import
    the file under another.
    """
    stock = upscaler.ImageUpscaleWithModel.execute

    def execute(_: type, upscale_model: Upscaler, image: Tensor) -> io.NodeOutput:
        if not hasattr(upscale_model, "input_channels"):  # another node's own kind of upscaler
            return stock(upscale_model, image)
        return io.NodeOutput(upscaler.upscale(upscale_model, image, wraps=False, show=Line("FastNorm Upscale")))

    for node in {upscaler.ImageUpscaleWithModel, nodes.NODE_CLASS_MAPPINGS["ImageUpscaleWithModel"]}:
        for name in {"execute", "upscale"} & vars(node).keys():
            log.replace(node, name, classmethod(execute))
