"""The Numba source of the fused group norm.

Layout. A tensor is a row of equal *units*, each holding whole groups: a sample of `pixels` rows by
`channels` when channels-last, one group of `channels` planes by `pixels` when contiguous. A unit is
cut along its pixels into `chunks`.

One thread works through its share of the (unit, chunk) tasks, then helps with the others' shares.
MEASURE leaves a task's sums in its own slot of `sums`. NORMALISE adds the unit's slots in order, folds
everything into three numbers a channel, and writes the chunk. So the bits do not depend on which thread
ran what, or on how many. A unit of one chunk gets both passes in one task, while it is in the cache.

Precision. Up to BLOCK values a lane are summed in float32 as offsets from a nearby value, then moved
to float64 as offsets from the group's first element. A large mean therefore cancels nothing.
"""

from collections.abc import Callable

import numpy as np
from numba import carray, njit

from ...runtime.cpu import simd
from ...runtime.cpu.curves import silu_divisor
from ...runtime.cpu.simd import FP32, LANES, Vector, inlined, load, multiply_add, splat, store
from .cpu_job import COUNTER_BYTES, MEASURE, SCRATCH_ROWS, Job

BLOCK = 128
BAND = 8  # rows summed between one load and store of the running sums
AHEAD = 2048  # elements to prefetch by: the hardware's own prefetcher stops at every page
# A thread's scratch: float32 rows with an entry a channel, then room for its own float64 `sums`.
WEIGHT, BIAS, ADD, PIVOT, SUM, SQUARES, CENTRE, SCALE, SHIFT, OWN_SUMS = range(10)


@inlined
def _get(scratch: np.ndarray, row: int, channel: int) -> Vector:
    return load(scratch.ctypes.data, FP32, row * scratch.shape[1] + channel, LANES)


@inlined
def _put(scratch: np.ndarray, row: int, channel: int, value: Vector) -> None:
    store(scratch.ctypes.data, FP32, row * scratch.shape[1] + channel, LANES, value)


@inlined
def _fill(scratch: np.ndarray, row: int, count: int, address: int, kind: int, start: int, default: float) -> None:
    """Widen `count` elements into a scratch row. Address 0 stands for an absent argument."""
    whole = count - count % LANES if address else 0
    for c in range(0, whole, LANES):
        _put(scratch, row, c, load(address, kind, start + c, LANES))
    for c in range(whole, count, LANES):
        _put(scratch, row, c, load(address, kind, start + c, count - c) if address else splat(default))


@inlined
def _fetch_parameters(job: Job, scratch: np.ndarray, unit: int) -> None:
    first = unit * job.channels
    _fill(scratch, WEIGHT, job.channels, job.weight, job.weight_kind, first % job.sample_channels, 1.0)
    _fill(scratch, BIAS, job.channels, job.bias, job.bias_kind, first % job.sample_channels, 0.0)
    _fill(scratch, ADD, job.channels, job.add, job.add_kind, first, 0.0)


@inlined
def _sum_columns(
    x: int, channels: int, kind: int, scratch: np.ndarray, index: int, rows: int, c: int, count: int
) -> None:
    """Add `rows` rows of `count` channels to their running sums, held in registers meanwhile."""
    pivot, sum1, sum2 = _get(scratch, PIVOT, c), _get(scratch, SUM, c), _get(scratch, SQUARES, c)
    for row in range(rows):
        simd.prefetch(x, kind, index + rows * channels + c * rows + row * LANES + AHEAD)
        offset = load(x, kind, index + row * channels + c, count) - pivot
        sum1 = sum1 + offset
        sum2 = multiply_add(offset, offset, sum2)
    _put(scratch, SUM, c, sum1)
    _put(scratch, SQUARES, c, sum2)


@inlined
def _sum_rows(job: Job, kind: int, scratch: np.ndarray, index: int, rows: int) -> None:
    """Find every channel's PIVOT, SUM and SQUARES over the channels-last block at `index`."""
    x, channels = job.x, job.channels
    whole = channels - channels % LANES
    _fill(scratch, PIVOT, channels, job.x, kind, index, 0.0)
    _fill(scratch, SUM, channels, 0, kind, 0, 0.0)
    _fill(scratch, SQUARES, channels, 0, kind, 0, 0.0)
    for row in range(0, rows, BAND):
        at, band = index + row * channels, min(BAND, rows - row)
        if band == BAND:  # constants unroll the rows, and spare AVX2 a masked load, which it does lane by lane
            for c in range(0, whole, LANES):
                _sum_columns(x, channels, kind, scratch, at, BAND, c, LANES)
        else:
            for c in range(0, whole, LANES):
                _sum_columns(x, channels, kind, scratch, at, band, c, LANES)
        if whole < channels:
            _sum_columns(x, channels, kind, scratch, at, band, whole, channels - whole)


@inlined
def _sum_run(job: Job, kind: int, scratch: np.ndarray, index: int, length: int, c: int) -> None:
    """Find one channel's PIVOT, SUM and SQUARES over the contiguous block at `index`."""
    x, head = job.x, min(LANES, length)
    scratch[PIVOT, c] = simd.total(load(x, kind, index, head)) / np.float32(head)
    pivot, sum1, sum2 = splat(scratch[PIVOT, c]), splat(0.0), splat(0.0)
    whole = length - length % LANES
    for i in range(0, whole, LANES):
        simd.prefetch(x, kind, index + i + AHEAD)
        offset = load(x, kind, index + i, LANES) - pivot
        sum1 = sum1 + offset
        sum2 = multiply_add(offset, offset, sum2)
    if whole < length:
        offset = simd.keep_first(load(x, kind, index + whole, length - whole) - pivot, length - whole)
        sum1 = sum1 + offset
        sum2 = multiply_add(offset, offset, sum2)
    scratch[SUM, c] = simd.total(sum1)
    scratch[SQUARES, c] = simd.total(sum2)


@njit(fastmath={"reassoc", "contract"}, **simd.OPTIONS)
def _bank(scratch: np.ndarray, sums: np.ndarray, group: int, first: int, channels: int, pixels: int) -> None:
    """Move a block's float32 sums for some of a group's channels into its float64 sums."""
    sum1, sum2, origin = 0.0, 0.0, sums[group, 2]
    for c in range(np.uint64(first), np.uint64(first + channels)):  # unsigned: no check for negative indices
        gap = np.float64(scratch[PIVOT, c]) + scratch[ADD, c] - origin
        moved = scratch[SUM, c] + pixels * gap
        sum1 += moved
        sum2 += scratch[SQUARES, c] + gap * (scratch[SUM, c] + moved)
    sums[group, 0] += sum1
    sums[group, 1] += sum2


@inlined
def _measure(job: Job, kind: int, scratch: np.ndarray, sums: np.ndarray, base: int, start: int, stop: int) -> None:
    """Fill `sums[group]` with the sum and the sum of squares of the offsets from an origin, and that origin."""
    width = job.channels // job.groups
    for group in range(job.groups):
        sums[group, 0] = sums[group, 1] = 0.0
        sums[group, 2] = simd.total(load(job.x, kind, base + group * width, 1)) + scratch[ADD, group * width]
    if job.channels_last:
        for pixel in range(start, stop, BLOCK):
            rows = min(BLOCK, stop - pixel)
            _sum_rows(job, kind, scratch, base + pixel * job.channels, rows)
            for group in range(job.groups):
                _bank(scratch, sums, group, group * width, width, rows)
    else:
        for c in range(job.channels):
            for pixel in range(start, stop, BLOCK * LANES):
                length = min(BLOCK * LANES, stop - pixel)
                _sum_run(job, kind, scratch, base + c * job.pixels + pixel, length, c)
                _bank(scratch, sums, 0, c, 1, length)


@inlined
def _fold(job: Job, scratch: np.ndarray, unit_sums: np.ndarray) -> None:
    """Find each channel's y = (x - CENTRE) * SCALE + SHIFT.

    Folding CENTRE into SHIFT would save a subtraction, but leave a constant tensor off its bias.
    """
    width = job.channels // job.groups
    for group in range(job.groups):
        sum1, sum2 = 0.0, 0.0
        for chunk in range(job.chunks):
            sum1 += unit_sums[chunk, group, 0]
            sum2 += unit_sums[chunk, group, 1]
        offset = sum1 / (width * job.pixels)
        mean = unit_sums[0, group, 2] + offset
        variance = max(sum2 / (width * job.pixels) - offset * offset, 0.0)
        # Squares beyond float32's range must show as NaN, not as a group of zeros.
        inverse_deviation = 1.0 / np.sqrt(variance + job.eps) if np.isfinite(sum2) else np.nan
        high, low = splat(mean), splat(mean - np.float32(mean))
        for c in range(group * width, (group + 1) * width, LANES):  # the next group overwrites any excess lanes
            add = _get(scratch, ADD, c)
            centre = high - add
            taken = high - centre
            lost = (high - (centre + taken)) + (taken - add) + low  # Knuth's two-sum: what `centre` rounded away
            scale = _get(scratch, WEIGHT, c) * splat(inverse_deviation)
            _put(scratch, CENTRE, c, centre)
            _put(scratch, SCALE, c, scale)
            _put(scratch, SHIFT, c, _get(scratch, BIAS, c) - lost * scale)


@inlined
def _affine(
    held: tuple[int, int, int], kind: int, scratch: np.ndarray, index: int, count: int, c: int, channels_last: bool
) -> tuple[Vector, int]:
    """Normalise a vector of the channels from `c` on, or of channel `c`'s pixels. Return it and the next `c`."""
    x, y, channels = held
    simd.prefetch(x, kind, index + AHEAD)
    simd.prefetch(y, kind, index + AHEAD)
    if channels_last:
        centre, scale, shift = _get(scratch, CENTRE, c), _get(scratch, SCALE, c), _get(scratch, SHIFT, c)
        c = c + LANES if c + LANES < channels else 0
    else:
        centre, scale, shift = splat(scratch[CENTRE, c]), splat(scratch[SCALE, c]), splat(scratch[SHIFT, c])
    return multiply_add(load(x, kind, index, count) - centre, scale, shift), c


@inlined
def _write_run(job: Job, kind: int, scratch: np.ndarray, start: int, length: int, c: int, channels_last: bool) -> None:
    """Write `length` elements that begin in channel `c`."""
    y, silu, held = job.y, job.silu != 0, (job.x, job.y, job.channels)  # read once: a store might alias `job`
    end = start + length - length % LANES
    if not silu:
        for index in range(start, end, LANES):
            value, c = _affine(held, kind, scratch, index, LANES, c, channels_last)
            store(y, kind, index, LANES, value)
    elif end - start >= 2 * LANES:
        # Each turn divides one vector, finds the next one's divisor and loads a third. The three
        # steps in a row would make a chain of instructions too long for the CPU to overlap.
        first, c = _affine(held, kind, scratch, start, LANES, c, channels_last)
        second, c = _affine(held, kind, scratch, start + LANES, LANES, c, channels_last)
        divisor = silu_divisor(first, kind)
        for index in range(start, end - 2 * LANES, LANES):
            store(y, kind, index, LANES, first / divisor)
            first, divisor = second, silu_divisor(second, kind)
            second, c = _affine(held, kind, scratch, index + 2 * LANES, LANES, c, channels_last)
        store(y, kind, end - 2 * LANES, LANES, first / divisor)
        store(y, kind, end - LANES, LANES, second / silu_divisor(second, kind))
    else:
        end = start
    for index in range(end, start + length, LANES):
        count = min(LANES, start + length - index)
        value, c = _affine(held, kind, scratch, index, count, c, channels_last)
        store(y, kind, index, count, value / silu_divisor(value, kind) if silu else value)


@inlined
def _normalise(job: Job, kind: int, scratch: np.ndarray, base: int, start: int, stop: int) -> None:
    if job.channels_last:
        rows = 1 if job.channels % LANES else stop - start  # rows of whole vectors join into one run
        for pixel in range(start, stop, rows):
            _write_run(job, kind, scratch, base + pixel * job.channels, rows * job.channels, 0, True)
    else:
        for c in range(job.channels):
            _write_run(job, kind, scratch, base + c * job.pixels + start, stop - start, c, False)


def worker_for(kind: int) -> Callable[[Job], None]:
    """Return the function that each thread runs, which takes the job's tasks until none is left."""

    def worker(job: Job) -> None:
        all_sums = carray(simd.as_pointer(job.sums), (job.units, job.chunks, job.groups, 3), np.float64)
        slots = carray(simd.as_pointer(job.scratch), (job.threads, SCRATCH_ROWS, job.scratch_width), np.float32)
        slot = simd.take_ticket(job.counters)
        scratch = slots[slot]
        own_sums = carray(simd.as_pointer(scratch[OWN_SUMS].ctypes.data), (1, job.groups, 3), np.float64)
        tasks, current, turn = job.units * job.chunks, -1, 0
        while turn < job.threads:
            share = (slot + turn) % job.threads
            first, end = share * tasks // job.threads, (share + 1) * tasks // job.threads
            ticket = simd.take_ticket(job.counters + (1 + share) * COUNTER_BYTES)
            if first + ticket >= end:
                turn += 1
                continue
            # The second pass runs backwards, starting on what the first left in the cache.
            unit, chunk = divmod(first + ticket if job.passes & MEASURE else end - 1 - ticket, job.chunks)
            base = unit * job.channels * job.pixels
            start, stop = chunk * job.pixels // job.chunks, (chunk + 1) * job.pixels // job.chunks
            if unit != current:
                _fetch_parameters(job, scratch, unit)
            if job.passes & MEASURE:
                _measure(job, kind, scratch, own_sums[0], base, start, stop)
            if job.passes == MEASURE:
                for group, column in np.ndindex(job.groups, 3):
                    all_sums[unit, chunk, group, column] = own_sums[0, group, column]
            else:
                if unit != current:
                    _fold(job, scratch, own_sums if job.passes & MEASURE else all_sums[unit])
                _normalise(job, kind, scratch, base, start, stop)
            current = unit

    return worker
