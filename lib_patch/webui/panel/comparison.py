"""Race one call of a model under several settings."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...measure import peak, timing
from ...ops.convolution import packs
from ...patching import replay
from ...runtime import torch_compat
from ...runtime.cuda import graphs
from ..settings import Settings

ROUNDS = 3
_TURN_SECONDS = 0.5
_SLOW_SECONDS = 5  # a call that takes longer is timed once


class Entry(NamedTuple):
    """The result of one contender: its times in seconds, its peak memory and how far its output differs."""

    name: str
    samples: list[float]
    peak_bytes: int
    difference: float | None
    """The relative distance from the first output that holds no NaN, or None if this entry's output holds a NaN."""
    note: str | None = None
    """What the row's name does not tell, such as how much of the step was replayed."""

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)


def run(
    model: nn.Module,
    call: Callable[[], Tensor],
    device: torch.device,
    settings: dict[str, Settings],
    *,
    switch_to: Callable[[Settings], None],
    on_progress: Callable[[float, str], None],
) -> list[Entry]:
    """Time `call` under each of the `settings`. The first output with no NaN is the reference for the others."""
    turns, current = 0, None

    def call_under(name: str) -> Tensor:
        nonlocal turns, current
        if name != current:
            on_progress(turns / (len(settings) * (ROUNDS + 1)), name)
            switch_to(settings[name])
            turns, current = turns + 1, name
            for _ in range(replay.PREPARING_CALLS if settings[name].replay == "on" else 0):
                call()
        return call()

    calls = {name: lambda name=name: call_under(name) for name in settings}
    peaks, outputs, samples, notes = {}, {}, {}, {}
    for name, contender in calls.items():
        outputs[name] = torch_compat.tree_flatten(contender())[0][0].float().cpu()  # diffusers returns a tuple
        start = time.perf_counter()
        peaks[name] = peak.on_device(contender, device) + sum(map(packs.size, model.modules())) + graphs.held(device)
        if settings[name].replay == "on":
            notes[name] = f"it replayed {replay.describe(model)}"
        samples[name] = [time.perf_counter() - start]
    if device.type != "cpu" or max(samples.values())[0] < _SLOW_SECONDS:
        samples = timing.sample(calls, ROUNDS, device, _TURN_SECONDS)  # a turn's untimed call does the switch
    reference = next((y for y in outputs.values() if y.isfinite().all()), outputs[name])  # stock's VAE may overflow
    return [
        Entry(name, samples[name], peaks[name], difference(outputs[name], reference), notes.get(name))
        for name in settings
    ]


def difference(output: Tensor, reference: Tensor) -> float | None:
    share = ((output - reference).norm() / reference.norm()).item()
    return share if math.isfinite(share) else None


def summary(title: str, entries: list[Entry]) -> dict[str, Any]:
    """Return the entries as the table that the panel draws."""
    rows = [
        {"name": entry.name, "seconds": entry.seconds, "peak_bytes": entry.peak_bytes, "difference": entry.difference}
        | {"note": entry.note}
        for entry in entries
    ]
    return {"title": title, "rows": rows}
