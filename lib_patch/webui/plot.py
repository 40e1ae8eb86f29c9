"""An axis of the host's X/Y/Z plot for each setting. No cell may carry a label that is not true of it."""

import functools
from typing import Any

from modules import devices

from . import fp16_sums, overrides, settings
from .hosts import Host


def add_axes(xyz_grid: Any, host: Host) -> None:
    """An axis with `choices` would get a dropdown, which drops every typed or pasted word that is not among them."""
    for field, name in settings.NAMES.items():
        read, apply = functools.partial(_read, field), functools.partial(_apply, field)
        confirm = functools.partial(_confirm, field, host)
        xyz_grid.axis_options.append(xyz_grid.AxisOption(name, read, apply, confirm=confirm))


def _read(field: str, typed: str) -> str:
    return settings.as_word(settings.parse(field, typed))


def _confirm(field: str, host: Host, request: Any, values: list[str]) -> None:
    """The host calls this for each axis before the plot's first picture."""
    if not values:
        _refuse(field, f"it has no values. Type some into its text box: {', '.join(settings.words(field))}")
    if reason := _obstacle(field, host):
        _refuse(field, reason)
    vars(request).setdefault("fastnorm_axes", {})[field] = values


def _obstacle(field: str, host: Host) -> str | None:
    """Why the setting changes nothing in this WebUI, if so."""
    if field == "half_mode":
        return host.why_half_mode_is_fixed()
    if field == "fp16_sums" and (reason := fp16_sums.obstacle(devices.device)):
        return f"the less exact sums stay off: {reason}"
    if field == "attention" and not host.can_choose_attention():
        return "FastNorm leaves the attention that you or this WebUI chose as it is"
    if field == "pack" and (devices.device.type != "cpu" or getattr(devices, "fp8", False)):
        return "weights are packed only on a CPU, and not in FP8"
    return None


def _apply(field: str, request: Any, word: str, _: Any) -> None:
    """Only now are all the axes known, one of which may turn on what this one needs."""
    needs = {"enabled": (), "half_mode": (), "low_memory": ("enabled", "vae")}.get(field, ("enabled",))
    for needed in needs:
        usual = overrides.of(request).get(f"fastnorm_{needed}", getattr(settings.read(), needed))
        if not any(settings.parse(needed, value) for value in request.fastnorm_axes.get(needed, [usual])):
            _refuse(field, f"it changes nothing while “{settings.LABELS[needed]}” is off")
    request.override_settings[f"fastnorm_{field}"] = settings.parse(field, word)


def _refuse(field: str, reason: str) -> None:
    raise settings.Refusal(f"“{settings.NAMES[field]}” cannot be plotted, as {reason}.")
