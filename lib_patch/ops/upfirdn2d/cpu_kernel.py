"""The Numba source of upfirdn2d.

Layout. A tensor is a list of rows of pixels. A pixel has `lanes` elements: its channels when channels-last, else one.

One thread takes `task_rows` output rows at a time. All its arithmetic is `_combine`, a weighted sum of whole runs:
1. Down the columns. A separable kernel sums the input rows into one *term*; any other makes each row a term.
2. Outputs `phases` apart use the same taps, on inputs `period` apart. So each term is dealt out into `residues`
   runs, and every tap of a phase reads one run straight through.
3. The phases are merged into the output row.
Pixels of whole vectors skip the dealing and merging, and are summed `pixelwise`. A `vertical_only` term is the output.

Sums are float32, or float64 for that kind, which has no hand-made vectors.
"""

from collections.abc import Callable, Sequence

from ...runtime.cpu import simd
from ...runtime.cpu.simd import (
    FP32,
    FP64,
    LANES,
    Vector,
    float32s,
    float64s,
    inlined,
    int64s,
    load,
    multiply_add,
    size_of,
    splat,
    store,
)
from .cpu_job import Job


@inlined
def _combine(to: int, to_kind: int, taps: int, count: int, kind: int, start: int, length: int) -> None:
    """Set to[i] to the sum of weight * source[start + i] over the `count` (source, weight) pairs at `taps`."""
    sources, weights, singles = int64s(taps), float64s(taps + 8), float32s(taps + 8)
    if kind == FP64:
        for i in range(length):
            total = 0.0
            for tap in range(count):
                total += weights[2 * tap] * float64s(sources[2 * tap])[start + i]
            float64s(to)[i] = total
        return
    done = length - length % (4 * LANES)
    for i in range(0, done, 4 * LANES):
        a = b = c = d = splat(0.0)
        for tap in range(count):
            source, weight = sources[2 * tap], splat(singles[4 * tap])
            a = multiply_add(load(source, kind, start + i, LANES), weight, a)
            b = multiply_add(load(source, kind, start + i + LANES, LANES), weight, b)
            c = multiply_add(load(source, kind, start + i + 2 * LANES, LANES), weight, c)
            d = multiply_add(load(source, kind, start + i + 3 * LANES, LANES), weight, d)
        store(to, to_kind, i, LANES, a)
        store(to, to_kind, i + LANES, LANES, b)
        store(to, to_kind, i + 2 * LANES, LANES, c)
        store(to, to_kind, i + 3 * LANES, LANES, d)
    if length < LANES:
        store(to, to_kind, 0, length, _vector_at(sources, singles, count, kind, start, length))
        return
    for i in range(done, length, LANES):
        at = min(i, length - LANES)  # the last vector overlaps the one before: partial ones are slow without AVX-512
        store(to, to_kind, at, LANES, _vector_at(sources, singles, count, kind, start + at, LANES))


@inlined
def _vector_at(
    sources: Sequence[int], singles: Sequence[float], count: int, kind: int, index: int, lanes: int
) -> Vector:
    total = splat(0.0)
    for tap in range(count):
        value = load(sources[2 * tap], kind, index, lanes)
        total = multiply_add(value, splat(singles[4 * tap]), total)
    return total


@inlined
def _set_tap(taps: int, tap: int, source: int, weight: float, kind: int) -> None:
    int64s(taps + 16 * tap)[0] = source
    if kind == FP64:
        float64s(taps + 16 * tap + 8)[0] = weight
    else:
        float32s(taps + 16 * tap + 8)[0] = weight


@inlined
def _transpose(to: int, source: int, rows: int, columns: int, pixel_bytes: int) -> None:
    """Transpose a table of pixels. This may touch up to two vectors past the end of both the source and the result."""
    if pixel_bytes == 4 and rows == 2:
        for i in range(0, columns, LANES):
            first, second = load(source, FP32, i, LANES), load(source, FP32, columns + i, LANES)
            store(to, FP32, 2 * i, LANES, simd.zip_low(first, second))
            store(to, FP32, 2 * i + LANES, LANES, simd.zip_high(first, second))
    elif pixel_bytes == 4 and columns == 2:
        for i in range(0, rows, LANES):
            even = simd.evens(load(source, FP32, 2 * i, LANES), load(source, FP32, 2 * i + LANES, LANES))
            store(to, FP32, i, LANES, even)
        for i in range(0, rows, LANES):  # afterwards, to overwrite the evens' excess
            odd = simd.odds(load(source, FP32, 2 * i, LANES), load(source, FP32, 2 * i + LANES, LANES))
            store(to, FP32, rows + i, LANES, odd)
    else:
        for column in range(columns):
            at = source + column * pixel_bytes
            for _ in range(rows):
                simd.copy_16_bytes(to, at)  # the next pixel overwrites any excess
                if pixel_bytes > 16:
                    for offset in range(16, pixel_bytes, 16):
                        simd.copy_16_bytes(to + offset, at + offset)
                to, at = to + pixel_bytes, at + columns * pixel_bytes


@inlined
def _stage(job: Job, kind: int, scratch: int, staged: int, count: int) -> None:
    """Do steps 1 and 2 from `count` taps. What lies beside the picture stays zero."""
    wide = FP64 if kind == FP64 else FP32
    pixel_bytes = job.lanes * size_of(wide)
    line = staged if job.residues == 1 else scratch + job.line
    start, stop = max(job.first_column, 0), min(job.first_column + job.residues * job.run, job.width)
    if start < stop:
        to = line + (start - job.first_column) * pixel_bytes
        _combine(to, wide, scratch, count, kind, start * job.lanes, (stop - start) * job.lanes)
    if job.residues > 1:
        _transpose(staged, line, job.run, job.residues, pixel_bytes)


@inlined
def _write_row(job: Job, kind: int, scratch: int, y: int, terms: int, first_weights: int) -> None:
    """Filter the staged terms along the row. Their weights begin at `first_weights`, and lie `up_y` rows apart."""
    wide = FP64 if kind == FP64 else FP32
    weights, lanes, phases = float64s(job.weights), job.lanes, job.phases
    most = (job.out_width + phases - 1) // phases
    direct = phases == 1 or job.pixelwise != 0
    for phase in range(phases):
        count, entry = 0, int64s(job.table + phase * (2 + job.reach_x) * 8)
        for term in range(terms):
            staged = scratch + job.staged + term * job.staged_bytes
            first = first_weights + term * job.up_y * job.taps_x + entry[0]
            for m in range(entry[1]):
                _set_tap(scratch, count, staged + entry[2 + m], weights[first + m * job.up_x], kind)
                count += 1
        if direct:
            runs, length = (job.out_width, lanes) if job.pixelwise else (1, most * lanes)
            start = 0
            for pixel in range(phase, runs, phases):
                _combine(y + pixel * lanes * size_of(kind), kind, scratch, count, wide, start, length)
                start += job.period * lanes
        else:
            to = scratch + job.by_phase + phase * most * lanes * size_of(wide)
            _combine(to, wide, scratch, count, wide, 0, max(most * lanes, LANES))
    if not direct:
        _transpose(scratch + job.merged, scratch + job.by_phase, phases, most, lanes * size_of(wide))
        _set_tap(scratch, 0, scratch + job.merged, 1.0, kind)
        _combine(y, kind, scratch, 1, wide, 0, job.out_width * lanes)


def worker_for(kind: int) -> Callable[[Job], None]:
    """Return the function that each thread runs, which takes the job's tasks until none is left."""

    def worker(job: Job) -> None:
        scratch = job.scratch + simd.take_ticket(job.counters) * job.scratch_bytes
        weights = float64s(job.weights)  # flipped; if separable, the column's and then the row's
        row_bytes = job.width * job.lanes * size_of(kind)
        while True:
            first_row = simd.take_ticket(job.counters + 8) * job.task_rows
            if first_row >= job.rows:
                return
            for row in range(first_row, min(first_row + job.task_rows, job.rows)):
                plane, out_y = divmod(row, job.out_height)
                position = out_y * job.down_y - job.before_y
                in_y = max((position + job.up_y - 1) // job.up_y, 0)
                tap = in_y * job.up_y - position
                count = max(min((job.taps_y - tap + job.up_y - 1) // job.up_y, job.height - in_y), 0)
                source = job.x + (plane * job.height + in_y) * row_bytes
                y = job.y + row * job.out_width * job.lanes * size_of(kind)

                terms, each = (1, count) if job.separable else (count, 1)
                for term in range(terms):
                    for m in range(each):
                        weight = weights[tap + m * job.up_y] if job.separable else 1.0
                        _set_tap(scratch, m, source + (term + m) * row_bytes, weight, kind)
                    staged = scratch + job.staged + term * job.staged_bytes
                    _stage(job, kind, scratch, y if job.vertical_only else staged, each)
                if not job.vertical_only:
                    _write_row(job, kind, scratch, y, terms, job.taps_y if job.separable else tap * job.taps_x)

    return worker
