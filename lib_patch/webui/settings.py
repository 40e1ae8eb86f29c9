"""FastNorm's section in Settings, and its entries in the infotext."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import gradio as gr
from modules import shared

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


_DEFAULTS = asdict(Settings())
_CHOICES = {"backend": BACKENDS, "channels_last": ("auto", "on", "off")}
_TEXTS = {  # infotext key, label, hint
    "enabled": ("FastNorm", "Use FastNorm", "swaps the model's group norms for fused kernels"),
    "backend": ("FastNorm backend", "Backend", "auto takes the fastest; naive is slow, and meant for comparisons"),
    "vae": ("FastNorm VAE", "Use it in the VAE too", "off leaves the VAE as it is"),
    "channels_last": ("FastNorm channels last", "Channels-last layout", "auto turns it on for CPUs and tensor cores"),
    "pack": (
        "FastNorm pack",
        "Pack weights on the CPU",
        "much faster, for up to one float32 copy of the weights: 3.8 GB of RAM for SD 1.5, 10.6 GB for SDXL",
    ),
    "attention": (
        "FastNorm attention",
        "Use scaled dot-product attention",
        "faster, in less memory; only where Cross attention optimization is Automatic, so your own choice wins",
    ),
    "fp16_sums": (
        "FastNorm fp16 sums",
        "Faster, less exact sums",
        "the UNet's linear layers add up in half precision, with 6 to 19 times the rounding error, so details of the "
        "picture change; needs torch 2.7 and a GeForce RTX card",
    ),
}
_SECTION = ("fastnorm", "FastNorm")


def register(on_change: Callable[[], None]) -> None:
    for field, (infotext_key, label, hint) in _TEXTS.items():
        component = (gr.Radio, {"choices": list(_CHOICES[field])}) if field in _CHOICES else ()
        option = shared.OptionInfo(_DEFAULTS[field], label, *component, onchange=on_change, section=_SECTION)
        option.infotext = infotext_key  # makes pasting restore it
        shared.opts.add_option(f"fastnorm_{field}", option.info(hint))
    panel = shared.OptionInfo('<div id="fastnorm-panel"></div>', "", gr.HTML, section=_SECTION)
    panel.do_not_save = True  # not a setting, just a place for javascript/fastnorm.js to draw in
    shared.opts.add_option("fastnorm_panel", panel)


def read() -> Settings:
    """The API stores any value unchecked, so one that makes no sense counts as the default."""
    values = {}
    for field, default in _DEFAULTS.items():
        value = shared.opts.data.get(f"fastnorm_{field}")
        values[field] = type(default)(value) if value in _CHOICES.get(field, (True, False)) else default
    return Settings(**values)


def infotext(settings: Settings) -> dict[str, Any]:
    """The toggle, and while it is on, whatever differs from the defaults. The host leaves out a None."""
    shown = {
        field: value for field, value in asdict(settings).items() if settings.enabled and value != _DEFAULTS[field]
    }
    shown["enabled"] = settings.enabled
    return {texts[0]: shown.get(field) for field, texts in _TEXTS.items()}
