"""Connect FastNorm to the host's callbacks."""

import importlib
from typing import Any

from modules import script_callbacks, scripts

from .. import notices
from . import lifecycle, routes, settings


class FastNormScript(scripts.Script):
    """Has no controls. It syncs before each generation, since `override_settings` fires no `onchange`."""

    create_group = False

    def title(self) -> str:
        return "FastNorm"

    def show(self, is_img2img: bool) -> Any:
        return scripts.AlwaysVisible

    def process(self, p: Any, *args: Any) -> None:
        p.extra_generation_params.update(settings.infotext(lifecycle.sync()))


def register() -> None:
    """Called each time that the host loads its scripts; it forgets the callbacks in between."""
    script_callbacks.on_ui_settings(lambda: settings.register(lifecycle.sync_if_idle))
    script_callbacks.on_model_loaded(lambda model: lifecycle.sync())
    script_callbacks.on_app_started(lambda demo, app: routes.add_to(app))
    script_callbacks.on_script_unloaded(lifecycle.unload)
    lifecycle.load()
    try:
        importlib.import_module(".upscalers", __package__)  # defining the class is what lists them
    except ImportError as error:
        notices.post("upscalers", f"this WebUI gets no FIR upscalers ({notices.one_line(error)}).")
