"""Which settings to try on this machine, and which of them to recommend."""

from dataclasses import replace
from statistics import median
from typing import NamedTuple

from modules import devices

from .. import fp16_sums
from ..hosts import Host
from ..settings import Settings, name_changes
from .comparison import Entry

OFF, ON, INEXACT = "FastNorm off", "FastNorm on", "On, with less exact sums"
_LEAST_GAIN = 1.02
_MOST_DIFFERENCE = 0.05  # bfloat16's rounding alone stays well below this
_STEPS = 20  # in a usual picture, which has one VAE decode


class Recommendation(NamedTuple):
    text: str
    settings: Settings | None = None
    """None if there is nothing to change."""

    def verdict(self, chosen: Settings, is_applied: bool) -> str:
        """The finding, and every change that Apply makes to the `chosen` settings."""
        if self.settings is None:
            return self.text
        changes = name_changes(chosen, self.settings)
        return f"{self.text} Applied: {changes}." if is_applied else f"{self.text} Apply will {changes}."


def contenders(chosen: Settings, host: Host, is_channels_last: bool, has_off: bool) -> dict[str, Settings]:
    """Off, on with the user's settings, and on with one of them changed. The first is what the others must match."""
    on = replace(_without_brakes(chosen), enabled=True, vae=True, fp16_sums=False)
    found = {OFF: replace(on, enabled=False)} if has_off else {}
    layout = "off" if is_channels_last else "on"
    found |= {ON: on, f"On, channels-last {layout}": replace(on, channels_last=layout)}
    if not host.why_half_mode_is_fixed():
        found[f"On, half mode {'off' if on.half_mode else 'on'}"] = replace(on, half_mode=not on.half_mode)
    if host.can_choose_attention():
        whose = "the WebUI's" if on.attention else "SDP"
        found[f"On, {whose} attention"] = replace(on, attention=not on.attention)
    if fp16_sums.obstacle(devices.device) is None:
        found[INEXACT] = replace(on, fp16_sums=True)
    return found


def _without_brakes(chosen: Settings) -> Settings:
    """The naive backend, and no packing, can only be slower. Left on, they would have FastNorm lose the race."""
    backend = chosen.backend if chosen.backend == devices.device.type else "auto"
    return replace(chosen, backend=backend, pack=chosen.pack or devices.device.type == "cpu")


def for_the_vae(tried: dict[str, Settings]) -> dict[str, Settings]:
    """Only the toggle and the layout reach it."""
    return {name: settings for name, settings in tried.items() if name in (OFF, ON) or "channels-last" in name}


def recommend(chosen: Settings, tried: dict[str, Settings], steps: list[Entry], decodes: list[Entry]) -> Recommendation:
    """By the time of a whole picture. Each change that beats the user's settings is taken, if it is as exact."""
    exact = [entry for entry in steps + decodes if entry.name != INEXACT]
    if exact[0].difference is None:
        return Recommendation(f"The model gives NaNs even with {exact[0].name}, so the outputs cannot be compared.")
    wrong = {entry.name for entry in exact if entry.difference is None or entry.difference > _MOST_DIFFERENCE}
    if ON in wrong:
        text = "The outputs differ by more than rounding explains. Turn FastNorm off, and please report this."
        return Recommendation(text, replace(chosen, enabled=False) if chosen.enabled else None)

    decode = {entry.name: entry.seconds for entry in decodes}
    pictures = {
        entry.name: [_STEPS * seconds + decode.get(entry.name, decode.get(ON, 0)) for seconds in entry.samples]
        for entry in steps
        if entry.name not in (*wrong, INEXACT)
    }
    better = [name for name in pictures if name != OFF and _beats(pictures[name], pictures[ON])]
    fastest = min((pictures[name] for name in (ON, *better)), key=median)
    if OFF in pictures and _beats(pictures[OFF], fastest):
        text = f"Turn FastNorm off: a picture is {median(fastest) / median(pictures[OFF]):.2f}x as fast without it."
        return Recommendation(text, replace(chosen, enabled=False) if chosen.enabled else None)

    changes = {
        key: value for name in better for key, value in vars(tried[name]).items() if value != vars(tried[ON])[key]
    }
    best = replace(_without_brakes(chosen), enabled=True, vae=True, **changes)
    if OFF in wrong:
        finding = "with FastNorm off, the VAE overflows and gives a black picture."
    elif OFF not in pictures:
        finding = "off was not timed, as half precision on a CPU takes hours without FastNorm."
    elif _beats(fastest, pictures[OFF]):
        gain = median(pictures[OFF]) / median(fastest)
        finding = f"a picture of {_STEPS} steps is {gain:.2f}x as fast as with FastNorm off."
    else:
        best, finding = _without_brakes(chosen), "for a whole picture, on and off are within the noise."
    text = f"{'Keep' if best == chosen else 'Change'} your settings: {finding}"
    return Recommendation(text, None if best == chosen else best)


def _beats(these: list[float], those: list[float]) -> bool:
    """By more than the noise: in every round."""
    return max(these) < min(those) and median(these) * _LEAST_GAIN < median(those)
