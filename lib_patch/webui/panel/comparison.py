"""Race one call of a model under several settings, and say what came of it."""

import dataclasses
import math
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...measure import peak, timing
from ...ops.convolution import packs
from ..settings import Settings

ROUNDS = 3
_TURN_SECONDS = 0.5
_LEAST_GAIN = 1.02
_MOST_DIFFERENCE = 0.05  # bfloat16's rounding alone stays well below this
OFF, ON = "FastNorm off", "FastNorm on"


class Entry(NamedTuple):
    name: str
    samples: list[float]
    peak_bytes: int
    difference: float | None
    """From the output with FastNorm off, as a share of that. None if either holds a NaN."""

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    def beats(self, other: "Entry") -> bool:
        """By more than the noise: in every round."""
        return max(self.samples) < min(other.samples) and self.seconds * _LEAST_GAIN < other.seconds


def contenders(chosen: Settings, is_channels_last: bool) -> dict[str, Settings]:
    """Off, on with the user's settings, and on in the other layout, which suits some cards better."""
    on = dataclasses.replace(chosen, enabled=True, vae=True)
    other = "off" if is_channels_last else "on"
    return {
        OFF: dataclasses.replace(chosen, enabled=False),
        ON: on,
        f"{ON}, channels-last {other}": dataclasses.replace(on, channels_last=other),
    }


def run(
    model: nn.Module,
    call: Callable[[], Tensor],
    device: torch.device,
    settings: dict[str, Settings],
    switch_to: Callable[[Settings], None],
    on_progress: Callable[[float, str], None],
) -> list[Entry]:
    """The first of `settings` gives the output that the others are compared with."""
    turns, current = 0, None

    def call_under(name: str) -> Tensor:
        nonlocal turns, current
        if name != current:
            on_progress(turns / (len(settings) * (ROUNDS + 1)), name)
            switch_to(settings[name])
            turns, current = turns + 1, name
        return call()

    calls = {name: lambda name=name: call_under(name) for name in settings}
    peaks, outputs = {}, {}
    for name, contender in calls.items():
        outputs[name] = contender().float().cpu()
        peaks[name] = peak.on_device(contender, device) + sum(map(packs.size, model.modules()))
    samples = timing.sample(calls, ROUNDS, device, _TURN_SECONDS)  # a turn's untimed call does the switch
    reference = next(iter(outputs.values()))
    return [Entry(name, samples[name], peaks[name], _difference(outputs[name], reference)) for name in settings]


def _difference(output: Tensor, reference: Tensor) -> float | None:
    share = ((output - reference).norm() / reference.norm()).item()
    return share if math.isfinite(share) else None


def summary(title: str, entries: list[Entry]) -> dict[str, Any]:
    """For the panel."""
    rows = [
        {"name": entry.name, "seconds": entry.seconds, "peak_bytes": entry.peak_bytes, "difference": entry.difference}
        for entry in entries
    ]
    return {"title": title, "rows": rows, "verdict": verdict(*entries)}


def verdict(off: Entry, on: Entry, other_layout: Entry) -> str:
    if off.difference is None:
        return "The model gives NaNs even with FastNorm off, so the outputs cannot be compared."
    if any(entry.difference is None or entry.difference > _MOST_DIFFERENCE for entry in (on, other_layout)):
        return "The outputs differ by more than rounding explains. Turn FastNorm off, and please report this."
    best = other_layout if other_layout.beats(on) else on
    if best.beats(off):
        return f"{best.name} is faster: {off.seconds / best.seconds:.2f}x the speed of off."
    if off.beats(best):
        return f"{OFF} is faster: {best.seconds / off.seconds:.2f}x the speed of on."
    return "Neither is clearly faster: the difference is within the noise."
