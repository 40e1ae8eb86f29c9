"""Connect FastNorm to the callbacks of the host, which is the WebUI that has loaded the extension."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from modules import devices, script_callbacks, scripts, shared
from torch import nn

from .. import __version__
from ..runtime import notices
from ..runtime.cuda import cards
from . import pasting, plot, settings
from .hosts.places import locate
from .protocols import Batch, Request
from .session import UPDATE, Session, current_model
from .upscaling.context import UNTILED


def _last_change() -> float:
    return max(file.stat().st_mtime for file in Path(__file__).parents[1].rglob("*.py"))


_LOADED = _last_change()
SESSION = Session()
"""Reload UI runs the scripts again but keeps this module, so there is only ever one session."""


class FastNormScript(scripts.Script):
    """A script with no controls that syncs before each generation, since `override_settings` fires no `onchange`."""

    create_group = False

    def title(self) -> str:
        return "FastNorm"

    def show(self, is_img2img: bool) -> object:
        return scripts.AlwaysVisible

    def before_process(self, p: Request, *args: object) -> None:
        SESSION.overrides.take_from(p)

    def process(self, p: Request, *args: object) -> None:
        chosen = SESSION.sync()
        entries = settings.infotext(chosen)
        SESSION.upscaling.contexts.begin_request(p, untiled_label=entries.pop(UNTILED))
        p.extra_generation_params.update(entries)
        SESSION.last_decode.is_on = chosen.enabled and chosen.vae

    def process_batch(self, p: Request, *args: object, **kwargs: object) -> None:
        SESSION.upscaling.contexts.begin_batch(p)
        SESSION.progress.begin_batch(p, _vae())
        SESSION.last_decode.begin(_vae())

    def postprocess_batch_list(self, p: Request, batch: Batch, *args: object, **kwargs: object) -> None:
        SESSION.progress.end_batch(p, batch.images)

    def postprocess_batch(self, p: Request, *args: object, **kwargs: object) -> None:
        SESSION.last_decode.end(_vae())


def _vae() -> nn.Module | None:
    return SESSION.host.parts(current_model())["vae"]


def register() -> None:
    """Subscribe to the host's callbacks.

    This runs each time the host loads its scripts, as it forgets them in between.
    """
    callbacks: dict[Any, Any] = {  # all looked up first, so that a host which lacks one is left untouched
        script_callbacks.on_ui_settings: _add_settings,
        script_callbacks.on_model_loaded: lambda model: SESSION.sync_after_loading(),
        script_callbacks.on_app_started: _add_routes,
        script_callbacks.on_script_unloaded: _unload,
    }
    optional = {"on_infotext_pasted": pasting.on_paste, "on_before_ui": _before_ui}
    callbacks |= {
        getattr(script_callbacks, name): call for name, call in optional.items() if hasattr(script_callbacks, name)
    }
    SESSION.load()
    if _last_change() != _LOADED:
        notices.post(UPDATE, "an update is installed, and Reload UI does not load it. Restart the WebUI.")
    # The host calls inspect.stack() for each, which searches every module for each importlib frame: 0.1 s a callback.
    # A fresh thread has no such frames.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: [subscribe(callback) for subscribe, callback in callbacks.items()]).result()
    with _if_the_host_allows("FIR upscalers"):
        SESSION.host.list_upscalers(importlib.import_module(".upscalers", __package__), SESSION.host_patches)
    for owner, name in locate(["modules.infotext_utils:get_override_settings"]):
        SESSION.host_patches.wrap(owner, name, pasting.get_overrides)
    if hasattr(type(shared.opts), "set"):
        SESSION.host_patches.wrap(type(shared.opts), "set", settings.checked_set)
    print(_greeting(), file=sys.stderr, flush=True)


def _greeting() -> str:
    chosen, card = settings.read(), cards.nvidia(devices.device)
    state = "off" if not chosen.enabled else "on for the UNet" + " and the VAE" * chosen.vae
    device = f"the {card.name}" if card else "the CPU" if devices.device.type == "cpu" else devices.device
    return f"FastNorm {__version__} is {state}{', in half mode' * SESSION.host.is_in_half_mode()}, on {device}."


def _unload() -> None:
    SESSION.upscaling.patches.undo()
    SESSION.unload()


def _run_script(original: Callable[..., Any], runner: object, p: Request, *args: object, **kwargs: object) -> Any:
    """Note a request before its script runs, as a script such as SD upscale calls its upscaler before any callback."""
    SESSION.overrides.take_from(p)
    SESSION.upscaling.contexts.begin_script(p)
    return original(runner, p, *args, **kwargs)


def _before_ui() -> None:
    """Hook into the upscalers and the X/Y/Z plot, all of which the host has loaded by now."""
    with _if_the_host_allows("untiled or seamless upscaling"):
        SESSION.upscaling.install()
        for owner, name in locate(["modules.scripts:ScriptRunner.run"]):
            SESSION.upscaling.patches.wrap(owner, name, _run_script)
    with _if_the_host_allows("X/Y/Z plot axes"):
        for script in scripts.scripts_data:
            if Path(script.path).name == "xyz_grid.py":
                plot.add_axes(script.module, SESSION.host)
        for owner, name in locate(["modules.processing:create_infotext"]):
            SESSION.upscaling.patches.wrap(owner, name, functools.partial(plot.create_infotext, SESSION.chosen))


def _add_settings() -> None:
    with _if_the_host_allows("settings for FastNorm"):
        settings.register(SESSION.sync_if_idle, SESSION.half_mode_flag())


def _add_routes(demo: object, app: object) -> None:
    with _if_the_host_allows("status route or panel"):
        importlib.import_module(".routes", __package__).add_to(app, SESSION, has_ui=demo is not None)


@contextlib.contextmanager
def _if_the_host_allows(feature: str) -> Iterator[None]:
    """Turn an error in setting up one feature into a notice, so that the other features still work."""
    try:
        yield
    except Exception as error:
        notices.post(feature, f"this WebUI gets no {feature} ({notices.one_line(error)}).")
