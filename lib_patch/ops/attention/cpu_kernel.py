"""The Numba source of attention, in float32. It never builds more than a chunk's scores.

Layout. A vector's lanes are queries, so no head size wastes a lane, and the softmax needs no sum across lanes. `q` and
`y` are (head, block, size, BLOCK), and `q` is scaled so that a weight is a power of two.
`k` and `v` are (head, key, size).

A task is one block of one head. For each chunk of keys it finds the scores, turns them into weights relative to the
highest score so far, and adds the weighted values to its sums, which shrink when that highest score rises. One thread
does a whole task, so the bits do not depend on the number of threads.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import carray, from_dtype, types

from ...runtime.cpu import simd
from ...runtime.cpu.simd import FP32, HAS_AVX512, LANES, inlined, larger, load, multiply_add, splat, store
from .cpu_job import BLOCK, CHUNK, SCRATCH, STEP, Job

SIGNATURE = types.void(types.CPointer(from_dtype(np.dtype(Job))))
ROWS, VECTORS = (STEP, BLOCK // LANES) if HAS_AVX512 else (STEP // 2, 1)  # as many sums as the registers hold
HIGHEST, TOTAL, SHRINK = (row * BLOCK for row in range(CHUNK, CHUNK + 3))  # in the scratch, after the scores
LEAST = -80.0  # a weight of 2^-80 adds nothing, and smaller ones would make denormals, which are slow

_score = simd.strided_product(ROWS, VECTORS, BLOCK, transposed=False)
_weigh = simd.strided_product(ROWS, VECTORS, BLOCK, transposed=True)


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
        weight = simd.power_of_two(power, FP32)
        store(scratch, FP32, key * BLOCK + lane, LANES, weight)
        total = total + (weight if HAS_AVX512 else weight + (power - power))  # or its power would drop a NaN
    shrink = simd.power_of_two(larger(splat(LEAST), before - highest), FP32)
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
            for lane in range(0, BLOCK, VECTORS * LANES):
                _score(scratch + 4 * (key * BLOCK + lane), k + 4 * (first + key) * size, size, q + 4 * lane, size, 0)
        for lane in range(0, BLOCK, LANES):
            _to_weights(scratch, count, lane)
        for row in range(0, size, ROWS):
            for lane in range(0, BLOCK, VECTORS * LANES):
                shrink = scratch + 4 * (SHRINK + lane) if first else 0
                _weigh(
                    y + 4 * (row * BLOCK + lane), v + 4 * (first * size + row), size, scratch + 4 * lane, count, shrink
                )
    for lane in range(0, BLOCK, LANES):
        inverse = splat(1.0) / load(scratch, FP32, TOTAL + lane, LANES)
        for at in range(lane, size * BLOCK, BLOCK):
            store(y, FP32, at, LANES, load(y, FP32, at, LANES) * inverse)


def worker_for(kind: int, source_digest: str) -> Callable[[Any], None]:
    """The function that each thread runs."""

    def worker(jobs: Any) -> None:
        _ = source_digest  # Numba's cache key covers a closure's values, but no source file besides this one
        job = carray(jobs, 1)[0]
        scratch = job.scratch + 4 * SCRATCH * simd.take_ticket(job.counters)
        while True:
            task = simd.take_ticket(job.counters + 8)
            if task >= job.heads * job.blocks:
                break
            block, head = 4 * task * job.size * BLOCK, 4 * (task // job.blocks) * job.padded_keys * job.size
            _attend(job.q + block, job.k + head, job.v + head, job.y + block, scratch, job.keys, job.size)

    return worker
