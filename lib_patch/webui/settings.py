"""FastNorm's section in Settings, and its entries in the infotext."""

import functools
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import gradio as gr
from modules import devices, shared

from ..ops.dispatch import BACKENDS


@dataclass(frozen=True)
class Settings:
    """Each field is stored under the key `fastnorm_<field>`."""

    enabled: bool = True
    backend: str = "auto"
    vae: bool = True
    channels_last: str = "auto"
    pack: bool = True
    attention: bool = True
    fp16_sums: bool = False
    half_mode: bool = False
    low_memory: str = "auto"


_DEFAULTS = asdict(Settings())
_CHOICES = {"backend": BACKENDS, "channels_last": ("auto", "on", "off"), "low_memory": ("auto", "on", "off")}
_TEXTS = {  # infotext key, label, hint
    "enabled": ("FastNorm", "Use FastNorm", "the same picture sooner, through fused kernels"),
    "backend": ("FastNorm backend", "Backend", "auto takes the fastest; naive is slow, and meant for comparisons"),
    "vae": ("FastNorm VAE", "Use it in the VAE too", "off leaves the VAE as it is"),
    "low_memory": (
        "FastNorm low memory",
        "Run the VAE in strips",
        "the same picture in about a third of the memory; auto does so when memory is short",
    ),
    "channels_last": ("FastNorm channels last", "Channels-last layout", "auto turns it on for CPUs and tensor cores"),
    "pack": (
        "FastNorm pack",
        "Pack weights on the CPU",
        "faster, for a second copy of the few layers that FastNorm's own kernels do not take",
    ),
    "attention": (
        "FastNorm attention",
        "Use scaled dot-product attention",
        "faster, in less memory; only where Cross attention optimization is Automatic, so your own choice wins",
    ),
    "half_mode": (
        "FastNorm half mode",
        "Half mode",
        "faster on NVIDIA cards: the model runs in half precision with no casting, as with --force-fp16",
    ),
    "fp16_sums": (
        "FastNorm fp16 sums",
        "Faster, less exact sums",
        "the UNet's linear layers add up in half precision, with 6 to 19 times the rounding error, so details of the "
        "picture change; needs torch 2.7 and a GeForce RTX card",
    ),
}
_SYNONYMS = dict.fromkeys(("true", "yes", "1"), "on") | dict.fromkeys(("false", "no", "0"), "off")
_PERSONAL = ("backend", "pack", "low_memory")  # they suit a machine, not a picture
# The host's search hides each row of Settings whose text lacks the words.
_PANEL = '<span hidden>FastNorm</span><div id="fastnorm-panel"></div>'
_SECTION = ("fastnorm", "FastNorm")


def register(on_change: Callable[[], None]) -> None:
    for field, (infotext_key, label, hint) in _TEXTS.items():
        component = (gr.Radio, {"choices": list(_CHOICES[field])}) if field in _CHOICES else ()
        option = shared.OptionInfo(_DEFAULTS[field], label, *component, onchange=on_change, section=_SECTION)
        option.infotext = infotext_key  # makes pasting restore it
        shared.opts.data.setdefault(f"fastnorm_{field}", _DEFAULTS[field])  # or the host would never end an override
        shared.opts.add_option(f"fastnorm_{field}", option.info(hint if field == "enabled" else f"FastNorm: {hint}"))
    panel = shared.OptionInfo(_PANEL, "", gr.HTML, section=_SECTION)
    panel.do_not_save = True  # not a setting, just a place for javascript/fastnorm.js to draw in
    shared.opts.add_option("fastnorm_panel", panel)


def read() -> Settings:
    """The API stores any value unchecked, so one that makes no sense counts as the default."""
    values = {}
    for field, default in _DEFAULTS.items():
        value = shared.opts.data.get(f"fastnorm_{field}")
        values[field] = type(default)(value) if value in _CHOICES.get(field, (True, False)) else default
    return Settings(**values)


def describe(chosen: Settings) -> str:
    """As the infotext would."""
    return ", ".join(f"{key}: {value}" for key, value in infotext(chosen).items() if value is not None)


def changes(old: Settings, new: Settings) -> dict[str, Any]:
    """The new value of each setting that differs, by its key."""
    return {f"fastnorm_{field}": value for field, value in asdict(new).items() if value != getattr(old, field)}


def name_changes(old: Settings, new: Settings) -> str:
    """As the end of a sentence: set “Backend” to auto, and turn “Half mode” on."""
    phrases = []
    for key, value in changes(old, new).items():
        label = _TEXTS[key.removeprefix("fastnorm_")][1]
        phrases.append(f"set “{label}” to {value}" if type(value) is str else f"turn “{label}” {('off', 'on')[value]}")
    return ", and ".join(phrases)


def store(chosen: Settings) -> None:
    for field, value in asdict(chosen).items():
        shared.opts.data[f"fastnorm_{field}"] = value
    shared.opts.save(shared.config_filename)


def infotext(settings: Settings) -> dict[str, Any]:
    """The toggle, and whatever else is in effect and differs from the defaults. The host leaves out a None."""
    shown = {field: value for field, value in asdict(settings).items() if value != _DEFAULTS[field]}
    shown = {field: value for field, value in shown.items() if settings.enabled or field == "half_mode"}
    shown["enabled"] = settings.enabled
    return {texts[0]: shown.get(field) for field, texts in _TEXTS.items()}


def complete_pasted(_: str, parameters: dict[str, Any]) -> None:
    """What a picture's infotext leaves out was at its default."""
    is_on = parameters.get("FastNorm") == "True"
    for field, (key, *_texts) in _TEXTS.items():
        if field in _PERSONAL or (field == "half_mode" and devices.device.type == "cpu"):  # its only way to run fp16
            parameters.pop(key, None)
        elif is_on or (field == "half_mode" and "FastNorm" in parameters):
            parameters.setdefault(key, str(_DEFAULTS[field]))


def with_completed_infotext(get_overrides: Callable[..., Any], parameters: dict[str, Any], **options: Any) -> Any:
    """For the host's `get_override_settings`: its API reaches that with a request's infotext, and no paste callback."""
    complete_pasted("", parameters := dict(parameters))
    return get_overrides(parameters, **options)


def add_axes(xyz_grid: Any) -> None:
    """To the host's X/Y/Z plot, whose module is loaded afresh with each Reload UI."""
    for field, (key, *_) in _TEXTS.items():
        choices = list(_CHOICES.get(field, ("True", "False")))
        apply, confirm = functools.partial(_override, field), functools.partial(_confirm, field)
        xyz_grid.axis_options.append(xyz_grid.AxisOption(key, str, apply, confirm=confirm, choices=choices.copy))


def _override(field: str, request: Any, typed: str, _: Any) -> None:
    request.override_settings[f"fastnorm_{field}"] = _parse(field, typed)


def _confirm(field: str, request: Any, values: list[str]) -> None:
    """Before the plot's first picture."""
    for typed in values:
        _parse(field, typed)


def _parse(field: str, typed: str) -> bool | str:
    word, choices = typed.strip().lower(), _CHOICES.get(field, ("on", "off"))
    word = _SYNONYMS.get(word, word)
    if word not in choices:
        raise ValueError(f"the axis {_TEXTS[field][0]} takes {', '.join(choices)}, but not {typed!r}")
    return word if field in _CHOICES else word == "on"
