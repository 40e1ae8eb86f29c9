"""Time a few steps, to decide whether the setting `auto` replays.

Replay pays only where the card waits for the CPU to queue its work. So `auto` replays only where such waiting was seen,
and only for as long as replaying is faster.
"""

import time
from collections.abc import Callable
from typing import TypeVar

import torch

WAITS_BELOW = 1.15
"""A card that finishes a step within this multiple of the time that the CPU took to queue the step was waiting."""
PAYS_BELOW, SAMPLES = 0.97, 3
"""The best of SAMPLES replayed steps must take at most the share PAYS_BELOW of a usual step's time."""
LOOK_AGAIN = 500
"""A verdict against replay stands for this many steps."""

_Result = TypeVar("_Result")


class Pace:
    """The timings of one model's steps on tensors of one shape. Timing waits for the card, so few steps are timed."""

    def __init__(self) -> None:
        self.why_not: str | None = "FastNorm is timing the first steps"
        self._steps, self._usual = 0, 0.0
        self._replayed: list[float] = []
        self._was_replayed = False

    def is_timing_the_usual_step(self) -> bool:
        """Return whether this is the second step, which is timed because the first is slow for other reasons."""
        return self._steps == 1

    def run(self, step: Callable[[], _Result], is_replayed: Callable[[], bool]) -> _Result:
        """Run a step, and time it if a verdict is due.

        `is_replayed` tells afterwards whether the step has replayed something and has prepared nothing.
        """
        if self.is_timing_the_usual_step():
            result, queuing, self._usual = _timed(step)
            self.why_not = None if self._usual < WAITS_BELOW * queuing else "the card does not wait for the processor"
            self._replayed = []
        elif self._was_replayed and len(self._replayed) < SAMPLES:
            result, _, seconds = _timed(step)
            self._replayed += [seconds] * is_replayed()
            if len(self._replayed) == SAMPLES and min(self._replayed) > PAYS_BELOW * self._usual:
                self.why_not = "replaying was no faster on this card"
        else:
            result = step()
        self._was_replayed = is_replayed()
        self._steps = 1 if self.why_not and self._steps >= LOOK_AGAIN else self._steps + 1
        return result


def _timed(step: Callable[[], _Result]) -> tuple[_Result, float, float]:
    """Return the step's result, the seconds that the CPU took to queue it, and the seconds until the card finished."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.current_stream().synchronize()
    began = time.perf_counter()
    start.record()
    result = step()
    end.record()
    queuing = time.perf_counter() - began
    end.synchronize()
    return result, queuing, max(queuing, start.elapsed_time(end) / 1e3)
