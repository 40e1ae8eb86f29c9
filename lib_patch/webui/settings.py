"""Define FastNorm's settings: their section in Settings, their names, and the one parser of their values."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import gradio as gr
from modules import shared

from ..runtime import notices


@dataclass(frozen=True)
class Settings:
    """The values of all settings. The host stores each field under the key `fastnorm_<field>`."""

    enabled: bool = True
    backend: str = "auto"
    vae: bool = True
    channels_last: str = "auto"
    pack: bool = True
    attention: bool = True
    fp16_sums: bool = False
    half_mode: bool = False
    low_memory: str = "auto"
    untiled: bool = True
    replay: str = "auto"
    cudnn_attention: bool = True


class Refusal(ValueError):
    """A setting cannot take a value. The message names the setting."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.status_code = 422  # the host's API looks for this among an error's own attributes


DEFAULTS = asdict(Settings())
FIELDS = {f"fastnorm_{field}": field for field in DEFAULTS}
"""The field that each key stores. A key is also the topic of the notice that its stored value makes no sense."""
_CHOICES: dict[str, tuple[str, ...]] = {"backend": ("auto", "naive")}
_CHOICES |= dict.fromkeys(("channels_last", "low_memory", "replay"), ("auto", "on", "off"))
_TEXTS = {  # infotext key, label, hint
    "enabled": ("FastNorm", "Use FastNorm", "the same picture sooner, through fused kernels"),
    "backend": ("FastNorm backend", "Backend", "auto takes the fastest; naive is slow, and meant for comparisons"),
    "vae": ("FastNorm VAE", "Use it in the VAE too", "off leaves the VAE as it is"),
    "replay": (
        "FastNorm replay",
        "Replay steps",
        "the same picture to the last bit, sooner on a fast NVIDIA card; auto does so where the card waits for the "
        "processor and has memory to spare",
    ),
    "low_memory": (
        "FastNorm low memory",
        "Run the VAE in strips",
        "the same picture in about a third of the memory; auto does so when memory is short",
    ),
    "untiled": (
        "FastNorm untiled",
        "Upscale without tiles",
        "ESRGAN and similar models run on the whole picture, with no seams and in little memory",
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
    "cudnn_attention": (
        "FastNorm cuDNN attention",
        "Use cuDNN's attention",
        "only where torch has no flash attention, as on Windows; needs torch 2.6 and an RTX 30 or later",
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
NAMES = {field: texts[0] for field, texts in _TEXTS.items()}
LABELS = {field: texts[1] for field, texts in _TEXTS.items()}
_SYNONYMS = dict.fromkeys(("true", "yes", "1", "1.0"), "on") | dict.fromkeys(("false", "no", "0", "0.0"), "off")
_FORMER = {("backend", "cpu"): "auto", ("backend", "cuda"): "auto"}  # stored by earlier releases
# The host's search hides each row of Settings whose text lacks the words.
_PANEL = '<span hidden>FastNorm</span><div id="fastnorm-panel"></div>'
_SECTION = ("fastnorm", "FastNorm")


def register(on_change: Callable[[], None], half_mode_flag: str | None) -> None:
    """Add the section to Settings. `half_mode_flag` is the flag, if any, that overrules the setting Half mode."""
    shared.opts.data.update(_by_key(read()))  # so the form shows what runs. The host ends no override of a missing key.
    for field, (infotext_key, label, hint) in _TEXTS.items():
        if field == "half_mode" and half_mode_flag:
            hint = f"the flag {half_mode_flag} keeps it on, whatever this box says"
        component = (gr.Radio, {"choices": list(_CHOICES[field])}) if field in _CHOICES else ()
        option = shared.OptionInfo(DEFAULTS[field], label, *component, onchange=on_change, section=_SECTION)
        option.infotext = infotext_key  # makes pasting restore it
        shared.opts.add_option(f"fastnorm_{field}", option.info(hint if field == "enabled" else f"FastNorm: {hint}"))
    panel = shared.OptionInfo(_PANEL, "", gr.HTML, section=_SECTION)
    panel.do_not_save = True  # not a setting, just a place for javascript/fastnorm.js to draw in
    shared.opts.add_option("fastnorm_panel", panel)


def parse(field: str, typed: object) -> Any:
    """Return the value that a person or a program means by a word from the API, an infotext, a plot or config.json."""
    word = str(typed).strip().lower()
    word = _FORMER.get((field, word)) or _SYNONYMS.get(word, word)
    if word not in words(field):
        *others, last = words(field)
        raise Refusal(f"“{NAMES[field]}” (fastnorm_{field}) takes {', '.join(others)} or {last}, but not {typed!r}.")
    return word if field in _CHOICES else word == "on"


def words(field: str) -> tuple[str, ...]:
    return _CHOICES.get(field, ("on", "off"))


def as_word(value: bool | str) -> str:
    return value if isinstance(value, str) else "on" if value else "off"


def read() -> Settings:
    """Return the stored settings. A value that makes no sense, as in an edited config.json, counts as the default."""
    values = {}
    for key, field in FIELDS.items():
        try:
            values[field] = parse(field, shared.opts.data.get(key, DEFAULTS[field]))
        except Refusal as error:
            notices.post(key, f"{error} It is now {as_word(DEFAULTS[field])}.")
    return Settings(**values)


def checked_set(
    original: Callable[..., Any], options: object, key: str, value: object, *args: object, **kwargs: object
) -> Any:
    """Stand in for the host's `Options.set`, which would store whatever its API is sent."""
    if key in FIELDS:
        value = parse(FIELDS[key], value)
        notices.post(key, None)
    return original(options, key, value, *args, **kwargs)


def describe(chosen: Settings) -> str:
    """Return the settings as an infotext would list them."""
    return ", ".join(f"{key}: {value}" for key, value in infotext(chosen).items() if value is not None)


def changes(old: Settings, new: Settings) -> dict[str, Any]:
    """Return the new value of each setting that differs, by its key."""
    return {key: value for key, value in _by_key(new).items() if value != getattr(old, FIELDS[key])}


def name_changes(old: Settings, new: Settings) -> str:
    """Return the changes as the end of a sentence, such as: set “Backend” to auto, and turn “Half mode” on."""
    phrases = []
    for key, value in changes(old, new).items():
        label = LABELS[FIELDS[key]]
        phrases.append(f"set “{label}” to {value}" if type(value) is str else f"turn “{label}” {as_word(value)}")
    return ", and ".join(phrases)


def store(chosen: Settings) -> None:
    shared.opts.data.update(_by_key(chosen))
    shared.opts.save(shared.config_filename)


def infotext(settings: Settings) -> dict[str, Any]:
    """Return a picture's infotext entries: "FastNorm", and each setting in effect that differs from its default.

    The other entries are None, which the host leaves out.
    """
    shown = {field: value for field, value in asdict(settings).items() if value != DEFAULTS[field]}
    shown = {field: value for field, value in shown.items() if settings.enabled or field == "half_mode"}
    shown["enabled"] = settings.enabled
    return {name: shown.get(field) for field, name in NAMES.items()}


def _by_key(chosen: Settings) -> dict[str, Any]:
    return {key: getattr(chosen, field) for key, field in FIELDS.items()}
