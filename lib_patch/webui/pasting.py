"""Turn an infotext, the text of settings saved with a picture, into settings: for the paste button and for the API."""

from collections.abc import Callable
from typing import Any

import gradio as gr
from modules import devices, shared

from ..runtime import notices
from . import settings
from .upscaling.context import TILE_MARGIN, has_a_model

_PERSONAL = ("backend", "pack", "low_memory", "replay", "cudnn_attention")  # they suit a machine, not a picture


def on_paste(_: str, parameters: dict[str, Any]) -> None:
    """Prepare a pasted infotext. A value that makes no sense leaves its setting as it is, and the rest are pasted."""
    complaints = []
    for field, key in _pasted_keys().items():
        try:
            settings.parse(field, parameters.get(key, settings.DEFAULTS[field]))
        except settings.Refusal as error:
            complaints.append(f"{error} That setting was not pasted.")
            parameters[key] = getattr(settings.read(), field)
    _complete(parameters)
    for complaint in complaints:
        notices.say(complaint)
        gr.Warning(complaint)


def get_overrides(original: Callable[..., Any], parameters: dict[str, Any], **options: object) -> Any:
    """Stand in for the host's `get_override_settings`, which the API calls on an infotext with no paste callback."""
    _complete(parameters := dict(parameters))
    return original(parameters, **options)


def _complete(parameters: dict[str, Any]) -> None:
    """Add the settings that the infotext leaves out, which were at their defaults.

    Each value is also spelt out, because the host takes every word but "False" for a yes.
    """
    given = {field: parameters.pop(key) for field, key in settings.NAMES.items() if key in parameters}
    is_on = settings.parse("enabled", given.get("enabled", False))
    # A grid has its first cell's toggle. If that is off and the toggle is plotted, other cells are on.
    is_on_later = not is_on and settings.NAMES["enabled"] in (parameters.get(f"{axis} Type") for axis in "XYZ")
    for field, key in _pasted_keys().items():
        if field == "untiled" and field not in given:
            if is_on_later or (is_on and TILE_MARGIN in parameters):  # under Tiling, only this setting gives a margin
                parameters[key] = "True"
            elif _has_a_model_upscaler(parameters):  # which ran in tiles, or the key would be there
                parameters[key] = "False"
        elif field in given or is_on or is_on_later or (field == "half_mode" and "enabled" in given):
            parameters[key] = str(settings.parse(field, given.get(field, settings.DEFAULTS[field])))


def _has_a_model_upscaler(parameters: dict[str, Any]) -> bool:
    """Return whether a model upscaled the picture.

    Hires fix and scripts name their upscaler in the infotext, but the upscaler for img2img is a setting that no
    infotext holds.
    """
    names = [name for key, name in parameters.items() if key.lower().endswith(("upscaler", "upscaler 2"))]
    if "Denoising strength" in parameters and "Hires upscaler" not in parameters:
        names.append(shared.opts.data.get("upscaler_for_img2img"))
    return any(map(has_a_model, names))


def _pasted_keys() -> dict[str, str]:
    """Return the infotext key of each setting that pasting may change, by field."""
    kept = (*_PERSONAL, "half_mode") if devices.device.type == "cpu" else _PERSONAL  # a CPU's only way to run fp16
    return {field: key for field, key in settings.NAMES.items() if field not in kept}
