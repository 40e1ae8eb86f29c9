"""Time contenders fairly on a noisy machine."""

import random
import statistics
import time
from collections.abc import Callable, Mapping

_SAMPLE_SECONDS = 0.005


def race(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Return each contender's median seconds a call.

    A round gives each a turn, in a fresh order. A turn is one untimed call, so that nobody pays for
    what the last contender did to the cache and the allocator, then 5 ms of calls, or one if it is longer.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(contenders), len(contenders)):
            contender = contenders[name]
            contender()
            calls, elapsed, start = 0, 0.0, time.perf_counter()
            while elapsed < _SAMPLE_SECONDS:
                contender()
                calls, elapsed = calls + 1, time.perf_counter() - start
            samples[name].append(elapsed / calls)
    return {name: statistics.median(times) for name, times in samples.items()}
