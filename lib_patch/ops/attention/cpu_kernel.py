"""The Numba source of attention, in float32. It never builds more than a chunk's scores.

Layout. A vector's lanes are queries, so no head size wastes a lane, and the softmax needs no sum across lanes. A task
copies its queries to (size, BLOCK), scaled so that a weight is a power of two, and keeps its sums in that order too.
`k` and `v` are (sample, head, key, size), and `y` is (sample, query, head, size).

A task is one block of one head. For each chunk of keys it finds the scores, turns them into weights relative to the
highest score so far, and adds the weighted values to its sums, which shrink when that highest score rises. One thread
does a whole task, so the bits do not depend on the number of threads.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import carray, from_dtype, types

from ...runtime.cpu import matrices, simd
from ...runtime.cpu.curves import moderate_power_of_two
from ...runtime.cpu.simd import FP32, HAS_AVX512, LANES, inlined, larger, load, multiply_add, splat, store
from .cpu_job import BLOCK, CHUNK, SCRATCH, STEP, Job

SIGNATURE = types.void(types.CPointer(from_dtype(np.dtype(Job))))
ROWS, COLUMNS = (STEP, BLOCK) if HAS_AVX512 else (STEP // 2, BLOCK // 2)  # as many sums as the registers hold
HIGHEST, TOTAL, SHRINK = (row * BLOCK for row in range(CHUNK, CHUNK + 3))  # in the scratch, after the scores
LEAST = -80.0  # a weight of 2^-80 adds nothing, and smaller ones would make denormals, which are slow

_score = matrices.strided_product(ROWS, COLUMNS, BLOCK, transposed=False)
_weigh = matrices.strided_product(ROWS, COLUMNS, BLOCK, transposed=True)


@inlined
def _to_weights(scratch: int, keys: int, lane: int) -> None:
    """For one vector of queries."""
    before = highest = other = load(scratch, FP32, HIGHEST + lane, LANES)
    for key in range(0, keys, 2):  # two chains, as each comparison waits for the last
        highest = larger(load(scratch, FP32, key * BLOCK + lane, LANES), highest)
        other = larger(load(scratch, FP32, min(key + 1, keys - 1) * BLOCK + lane, LANES), other)
    highest, total = larger(highest, other), splat(0.0)
    for key in range(keys):
        power = larger(splat(LEAST), load(scratch, FP32, key * BLOCK + lane, LANES) - highest)
        weight = moderate_power_of_two(power)
        store(scratch, FP32, key * BLOCK + lane, LANES, weight)
        total = total + weight
    shrink = moderate_power_of_two(larger(splat(LEAST), before - highest))
    store(scratch, FP32, HIGHEST + lane, LANES, highest)
    store(scratch, FP32, SHRINK + lane, LANES, shrink)
    store(scratch, FP32, TOTAL + lane, LANES, multiply_add(load(scratch, FP32, TOTAL + lane, LANES), shrink, total))


@inlined
def _attend(q: int, k: int, v: int, y: int, scratch: int, keys: int, size: int) -> None:
    for lane in range(0, BLOCK, LANES):
        store(scratch, FP32, HIGHEST + lane, LANES, splat(-3e38))
        store(scratch, FP32, TOTAL + lane, LANES, splat(0.0))
    for first in range(0, keys, CHUNK):
        count = min(CHUNK, keys - first)
        for key in range(0, count, ROWS):
            for lane in range(0, BLOCK, COLUMNS):
                _score(scratch + 4 * (key * BLOCK + lane), k + 4 * (first + key) * size, size, q + 4 * lane, size, 0)
        for lane in range(0, BLOCK, LANES):
            _to_weights(scratch, count, lane)
        for row in range(0, size, ROWS):
            for lane in range(0, BLOCK, COLUMNS):
                shrink = scratch + 4 * (SHRINK + lane) if first else 0
                _weigh(
                    y + 4 * (row * BLOCK + lane), v + 4 * (first * size + row), size, scratch + 4 * lane, count, shrink
                )
    for lane in range(0, BLOCK, LANES):
        inverse = splat(1.0) / load(scratch, FP32, TOTAL + lane, LANES)
        for at in range(lane, size * BLOCK, BLOCK):
            store(y, FP32, at, LANES, load(y, FP32, at, LANES) * inverse)


@inlined
def _run_task(job: Any, scratch: int, sample: int, head: int, first: int) -> None:
    """Lanes past the last query repeat it."""
    size, count = job.size, min(BLOCK, job.queries - first)
    q, y, scale = simd.float32s(job.q), simd.float32s(job.y), np.float32(1 / (np.log(2) * np.sqrt(size)))
    block, sums = scratch + 4 * SCRATCH, scratch + 4 * (SCRATCH + size * BLOCK)
    for lane in range(BLOCK):
        start = sample * job.sample_step + head * job.head_step + (first + min(lane, count - 1)) * job.query_step
        for i in range(size):
            simd.float32s(block)[i * BLOCK + lane] = q[start + i * job.number_step] * scale
    offset = 4 * (sample * job.heads + head) * job.padded_keys * size
    _attend(block, job.k + offset, job.v + offset, sums, scratch, job.keys, size)
    for lane in range(count):
        start = ((sample * job.queries + first + lane) * job.heads + head) * size
        for i in range(size):
            y[start + i] = simd.float32s(sums)[i * BLOCK + lane]


def worker_for(kind: int, source_digest: str) -> Callable[[Any], None]:
    """The function that each thread runs."""

    def worker(jobs: Any) -> None:
        _ = source_digest  # Numba's cache key covers a closure's values, but no source file besides this one
        job = carray(jobs, 1)[0]
        scratch = job.scratch + 4 * (SCRATCH + 2 * job.size * BLOCK) * simd.take_ticket(job.counters)
        while True:
            head, block = divmod(simd.take_ticket(job.counters + 8), (job.queries + BLOCK - 1) // BLOCK)
            if head >= job.samples * job.heads:
                break
            _run_task(job, scratch, head // job.heads, head % job.heads, block * BLOCK)

    return worker
