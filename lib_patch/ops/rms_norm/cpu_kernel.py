"""The Numba source of the root-mean-square norm. It reads each pixel twice, the second time from the cache."""

from collections.abc import Callable

import numpy as np

from ...runtime.cpu import simd
from ...runtime.cpu.curves import silu_divisor
from ...runtime.cpu.simd import FP32, LANES, Vector, inlined, load, multiply_add, splat, store
from .cpu_job import Job


@inlined
def _write(held: tuple[int, int, int, int], kind: int, first: int, channel: int, count: int, scale: Vector) -> None:
    x, y, weight, silu = held
    value = load(x, kind, first + channel, count) * scale * load(weight, FP32, channel, count)
    store(y, kind, first + channel, count, value / silu_divisor(value, kind) if silu else value)


@inlined
def _normalise(held: tuple[int, int, int, int], kind: int, first: int, channels: int, eps: float) -> None:
    whole, squares = channels - channels % LANES, splat(0.0)
    for channel in range(0, whole, LANES):
        value = load(held[0], kind, first + channel, LANES)
        squares = multiply_add(value, value, squares)
    if whole < channels:
        value = load(held[0], kind, first + whole, channels - whole)
        squares = multiply_add(value, value, squares)
    total = simd.total(squares)
    scale = splat(1 / np.sqrt(total / channels + 0 * total + eps))  # an overflow must show as NaN
    for channel in range(0, whole, LANES):
        _write(held, kind, first, channel, LANES, scale)
    if whole < channels:
        _write(held, kind, first, whole, channels - whole, scale)


def worker_for(kind: int) -> Callable[[Job], None]:
    """Return the function that each thread runs, which takes the job's tasks until none is left."""

    def worker(job: Job) -> None:
        held, channels, eps = (job.x, job.y, job.weight, job.silu), job.channels, job.eps
        while True:
            first = simd.take_ticket(job.counter) * job.task_pixels
            if first >= job.pixels:
                return
            for pixel in range(first, min(first + job.task_pixels, job.pixels)):
                _normalise(held, kind, pixel * channels, channels, eps)

    return worker
