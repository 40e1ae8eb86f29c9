"""Give the host's X/Y/Z plot an axis for each setting. No cell may carry a label that is not true of its picture."""

import dataclasses
import functools
from collections.abc import Callable
from types import ModuleType

from modules import devices, shared

from ..runtime.cuda import cards, cudnn_attention
from . import fp16_sums, overrides, settings
from .hosts import Host
from .protocols import Request
from .upscaling.context import UNTILED, has_a_model


def add_axes(xyz_grid: ModuleType, host: Host) -> None:
    """Add the axes. They have no `choices`, as a dropdown drops every typed or pasted word that it does not list."""
    for field, name in settings.NAMES.items():
        read, apply = functools.partial(_read, field), functools.partial(_apply, field)
        confirm = functools.partial(_confirm, field, host)
        xyz_grid.axis_options.append(xyz_grid.AxisOption(name, read, apply, confirm=confirm))


def create_infotext(
    chosen: Callable[[], settings.Settings], original: Callable[..., str], p: Request, *args: object, **kwargs: object
) -> str:
    """Stand in for the host's function, to give a grid the settings that its other cells need when it is pasted.

    The host makes a grid's infotext from a copy of the first cell's entries, to which it adds the script's name.
    """
    entries = getattr(p, "extra_generation_params", None) or {}
    if entries.get("Script") == "X/Y/Z plot":
        toggle, on = settings.NAMES["enabled"], dataclasses.replace(chosen(), enabled=True, half_mode=False)
        if entries.get(toggle) is False and "enabled" in getattr(p, "fastnorm_axes", {}):
            entries |= {key: value for key, value in settings.infotext(on).items() if value is not None}
            entries[toggle] = False
        elif entries.get(toggle) and on.untiled and any(map(has_a_model, _plotted_upscalers())):
            entries[UNTILED] = True
    return original(p, *args, **kwargs)


def _read(field: str, typed: str) -> str:
    return typed.strip() and settings.as_word(settings.parse(field, typed))


def _confirm(field: str, host: Host, request: Request, values: list[str]) -> None:
    """Refuse an axis that could show nothing. The host calls this for each axis before the plot's first picture."""
    values[:] = filter(None, values)  # a stray comma makes an empty value, and the host goes on with this list
    if not values:
        _refuse(field, f"it has no values. Type some into its text box: {', '.join(settings.words(field))}")
    if len(values) > 1 and len(set(values)) == 1:
        _refuse(field, f"all its values mean {values[0]}")
    if reason := _obstacle(field, host):
        _refuse(field, reason)
    vars(request).setdefault("fastnorm_axes", {})[field] = values


def _obstacle(field: str, host: Host) -> str | None:
    """Return why the setting changes nothing in this WebUI, or None if it has an effect."""
    if field == "half_mode":
        return host.why_half_mode_is_fixed()
    if field == "fp16_sums" and (reason := fp16_sums.obstacle(devices.device)):
        return f"the less exact sums stay off: {reason}"
    if field == "attention" and not host.can_choose_attention():
        return "FastNorm leaves the attention that you or this WebUI chose as it is"
    if field == "replay" and not cards.nvidia(devices.device):
        return "steps are replayed only on an NVIDIA card"
    if field == "cudnn_attention" and not cudnn_attention.is_wanted(devices.device):
        return "it needs an RTX 30 or later, and a torch from 2.6 on that has no flash attention"
    if field == "pack" and (devices.device.type != "cpu" or getattr(devices, "fp8", False)):
        return "weights are packed only on a CPU, and not in FP8"
    return None


def _apply(field: str, request: Request, word: str, _: object) -> None:
    """Set an axis' value for one cell. The last checks are here, as another axis may turn on what this axis needs."""
    needs = {"enabled": (), "half_mode": (), "low_memory": ("enabled", "vae")}.get(field, ("enabled",))
    for needed in needs:
        usual = overrides.of(request).get(f"fastnorm_{needed}", getattr(settings.read(), needed))
        if not any(settings.parse(needed, value) for value in request.fastnorm_axes.get(needed, [usual])):
            _refuse(field, f"it changes nothing while “{settings.LABELS[needed]}” is off")
    if len(_axes(settings.NAMES[field])) > 1:
        _refuse(field, "it is on two axes")
    if field == "untiled" and not any(map(has_a_model, _upscalers_of(request))):
        _refuse(field, "no upscaler with a model is chosen")
    request.override_settings[f"fastnorm_{field}"] = settings.parse(field, word)


def _upscalers_of(request: Request) -> list[object]:
    """Return the names of the upscalers that a cell may use: for hires fix, for img2img, or in a script's controls."""
    listed = {upscaler.name for upscaler in shared.sd_upscalers}
    names: list[object] = [value for value in request.script_args if isinstance(value, str) and value in listed]
    if getattr(request, "enable_hr", False):
        names += _plotted_upscalers() or [request.hr_upscaler]
    if getattr(request, "init_images", None):
        names.append(overrides.of(request).get("upscaler_for_img2img", shared.opts.data.get("upscaler_for_img2img")))
    return names


def _plotted_upscalers() -> list[str]:
    return [name for values in _axes("Hires upscaler") for name in values]


def _axes(label: str) -> list[list[str]]:
    """Return the values of each axis of the running plot that has that label."""
    axes = filter(None, (getattr(shared.state, f"xyz_plot_{name}", None) for name in "xyz"))
    return [each.values for each in axes if each.axis.label == label]


def _refuse(field: str, reason: str) -> None:
    raise settings.Refusal(f"“{settings.NAMES[field]}” cannot be plotted, as {reason}.")
