"""Choose which settings "Measure on this machine" tries, and which of them it recommends."""

from dataclasses import replace
from statistics import median
from typing import NamedTuple

from modules import devices

from ...runtime.cuda import cards, cudnn_attention
from .. import fp16_sums
from ..hosts import Host
from ..settings import Settings, name_changes
from .comparison import Entry

OFF, ON, INEXACT = "FastNorm off", "FastNorm on", "On, with less exact sums"
REPLAYED = "On, with replay"
_LEAST_GAIN = 1.02
_PLAIN_GAIN = 1.1  # which a reader of the chart would not take for a tie
_MOST_DIFFERENCE = 0.05  # bfloat16's rounding alone stays well below this
_STEPS = 20  # in a usual picture, which has one VAE decode


class Recommendation(NamedTuple):
    text: str
    settings: Settings | None = None
    """The settings that Apply would store, or None if there is nothing to change."""

    def verdict(self, chosen: Settings, *, is_applied: bool) -> str:
        """Return the finding, and every change that Apply makes to the `chosen` settings."""
        if self.settings is None:
            return self.text
        changes = name_changes(chosen, self.settings)
        return f"{self.text} Applied: {changes}." if is_applied else f"{self.text} Apply will {changes}."


def contenders(chosen: Settings, host: Host, *, is_channels_last: bool, has_off: bool) -> dict[str, Settings]:
    """Return the settings to race, by name: off, on as the user has it, and on with one setting changed.

    The others must match the output of the first. Only one contender is replayed, as `auto` takes several steps to
    decide after each switch.
    """
    on = replace(_without_brakes(chosen), enabled=True, vae=True, fp16_sums=False, replay="off")
    found = {OFF: replace(on, enabled=False)} if has_off else {}
    layout = "off" if is_channels_last else "on"
    found[ON] = on
    if cards.nvidia(devices.device):
        found[REPLAYED] = replace(on, replay="on")
    found[f"On, channels-last {layout}"] = replace(on, channels_last=layout)
    if not host.why_half_mode_is_fixed():
        found[f"On, half mode {'off' if on.half_mode else 'on'}"] = replace(on, half_mode=not on.half_mode)
    if host.can_choose_attention():
        whose = "the WebUI's" if on.attention else "SDP"
        found[f"On, {whose} attention"] = replace(on, attention=not on.attention)
    if cudnn_attention.is_wanted(devices.device):
        whose = "torch's" if on.cudnn_attention else "cuDNN's"
        found[f"On, {whose} attention kernel"] = replace(on, cudnn_attention=not on.cudnn_attention)
    if fp16_sums.obstacle(devices.device) is None:
        found[INEXACT] = replace(on, fp16_sums=True)
    return found


def _without_brakes(chosen: Settings) -> Settings:
    """Return the settings without the naive backend and with packing on a CPU, as the opposites can only be slower."""
    return replace(chosen, backend="auto", pack=chosen.pack or devices.device.type == "cpu")


def for_the_vae(tried: dict[str, Settings]) -> dict[str, Settings]:
    """Return the contenders that matter to the VAE, which only "Use FastNorm" and the layout reach."""
    return {name: settings for name, settings in tried.items() if name in (OFF, ON) or "channels-last" in name}


def for_half_mode(full: Entry, half: Entry, way: str) -> str | None:
    """Return the `way` to half mode with its reason, if half precision has won its race against float32."""
    if not _beats(half.samples, full.samples) or half.difference is None or half.difference > _MOST_DIFFERENCE:
        return None
    return f"sample layers are {_gain(half.samples, full.samples)} as fast in half mode. To get it, {way}"


def recommend(
    chosen: Settings,
    tried: dict[str, Settings],
    steps: list[Entry],
    decodes: list[Entry],
    half_mode: str | None = None,
) -> Recommendation:
    """Choose by the time of a whole picture. Each change that beats the user's settings is taken, if it is as exact.

    The verdict opens with its advice and the reason for that. What else was found follows. `half_mode` is the finding
    of `for_half_mode`, which Apply cannot act on.
    """
    exact = [entry for entry in steps + decodes if entry.name != INEXACT]
    if exact[0].difference is None:
        return Recommendation(f"The model gives NaNs even with {exact[0].name}, so the outputs cannot be compared.")
    wrong = {entry.name for entry in exact if entry.difference is None or entry.difference > _MOST_DIFFERENCE}
    if ON in wrong:
        return _against(chosen, "the outputs differ by more than rounding explains. Please report this.")

    decode = {entry.name: entry.seconds for entry in decodes}
    pictures = {
        entry.name: [_STEPS * seconds + decode.get(entry.name, decode.get(ON, 0)) for seconds in entry.samples]
        for entry in steps
        if entry.name not in (*wrong, INEXACT)
    }
    better = [name for name in pictures if name != OFF and _beats(pictures[name], pictures[ON])]
    winner = min((ON, *better), key=lambda name: median(pictures[name]))
    if OFF in pictures and _beats(pictures[OFF], pictures[winner]):
        return _against(chosen, f"a picture is {_gain(pictures[OFF], pictures[winner])} as fast without it.")

    races = [("picture", pictures, name, winner) for name in pictures] + [("picture", pictures, winner, OFF)]
    vae_times = {entry.name: entry.samples for entry in decodes}
    doubt = _doubt(races + [("VAE decode", vae_times, ON, OFF)] * (not chosen.vae))
    if OFF in wrong:
        gain = "with FastNorm off, the VAE overflows and gives a black picture."
    elif OFF not in pictures:
        gain = "half precision on a CPU takes hours without FastNorm."
    elif _beats(pictures[winner], pictures[OFF]):
        gain = f"a picture of {_STEPS} steps is {_gain(pictures[winner], pictures[OFF])} as fast as with FastNorm off."
    else:
        gain = None

    best, reasons = _without_brakes(chosen), []
    if gain and not chosen.enabled:
        best = replace(best, enabled=True)
        reasons.append(gain)
    if best.backend != chosen.backend:
        reasons.append("the naive backend is slower than no FastNorm at all.")
    if best.pack != chosen.pack:
        reasons.append("packed weights are faster on a CPU.")
    if best.enabled and not chosen.vae:
        if gain and OFF not in pictures and (OFF in wrong or OFF not in vae_times):
            best = replace(best, vae=True)
            reasons.append(gain)
        elif OFF in vae_times and _beats(vae_times[ON], vae_times[OFF]):
            best = replace(best, vae=True)
            reasons.append(f"a VAE decode is {_gain(vae_times[ON], vae_times[OFF])} as fast with FastNorm.")
    if best.enabled and chosen.replay == "off" and REPLAYED in better:
        best = replace(best, replay="auto")
        reasons.append(f"“{REPLAYED}” is {_gain(pictures[REPLAYED], pictures[ON])} as fast as “{ON}”.")
    if best.enabled and chosen.replay == "on" and REPLAYED in pictures and _beats(pictures[ON], pictures[REPLAYED]):
        best = replace(best, replay="auto")
        reasons.append(f"“{ON}” is {_gain(pictures[ON], pictures[REPLAYED])} as fast as “{REPLAYED}”.")
    for name in (name for name in better if best.enabled and name != REPLAYED):
        best = replace(
            best, **{key: value for key, value in vars(tried[name]).items() if value != vars(tried[ON])[key]}
        )
        reasons.append(f"“{name}” is {_gain(pictures[name], pictures[ON])} as fast as “{ON}”.")

    if reasons:
        return Recommendation(_verdict("Change your settings", *reasons, gain, doubt, half_mode), best)
    if half_mode:
        return Recommendation(_verdict("Change your flags", half_mode, gain, doubt))
    if doubt:
        return Recommendation(_verdict("Measure again", doubt, gain))
    if OFF not in pictures:
        return Recommendation(_verdict("Keep your settings", "no other setting was faster.", gain))
    return Recommendation(
        _verdict("Keep your settings", gain or "for a whole picture, on and off are within the noise.")
    )


def _against(chosen: Settings, reason: str) -> Recommendation:
    if chosen.enabled:
        return Recommendation(_verdict("Turn FastNorm off", reason), replace(chosen, enabled=False))
    return Recommendation(_verdict("Leave FastNorm off", reason))


def _verdict(advice: str, *sentences: str | None) -> str:
    """Join the advice, its reason and the other sentences, each of which is said once."""
    reason, *others = dict.fromkeys(filter(None, sentences))
    return " ".join([f"{advice}: {reason}", *(sentence[0].upper() + sentence[1:] for sentence in others)])


def _doubt(races: list[tuple[str, dict[str, list[float]], str, str]]) -> str | None:
    """Return a sentence on the first race in which a row looks plainly faster than another, and yet did not beat it."""
    for what, times, name, other in races:
        these, those = times.get(name), times.get(other)
        if these and those and median(these) * _PLAIN_GAIN < median(those) and not _beats(these, those):
            return (
                f"the rounds were too uneven to choose by. A {what} with “{name}” was {_gain(these, those)} as fast as "
                f"with “{other}”, but their times overlap. Close other programs before you measure again."
            )
    return None


def _gain(these: list[float], those: list[float]) -> str:
    return f"{median(those) / median(these):.2f}x"


def _beats(these: list[float], those: list[float]) -> bool:
    """Return whether `these` times are shorter than `those` by more than the noise, which means in every round."""
    return max(these) < min(those) and median(these) * _LEAST_GAIN < median(those)
