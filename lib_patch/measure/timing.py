"""Time several functions, the contenders, against each other fairly on a noisy machine."""

import random
import statistics
import time
from collections.abc import Callable, Mapping

import torch

Contenders = Mapping[str, Callable[[], object]]


def race(contenders: Contenders, rounds: int, device: torch.device) -> dict[str, float]:
    """Return each contender's median seconds per call, from turns of 5 ms."""
    return {name: statistics.median(times) for name, times in sample(contenders, rounds, device, 0.005).items()}


def sample(contenders: Contenders, rounds: int, device: torch.device, seconds: float) -> dict[str, list[float]]:
    """Return each contender's seconds per call, for each round.

    A round gives each a turn, in a fresh order. A turn is one untimed call, so that nobody pays for
    what the last contender did to the cache and the allocator, then `seconds` of calls, or one if it is longer.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(contenders), len(contenders)):
            _finish(contenders[name], 1, device)
            calls, elapsed, start = 0, 0.0, time.perf_counter()
            while elapsed < seconds:
                calls += _finish(contenders[name], max(calls, 1), device)  # doubling keeps the waits for a GPU few
                elapsed = time.perf_counter() - start
            samples[name].append(elapsed / calls)
    return samples


def _finish(contender: Callable[[], object], calls: int, device: torch.device) -> int:
    for _ in range(calls):
        contender()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type in ("mps", "xpu"):
        getattr(torch, device.type).synchronize()
    return calls


def as_graph(call: Callable[[], object]) -> Callable[[], None]:
    """Record a warmed-up call's GPU work, to be replayed with no Python between its kernels."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay
