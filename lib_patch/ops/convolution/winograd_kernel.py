"""The Numba source of the 3 x 3 convolution: Winograd's F(4 x 4, 3 x 3), with a quarter of the multiplications.

Layout. Images are channels-last. A *tile* is 4 x 4 output pixels and the 6 x 6 input pixels under them. A *panel* is
16 output channels. The weights are the layer's own, in either layout.

One thread takes a *block* of tiles, and all the panels or one of their `parts`:
1. It transforms each tile's input to 36 *points*, in *slices* of 64 channels.
2. It takes a *group* of up to four panels. It gathers a slice of their weights as *taps*, in the order (panel, input
   channel, 3, 3, 16), and transforms those likewise, one row of points at a time, so that they stay in the cache. At
   each point it multiplies (tiles x slice) by (slice x group), a *band* of tiles at a time, and adds that to the
   products so far.
3. It transforms each tile's 36 products back to 16 pixels, and finishes them with bias, `other` and activation.

Where there are many blocks, a first stage transforms all the filters once, and they are `stored` until the call ends.
If the job `rounds`, both operands are rounded after their transforms, a slice at a time.

The transforms interpolate at 0, +-A, +-B and infinity. These A and B lose fewer digits than 1 and 2, and their powers
are exact. The transforms and the sums are float32, and a pixel's do not depend on how the work is shared.
"""

from collections.abc import Callable, Sequence

import numpy as np

from ...runtime.cpu import curves, matrices, rounding, simd
from ...runtime.cpu.simd import (
    FP16,
    FP32,
    LANES,
    Matrix,
    Vector,
    fetch,
    get,
    inlined,
    int64s,
    load,
    multiply_add,
    put,
    size_of,
    splat,
)
from .winograd_job import MOST_PANELS, PANEL, POINTS, SCALES, SLICE, STORE_FILTERS, TILE, Job, band_and_group

BAND, _ = band_and_group()
MARGIN = 400.0
"""A tile is refused if a pixel's results are not so many times as large as the error that rounding gives them."""

A, B = 0.625, 1.5
AA, BB = A * A, B * B
# The filter's value at each point, over the product of that point's distances from the other finite ones.
_AT_0, _AT_A, _AT_B = 1 / (AA * BB), 1 / (2 * AA * (AA - BB)), 1 / (2 * BB * (BB - AA))
_FILTER_ROWS = (
    (_AT_0, 0.0, 0.0),
    *((scale, scale * point, scale * point**2) for scale, point in ((_AT_A, A), (_AT_A, -A), (_AT_B, B), (_AT_B, -B))),
    (0.0, 0.0, 1.0),
)
# For each point: by how much the transform multiplies a filter's squares, and how much of an error reaches a pixel.
_filter_gains = np.square(_FILTER_ROWS).sum(1)
_error_gains = [1 / TILE, *(np.mean(point ** (2 * np.arange(TILE))) for point in (A, A, B, B)), 1 / TILE]
_TO_TAP_SQUARES = (1 / POINTS**2 / np.kron(_filter_gains, _filter_gains)).astype(np.float32)
_TO_ERROR_SQUARES = np.zeros(SCALES, np.float32)
_TO_ERROR_SQUARES[: POINTS**2] = np.kron(_filter_gains * _error_gains, _filter_gains * _error_gains)

_room_for_a_tile, _room_for_a_slice = (simd.on_the_stack(POINTS**2 * vectors) for vectors in (1, SLICE // LANES))
_room_for_a_row = simd.on_the_stack(POINTS * (SLICE + 1))
_by_one, _by_two = (matrices.product(BAND, panels * PANEL) for panels in (1, 2))


@inlined
def _get_six(address: int, index: int, step: int) -> tuple[Vector, ...]:
    a, b, c = get(address, index), get(address, index + step), get(address, index + 2 * step)
    return a, b, c, get(address, index + 3 * step), get(address, index + 4 * step), get(address, index + 5 * step)


@inlined
def _put_six(address: int, index: int, step: int, values: tuple[Vector, ...]) -> None:
    put(address, index, values[0])
    put(address, index + step, values[1])
    put(address, index + 2 * step, values[2])
    put(address, index + 3 * step, values[3])
    put(address, index + 4 * step, values[4])
    put(address, index + 5 * step, values[5])


@inlined
def _plus(a: Vector, factor: float, b: Vector) -> Vector:
    return multiply_add(splat(factor), b, a)


@inlined
def _input_points(d: tuple[Vector, ...]) -> tuple[Vector, ...]:
    even_a, odd_a = _plus(d[4], -BB, d[2]), _plus(d[3], -BB, d[1])
    even_b, odd_b = _plus(d[4], -AA, d[2]), _plus(d[3], -AA, d[1])
    first = _plus(_plus(d[4], -AA - BB, d[2]), AA * BB, d[0])
    last = _plus(_plus(d[5], -AA - BB, d[3]), AA * BB, d[1])
    at_a, at_b = _plus(even_a, A, odd_a), _plus(even_b, B, odd_b)
    return first, at_a, _plus(even_a, -A, odd_a), at_b, _plus(even_b, -B, odd_b), last


@inlined
def _filter_points(a: Vector, b: Vector, c: Vector) -> tuple[Vector, ...]:
    even_a, even_b = _plus(a, AA, c) * splat(_AT_A), _plus(a, BB, c) * splat(_AT_B)
    at_a, at_b = _plus(even_a, A * _AT_A, b), _plus(even_b, B * _AT_B, b)
    return a * splat(_AT_0), at_a, _plus(even_a, -A * _AT_A, b), at_b, _plus(even_b, -B * _AT_B, b), c


@inlined
def _pixels(m: tuple[Vector, ...]) -> tuple[Vector, ...]:
    even_a, odd_a, even_b, odd_b = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    second, third = _plus(odd_a * splat(A), B, odd_b), _plus(even_a * splat(AA), BB, even_b)
    return m[0] + even_a + even_b, second, third, _plus(_plus(m[5], A * AA, odd_a), B * BB, odd_b)


@inlined
def _corner(job: Job, tile: int) -> tuple[int, int, int]:
    """Return a tile's sample, and its first output row and column."""
    rows, column = divmod(int64s(job.chosen)[tile] if job.chosen else tile, job.tiles_x)
    sample, row = divmod(rows, job.tiles_y)
    return sample, row * TILE, column * TILE


@inlined
def _transform_channels(to: int, kind: int, pixels: Sequence[int], c: int) -> None:
    """Transform one vector of a tile, from channel `c` of the pixels at these addresses."""
    rows = _room_for_a_tile()
    for i in range(0, POINTS * POINTS, POINTS):
        p, q = load(pixels[i], kind, c, LANES), load(pixels[i + 1], kind, c, LANES)
        r, s = load(pixels[i + 2], kind, c, LANES), load(pixels[i + 3], kind, c, LANES)
        t, u = load(pixels[i + 4], kind, c, LANES), load(pixels[i + 5], kind, c, LANES)
        _put_six(rows, i * LANES, LANES, _input_points((p, q, r, s, t, u)))
    for j in range(POINTS):
        _put_six(to, j * SLICE, POINTS * SLICE, _input_points(_get_six(rows, j * LANES, POINTS * LANES)))


@simd.pasted
def _transform_input(job: Job, kind: int, rounds: bool, inputs: int, tile: int) -> None:
    """Transform a tile's input into the order (slice, tile, point, channel).

    A tile's scales follow its points. A tile past the last is zeros.
    """
    sample, top, left = _corner(job, min(tile, job.tiles - 1))
    pixels, addresses, sources = int64s(_room_for_a_tile()), int64s(_room_for_a_tile()), int64s(job.sources)
    for i in range(POINTS * POINTS):
        y, x = top - job.pad_y + i // POINTS, left - job.pad_x + i % POINTS
        inside = tile < job.tiles and 0 <= y < job.height and 0 <= x < job.width
        pixel = ((sample * job.height + y) >> job.doubled) * (job.width >> job.doubled) + (x >> job.doubled)
        pixels[i] = pixel if inside else -1
    unrounded, done = _room_for_a_slice(), 0
    for source in range(0, 2 * job.source_count, 2):
        start, channels = sources[source], sources[source + 1]
        for i in range(POINTS * POINTS):
            addresses[i] = start + pixels[i] * channels * size_of(kind) if pixels[i] >= 0 else job.zeros
        for c in range(0, channels, LANES):
            to, depth = inputs + done // SLICE * job.block * job.input_step * 4, done % SLICE + LANES
            if c * size_of(kind) % 64 == 0:  # the pixels that are new to the tile after the next
                for i in range(POINTS * TILE):
                    ahead = c + (2 * TILE >> job.doubled) * channels
                    simd.prefetch(addresses[i // TILE * POINTS + i % TILE + 2], kind, ahead)
            _transform_channels((unrounded if rounds else to) + done % SLICE * 4, kind, addresses, c)
            done += LANES
            words, scales = (to, SLICE // 2), to + POINTS * POINTS * SLICE * 2
            if rounds and depth == SLICE:  # a constant depth unrolls the loops
                rounding.round_rows(words, scales, (unrounded, SLICE), FP32, POINTS * POINTS, SLICE)
            elif rounds and done == job.channels:
                rounding.round_rows(words, scales, (unrounded, SLICE), FP32, POINTS * POINTS, depth)


@inlined
def _gather_taps(job: Job, kind: int, rounds: bool, to: int, panel: int, count: int, first: int) -> None:
    """Gather one slice of `count` panels' weights.

    An output's weights for the slice lie in nine runs if they are channels-last, and otherwise in one.
    """
    runs, width, length = job.runs, 9 * job.channels, 9 * min(SLICE, job.channels - first) // job.runs
    for n in range(count):
        start = job.weights + ((panel + n) * PANEL * width + first * 9 // runs) * size_of(kind)
        for output in range(PANEL if rounds else 0):
            if rounding.is_lopsided((start + output * width * 2, job.channels), runs, length):
                job.refuses_all = 1
        for run in range(runs):
            source = start + run * job.channels * size_of(kind)
            for i in range(0, length, 4):
                place = to + (n * SLICE * 9 + i * runs + run) * PANEL * 4
                matrices.transpose(place, runs * PANEL, source + i * size_of(kind), kind, width)


@inlined
def _fetch_weights(job: Job, kind: int, panel: int, count: int, first: int, point: int) -> None:
    """Prefetch one point's share of a slice's weights, since the processor cannot follow so many short runs."""
    if first >= job.channels:
        panel, first = panel + count, 0
    ninth, quarter = divmod(point, 4)
    start = ninth * job.channels + first if job.runs > 1 else first * 9 + ninth * SLICE
    for output in range(panel * PANEL + quarter, (panel + count) * PANEL, 4):
        fetch(job.weights, (output * 9 * job.channels + start) * size_of(kind), SLICE * size_of(kind))


@inlined
def _down_a_filter(taps: int, index: int, factors: tuple[float, ...]) -> Vector:
    top, middle, bottom = get(taps, index), get(taps, index + 3 * PANEL), get(taps, index + 6 * PANEL)
    return _plus(_plus(top * splat(factors[0]), factors[1], middle), factors[2], bottom)


@inlined
def _transform_filters(job: Job, rounds: bool, to: Matrix, taps: int, count: int, depth: int, row: int) -> None:
    """Transform one row of points for `count` panels. `to` is an address, and the words from one point to the next."""
    factors, width, unrounded = _FILTER_ROWS[row], job.group * PANEL, _room_for_a_row()
    for n in range(count):
        start = to[0] + n * PANEL * 4
        place, step, point_step = (unrounded, PANEL, (SLICE + 1) * PANEL) if rounds else (start, width, to[1])
        for c in range(depth):
            at = (n * SLICE + c) * 9 * PANEL
            if row == 0 or row == POINTS - 1:  # these have one row of taps each
                at, factor = at + (6 * PANEL if row else 0), splat(factors[0] + factors[2])
                left, middle = get(taps, at) * factor, get(taps, at + PANEL) * factor
                right = get(taps, at + 2 * PANEL) * factor
            else:
                left, middle = _down_a_filter(taps, at, factors), _down_a_filter(taps, at + PANEL, factors)
                right = _down_a_filter(taps, at + 2 * PANEL, factors)
            _put_six(place, c * step, point_step, _filter_points(left, middle, right))
        for j in range(POINTS if rounds else 0):
            rounding.round_columns((start + j * to[1] * 4, width), (place + j * point_step * 4, PANEL), depth)


@inlined
def _stored(job: Job, panel: int, point: int, index: int) -> int:
    """Return where a panel's filters are stored for the slice of this index. The order is (group, point, slice)."""
    matrix = (panel // job.group * POINTS * POINTS + point) * job.slices + index
    return job.stored + (matrix * job.filter_step + panel % job.group * PANEL) * 4


@simd.pasted
def _store_filters(job: Job, kind: int, rounds: bool, taps: int) -> None:
    """Run the first stage, which transforms all the filters once."""
    while True:
        panel, index = divmod(simd.take_ticket(job.counters + 8), job.slices)
        if panel >= job.panels:
            return
        _gather_taps(job, kind, rounds, taps, panel, 1, index * SLICE)
        for row in range(POINTS):
            to = _stored(job, panel, row * POINTS, index), job.slices * job.filter_step
            _transform_filters(job, rounds, to, taps, 1, min(SLICE, job.channels - index * SLICE), row)


@inlined
def _turn(job: Job, turn: int) -> tuple[int, int]:
    """Return this turn's point and slice.

    With stored filters the slices come first, so that a point's sums stay in the cache.
    """
    return divmod(turn, job.slices) if job.stored else divmod(turn, POINTS * POINTS)[::-1]


@simd.pasted
def _multiply(job: Job, kind: int, rounds: bool, scratch: int, tiles: int, panel: int, count: int) -> Vector:
    """Do step 2 for `count` panels from `panel` on. If the job rounds, return the first panel's squared scales."""
    words, width, step, sums_step = SLICE >> rounds, job.group * PANEL, job.input_step, job.product_step
    weight_squares, share = splat(0.0), (job.filter_step * 4 * BAND // job.block + 64) // 64 * 64
    point = index = 0
    for turn in range(1, 1 + job.slices * POINTS * POINTS):
        depth = min(SLICE, job.channels - index * SLICE)
        if job.stored:
            filters = _stored(job, panel, point, index)
        else:
            if point == 0:
                _gather_taps(job, kind, rounds, scratch + job.taps, panel, count, index * SLICE)
            filters = scratch + job.filters + point % POINTS * job.filter_step * 4
            if point % POINTS == 0:
                to = filters, job.filter_step
                _transform_filters(job, rounds, to, scratch + job.taps, count, depth, point // POINTS)
            _fetch_weights(job, kind, panel, count, (index + 1) * SLICE, point)
        if rounds:
            scales = get(filters, depth // 2 * width)
            weight_squares = _plus(weight_squares, _TO_TAP_SQUARES[point], scales * scales)
        next_point, next_index = _turn(job, turn)
        inputs, ahead = scratch + index * job.block * step * 4, scratch + next_index * job.block * step * 4
        next_filters = filters + job.filter_step * 4 if job.stored else 0
        for slot in range(0, tiles, BAND):
            sums = scratch + job.products + (slot * sums_step + point * width) * 4
            left = inputs + (slot * step + point * words) * 4, step
            scales_at = inputs + (slot * step + POINTS * POINTS * words + point) * 4, step
            for row in range(BAND):
                fetch(ahead, ((slot + row) * step + next_point * words) * 4, words * 4)
            if next_filters:
                fetch(next_filters, slot // BAND * share, share)
            for n in range(0, count, 2):
                to, right = (sums + n * PANEL * 4, sums_step), (filters + n * PANEL * 4, width)
                if n + 1 == count or not simd.HAS_AVX512:
                    _by_one(rounds, to, left, scales_at, right, depth, index)
                else:
                    _by_two(rounds, to, left, scales_at, right, depth, index)
        point, index = next_point, next_index
    return weight_squares


@inlined
def _error_squares(job: Job, inputs: int) -> float:
    """Return the variance that rounding gives a pixel of the tile with these inputs, if all filters' scales are 1."""
    total = splat(0.0)
    for index in range(job.slices):
        for point in range(0, SCALES, LANES):
            scales = get(inputs, (index * job.block + 1) * job.input_step - SCALES + point)
            total = multiply_add(scales * scales, get(_TO_ERROR_SQUARES.ctypes.data, point), total)
    return simd.total(total) * rounding.NOISE


@inlined
def _write_tile(
    job: Job, kind: int, products: int, tile: int, corner: tuple[int, int, int], panel: int, least: Vector, checks: bool
) -> Vector:
    """Write one panel of a tile, and return zeros, or NaN where a result is not finite.

    With `checks`, the tile is refused if its results' squares do not reach `least`.
    """
    (sample, top, left), columns, spoilt = corner, _room_for_a_tile(), splat(0.0)
    y, other, sign, slope, leaky, panels = job.y, job.other, job.sign, splat(job.slope), job.leaky, job.panels
    step, bias, width = job.group * PANEL, load(job.bias, kind, panel * PANEL, LANES), min(TILE, job.out_width - left)
    for j in range(POINTS):
        column = _pixels(_get_six(products, j * step, POINTS * step))
        for i in range(TILE):
            put(columns, (i * POINTS + j) * LANES, column[i])
    for i in range(min(TILE, job.out_height - top)):
        row = _pixels(_get_six(columns, i * POINTS * LANES, LANES))
        first = (sample * job.out_height + top + i) * job.out_width + left
        for j in range(TILE):
            if j < width:
                at, value = ((first + j) * panels + panel) * PANEL, row[j] + bias
                if checks and rounding.is_drowned(value, least):
                    simd.bytes_at(job.refused)[tile] = job.refuses_tiles = 1
                simd.prefetch(y, kind, at + 2 * TILE * panels * PANEL)
                if other:
                    simd.prefetch(other, kind, at + 2 * TILE * panels * PANEL)
                    value = _plus(value, sign, load(other, kind, at, LANES))
                spoilt = _plus(spoilt, 0.0, value)
                if leaky:
                    value = curves.mish(value) if job.mish else simd.leak(value, slope)
                simd.store(y, kind, at, LANES, value)
    return spoilt


@simd.pasted
def _run_task(job: Job, kind: int, rounds: bool, scratch: int, first: int, part: int) -> None:
    tiles, errors, spoilt = min(job.block, job.tiles - first), simd.float32s(_room_for_a_tile()), splat(0.0)
    for slot in range((tiles + BAND - 1) // BAND * BAND):
        _transform_input(job, kind, rounds, scratch + slot * job.input_step * 4, first + slot)
        errors[slot] = _error_squares(job, scratch + slot * job.input_step * 4) if rounds else 0
    panel, end = part * job.panels // job.parts, (part + 1) * job.panels // job.parts
    while panel < end and not job.refuses_all:
        count = min(job.group - panel % job.group, end - panel)
        least = _multiply(job, kind, rounds, scratch, tiles, panel, count) * splat(MARGIN**2 / job.slices)
        for slot in range(tiles):
            corner, products = _corner(job, first + slot), scratch + job.products + slot * job.product_step * 4
            for n in range(count):
                checks, at = rounds and (panel + n) % MOST_PANELS == 0, products + n * PANEL * 4
                spoilt = spoilt + _write_tile(
                    job, kind, at, first + slot, corner, panel + n, least * splat(errors[slot]), checks
                )
        panel += count
    if np.isnan(simd.total(spoilt)):
        job.is_not_finite = 1


def worker_for(kind: int) -> Callable[[Job], None]:
    """Return the function that each thread runs, which takes the job's tasks until none is left."""

    def worker(job: Job) -> None:
        scratch, rounds = (
            job.scratch + simd.take_ticket(job.counters) * job.scratch_bytes,
            kind == FP16 and job.rounds != 0,
        )
        if job.stage == STORE_FILTERS:
            return _store_filters(job, kind, rounds, scratch + job.taps)
        while not job.refuses_all:
            block, part = divmod(simd.take_ticket(job.counters + 8), job.parts)
            if block >= job.blocks:
                return
            _run_task(job, kind, rounds, scratch, block * job.block, part)

    return worker
