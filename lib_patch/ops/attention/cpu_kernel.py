"""The Numba source of attention. It never builds more than a chunk's scores.

Layout. A vector's lanes are queries, so no head size wastes a lane, and the softmax needs no sum across lanes. A task
copies its queries to (size, BLOCK), scaled so that a weight is a power of two, and keeps its sums in that order too.
`y` is (sample, query, head, size).

A first stage lays out each chunk of a head's keys and values as a *record*, which is rounded if the job `rounds`.
Then a task is one block of one head. For each chunk it finds the scores, turns them into weights relative to the
highest score so far, and adds the weighted values to its sums, which shrink when that highest score rises. One thread
does a whole task, so the bits do not depend on the number of threads.
"""

from collections.abc import Callable

import numpy as np

from ...runtime.cpu import matrices, rounding, simd
from ...runtime.cpu.curves import moderate_power_of_two
from ...runtime.cpu.simd import (
    FP16,
    FP32,
    HAS_AVX512,
    LANES,
    Matrix,
    get,
    inlined,
    larger,
    multiply_add,
    put,
    size_of,
    splat,
)
from .cpu_job import BLOCK, CHUNK, HEADER, LAY_OUT, STATE, STEP, Job

ROWS = STEP if HAS_AVX512 else STEP // 2  # of a product
HIGHEST, TOTAL, SHRINK = range(0, STATE, BLOCK)
SCORES, WORDS, QUERIES = (4 * (STATE + chunks * CHUNK * BLOCK) for chunks in range(3))  # bytes into the scratch
LEAST = -60.0  # a weight of 2^-60 adds nothing, and the squares of smaller ones would be denormals, which are slow
MOST_SQUARES = 1e30  # with larger numbers, a score or a sum may overflow
MOST_ERROR = 2.0**-8  # that rounding may give a score. A head with more is refused.

_score = matrices.product(ROWS, BLOCK)
_weigh = matrices.product(ROWS, BLOCK, transposed=True, shrinks=True)


@inlined
def _widen(job: Job, to: int, source: Matrix, kind: int, count: int, rows: int, factor: float) -> None:
    """Copy `count` tokens, times a factor, to `rows` rows of whole vectors. The rest is zeros."""
    size, width, squares = job.size, job.width, splat(0.0)
    for row in range(rows):
        for i in range(0, width, LANES):
            if row >= count:
                value = splat(0.0)
            elif i + LANES <= size:
                value = simd.load(source[0], kind, row * source[1] + i, LANES)
            else:
                value = simd.load(source[0], kind, row * source[1] + i, STEP)
            value = value * splat(factor)
            put(to, row * width + i, value)
            squares = multiply_add(value, value, squares)
    if not simd.total(squares) < MOST_SQUARES:
        job.is_extreme = 1


@simd.pasted
def _lay_out(job: Job, kind: int, rounds: bool, scratch: int, head: int, chunk: int) -> None:
    """Write one chunk's record.

    It has the keys' scales, the keys as (key, number), and the values as (key or pair of keys, number).
    """
    (sample, own), first, width = divmod(head, job.heads), chunk * CHUNK, job.width
    k = job.k + (sample * job.k_sample_step + own * job.k_head_step + first * job.k_token_step) * size_of(kind)
    v = job.v + (sample * job.v_sample_step + own * job.v_head_step + first * job.v_token_step) * size_of(kind)
    record, count = job.records + (head * job.chunks + chunk) * job.record_step * 4, min(CHUNK, job.keys - first)
    rows, keys, values, wide = count + -count % STEP, record + HEADER * 4, record + job.values * 4, scratch + QUERIES
    for part in range(2):
        source, to = ((k, job.k_token_step), keys) if part == 0 else ((v, job.v_token_step), values)
        _widen(job, wide if rounds else to, source, kind, count, rows, 1.0)
        if not rounds:
            continue
        if rounding.is_lopsided(source, count, job.size):
            simd.bytes_at(job.refused)[head] = job.refuses_heads = 1
        if part == 0:
            rounding.round_rows((to, width // 2), record, (wide, width), FP32, rows, width)
            scales = simd.float32s(record)
            scales[CHUNK] = 0
            for key in range(count):
                scales[CHUNK] = max(scales[CHUNK], scales[key])
        else:
            for i in range(0, 4 * width, 4 * LANES):
                rounding.round_columns((to + i, width), (wide + i, width), rows)


@inlined
def _to_weights(scratch: int, kind: int, rounds: bool, keys: int, lane: int) -> None:
    """Turn scores into softmax weights, for one vector of queries and an even number of keys."""
    scores = scratch + SCORES + 4 * lane
    before = highest = other = get(scratch, HIGHEST + lane)
    for at in range(0, keys * BLOCK, 2 * BLOCK):  # two chains, as each comparison waits for the last
        highest, other = larger(get(scores, at), highest), larger(get(scores, at + BLOCK), other)
    highest = larger(highest, other)
    total = squares = other_squares = splat(0.0)
    for at in range(0, keys * BLOCK, 2 * BLOCK):
        a = moderate_power_of_two(larger(splat(LEAST), get(scores, at) - highest), kind)
        b = moderate_power_of_two(larger(splat(LEAST), get(scores, at + BLOCK) - highest), kind)
        put(scores, at, a)
        put(scores, at + BLOCK, b)
        total, squares, other_squares = total + (a + b), multiply_add(a, a, squares), multiply_add(b, b, other_squares)
    if rounds:
        words = scratch + WORDS + 4 * lane, BLOCK
        rounding.pack_columns(words, (scores, BLOCK), keys, rounding.scales_for(squares, other_squares))
    shrink = moderate_power_of_two(larger(splat(LEAST), before - highest), kind)
    put(scratch, HIGHEST + lane, highest)
    put(scratch, SHRINK + lane, shrink)
    put(scratch, TOTAL + lane, multiply_add(get(scratch, TOTAL + lane), shrink, total))


@simd.pasted
def _attend(job: Job, kind: int, rounds: bool, scratch: int, records: int, sums: int) -> None:
    size, width, scores, q = job.size, job.width, scratch + SCORES, scratch + QUERIES
    weights, key_step = scratch + WORDS if rounds else scores, width >> rounds
    for lane in range(0, BLOCK, LANES):
        put(scratch, HIGHEST + lane, splat(-3e38))
        put(scratch, TOTAL + lane, splat(0.0))
    for chunk in range(job.chunks):
        record, count = records + chunk * job.record_step * 4, min(CHUNK, job.keys - chunk * CHUNK)
        keys, values = count + -count % STEP, record + job.values * 4
        for key in range(0, keys, ROWS):
            left, scales = (record + (HEADER + key * key_step) * 4, key_step), (record + key * 4, 1)
            _score(rounds, (scores + 4 * key * BLOCK, BLOCK), left, scales, (q, BLOCK), size, 0)
        for at in range(count * BLOCK, keys * BLOCK, LANES):
            put(scores, at, splat(-3e38))
        for lane in range(0, BLOCK, LANES):
            _to_weights(scratch, kind, rounds, keys, lane)
        for row in range(0, size, ROWS):
            left, scales = (values + row * 4, width), (values + (keys // 2 * width + row) * 4, 1)
            shrink = scratch + 4 * SHRINK if chunk else 0
            _weigh(rounds, (sums + 4 * row * BLOCK, BLOCK), left, scales, (weights, BLOCK), keys, shrink)


@inlined
def _round_queries(job: Job, q: int, records: int) -> bool:
    """Round the queries in place, and return whether their scores will be exact enough."""
    key_scale, excess = np.float32(0), splat(0.0)
    for chunk in range(job.chunks):
        key_scale = max(key_scale, simd.float32s(records)[chunk * job.record_step + CHUNK])
    for lane in range(q, q + 4 * BLOCK, 4 * LANES):
        rounding.round_columns((lane, BLOCK), (lane, BLOCK), job.size)
        error = get(lane, job.size // 2 * BLOCK) * splat(key_scale * np.sqrt(rounding.NOISE))
        excess = excess + larger(splat(0.0), error - splat(MOST_ERROR))
    return simd.total(excess) == 0


@simd.pasted
def _run_task(job: Job, kind: int, rounds: bool, scratch: int, head: int, first: int) -> None:
    (sample, own), size, width, count = divmod(head, job.heads), job.size, job.width, min(BLOCK, job.queries - first)
    q, sums, rows = scratch + QUERIES, scratch + QUERIES + 4 * width * BLOCK, scratch + QUERIES + 8 * width * BLOCK
    start = job.q + (sample * job.q_sample_step + own * job.q_head_step + first * job.q_token_step) * size_of(kind)
    _widen(job, rows, (start, job.q_token_step), kind, count, BLOCK, job.scale)
    for lane in range(0, BLOCK, LANES):
        for i in range(0, size, 4):
            matrices.transpose(q + 4 * (i * BLOCK + lane), BLOCK, rows + 4 * (lane * width + i), FP32, width)
    records = job.records + head * job.chunks * job.record_step * 4
    if rounds and not _round_queries(job, q, records):
        simd.bytes_at(job.refused)[head] = job.refuses_heads = 1
        return
    _attend(job, kind, rounds, scratch, records, sums)
    for i in range(0, width, LANES):
        for lane in range(0, BLOCK, 4):
            matrices.transpose(rows + 4 * (lane * width + i), width, sums + 4 * (i * BLOCK + lane), FP32, BLOCK)
    for lane in range(count):
        inverse = splat(np.float32(1) / simd.float32s(scratch)[TOTAL + lane])
        y = job.y + ((sample * job.queries + first + lane) * job.heads + own) * size * size_of(kind)
        for i in range(0, size, STEP):
            simd.store(y, kind, i, STEP, simd.load(rows, FP32, lane * width + i, STEP) * inverse)


def worker_for(kind: int) -> Callable[[Job], None]:
    """Return the function that each thread runs, which takes the job's tasks until none is left."""

    def worker(job: Job) -> None:
        scratch, rounds = (
            job.scratch + job.scratch_bytes * simd.take_ticket(job.counters),
            kind == FP16 and job.rounds != 0,
        )
        tasks = job.chunks if job.stage == LAY_OUT else (job.queries + BLOCK - 1) // BLOCK
        while True:
            head, task = divmod(simd.take_ticket(job.counters + 8), tasks)
            if head >= job.samples * job.heads:
                return
            if simd.bytes_at(job.refused)[head]:
                continue
            if job.stage == LAY_OUT:
                _lay_out(job, kind, rounds, scratch, head, task)
            else:
                _run_task(job, kind, rounds, scratch, head, task * BLOCK)

    return worker
