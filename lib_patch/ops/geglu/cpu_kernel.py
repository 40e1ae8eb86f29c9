"""The Numba source of GEGLU. A row of the input holds a row's values, then its gates."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import carray, from_dtype, types

from ...runtime.cpu import simd
from ...runtime.cpu.simd import FP32, LANES, inlined, load, multiply_add, splat, store
from .cpu_job import Job

SIGNATURE = types.void(types.CPointer(from_dtype(np.dtype(Job))))


@inlined
def _gelu(gate: Any) -> Any:
    """max(g, 0) - |g| erfc(|g| / sqrt 2) / 2, by formula 7.1.26 of Abramowitz and Stegun: erfc to within 1.5e-7."""
    size = simd.leak(gate, splat(-1.0))
    t = splat(1.0) / multiply_add(size, splat(0.3275911 * 0.70710678), splat(1.0))
    p = multiply_add(t, splat(1.061405429 / 2), splat(-1.453152027 / 2))
    p = multiply_add(t, p, splat(1.421413741 / 2))
    p = multiply_add(t, p, splat(-0.284496736 / 2))
    p = multiply_add(t, p, splat(0.254829592 / 2))
    tail = t * p * simd.power_of_two(gate * gate * splat(-1.44269504 / 2), FP32)
    return simd.leak(gate, splat(0.0)) - size * tail


@inlined
def _write(x: int, y: int, kind: int, width: int, row: int, column: int, count: int) -> None:
    at = 2 * row * width + column
    store(y, kind, row * width + column, count, load(x, kind, at, count) * _gelu(load(x, kind, at + width, count)))


def worker_for(kind: int, source_digest: str) -> Callable[[Any], None]:
    """The function that each thread runs, specialised for one element kind."""

    def worker(jobs: Any) -> None:
        _ = source_digest  # Numba's cache key covers a closure's values, but no source file besides this one
        job = carray(jobs, 1)[0]
        x, y, width = job.x, job.y, job.width
        whole = width - width % LANES
        while True:
            first = simd.take_ticket(job.counter) * job.task_rows
            if first >= job.rows:
                break
            for row in range(first, min(first + job.task_rows, job.rows)):
                for column in range(0, whole, LANES):
                    _write(x, y, kind, width, row, column, LANES)
                if whole < width:
                    _write(x, y, kind, width, row, whole, width - whole)

    return worker
