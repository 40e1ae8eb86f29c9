"""The Numba source of the 3 x 3 convolution: Winograd's F(4 x 4, 3 x 3), with a quarter of the multiplications.

Layout. Images are channels-last. A *tile* is 4 x 4 output pixels and the 6 x 6 input pixels under them. A *panel* is
16 output channels. The weights are the layer's own, in either layout.

One thread takes a *block* of tiles, and all the panels or one of their `parts`:
1. It transforms each tile's input to 36 *points*.
2. It takes up to four panels, and the input channels a *slice* of 64 at a time. It gathers those weights as *taps*, in
   the order (panel, input channel, 3, 3, 16). It transforms the taps likewise, one row of points at a time, so that
   they stay in the cache and are never stored. At each point it multiplies (tiles x slice) by (slice x panels), a
   *band* of 6 tiles at a time, and adds that to the products so far.
3. It transforms each tile's 36 products back to 16 pixels, and finishes them with bias, `other` and activation.

The transforms interpolate at 0, +-A, +-B and infinity. These A and B lose fewer digits than 1 and 2, and their powers
are exact. All arithmetic is float32, and a pixel's does not depend on how the work is shared.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import carray, from_dtype, types

from ...runtime.cpu import matrices, simd
from ...runtime.cpu.simd import FP32, LANES, inlined, int64s, load, multiply_add, size_of, splat, store
from .winograd_job import BAND, FILTER_STEP, MOST_PANELS, PANEL, POINTS, SLICE, TILE, Job

SIGNATURE = types.void(types.CPointer(from_dtype(np.dtype(Job))))

AT_ONCE = MOST_PANELS if simd.HAS_AVX512 else 1  # a band's sums then take three quarters of the registers
A, B = 0.625, 1.5
AA, BB = A * A, B * B
# The filter's value at each point, over the product of that point's distances from the other finite ones.
_AT_0, _AT_A, _AT_B = 1 / (AA * BB), 1 / (2 * AA * (AA - BB)), 1 / (2 * BB * (BB - AA))


@inlined
def _get(address: int, index: int) -> Any:
    return load(address, FP32, index, LANES)


@inlined
def _get_six(address: int, index: int, step: int) -> Any:
    a, b, c = _get(address, index), _get(address, index + step), _get(address, index + 2 * step)
    return a, b, c, _get(address, index + 3 * step), _get(address, index + 4 * step), _get(address, index + 5 * step)


@inlined
def _put_six(address: int, index: int, step: int, values: Any) -> None:
    store(address, FP32, index, LANES, values[0])
    store(address, FP32, index + step, LANES, values[1])
    store(address, FP32, index + 2 * step, LANES, values[2])
    store(address, FP32, index + 3 * step, LANES, values[3])
    store(address, FP32, index + 4 * step, LANES, values[4])
    store(address, FP32, index + 5 * step, LANES, values[5])


@inlined
def _plus(a: Any, factor: float, b: Any) -> Any:
    return multiply_add(splat(factor), b, a)


@inlined
def _input_points(d: Any) -> Any:
    even_a, odd_a = _plus(d[4], -BB, d[2]), _plus(d[3], -BB, d[1])
    even_b, odd_b = _plus(d[4], -AA, d[2]), _plus(d[3], -AA, d[1])
    first = _plus(_plus(d[4], -AA - BB, d[2]), AA * BB, d[0])
    last = _plus(_plus(d[5], -AA - BB, d[3]), AA * BB, d[1])
    at_a, at_b = _plus(even_a, A, odd_a), _plus(even_b, B, odd_b)
    return first, at_a, _plus(even_a, -A, odd_a), at_b, _plus(even_b, -B, odd_b), last


@inlined
def _filter_points(a: Any, b: Any, c: Any) -> Any:
    even_a, even_b = _plus(a, AA, c) * splat(_AT_A), _plus(a, BB, c) * splat(_AT_B)
    at_a, at_b = _plus(even_a, A * _AT_A, b), _plus(even_b, B * _AT_B, b)
    return a * splat(_AT_0), at_a, _plus(even_a, -A * _AT_A, b), at_b, _plus(even_b, -B * _AT_B, b), c


@inlined
def _pixels(m: Any) -> Any:
    even_a, odd_a, even_b, odd_b = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    second, third = _plus(odd_a * splat(A), B, odd_b), _plus(even_a * splat(AA), BB, even_b)
    return m[0] + even_a + even_b, second, third, _plus(_plus(m[5], A * AA, odd_a), B * BB, odd_b)


@inlined
def _corner(job: Any, tile: int) -> tuple[int, int, int]:
    """The sample, and the first output row and column."""
    rows, column = divmod(tile, job.tiles_x)
    sample, row = divmod(rows, job.tiles_y)
    return sample, row * TILE, column * TILE


@inlined
def _transform_input(job: Any, kind: int, scratch: int, tile: int, slot: int) -> None:
    """To (slice, point, slot, channel). A tile past the last is zeros, to fill its band."""
    sample, top, left = _corner(job, tile)
    pixels, sources = int64s(scratch + POINTS * POINTS * (LANES * 4 + 8)), int64s(job.sources)
    for i in range(POINTS * POINTS):
        y, x = top - job.pad_y + i // POINTS, left - job.pad_x + i % POINTS
        inside = tile < job.tiles and 0 <= y < job.height and 0 <= x < job.width
        pixel = ((sample * job.height + y) >> job.doubled) * (job.width >> job.doubled) + (x >> job.doubled)
        pixels[i] = pixel if inside else -1
    addresses, first = int64s(scratch + POINTS * POINTS * LANES * 4), 0
    for source in range(0, 2 * job.source_count, 2):
        start, channels = sources[source], sources[source + 1]
        for i in range(POINTS * POINTS):
            addresses[i] = start + pixels[i] * channels * size_of(kind) if pixels[i] >= 0 else job.zeros
        for c in range(0, channels, LANES):
            _transform_channels(job, kind, scratch, addresses, c, first + c, slot)
        first += channels


@inlined
def _transform_channels(job: Any, kind: int, scratch: int, pixels: Any, c: int, channel: int, slot: int) -> None:
    """One vector of a tile, from `c` in its source, which is `channel` of the whole input."""
    step = job.input_step
    to = scratch + job.inputs + (channel // SLICE * POINTS * POINTS * step + slot * SLICE + channel % SLICE) * 4
    for i in range(0, POINTS * POINTS, POINTS):
        p, q = load(pixels[i], kind, c, LANES), load(pixels[i + 1], kind, c, LANES)
        r, s = load(pixels[i + 2], kind, c, LANES), load(pixels[i + 3], kind, c, LANES)
        t, u = load(pixels[i + 4], kind, c, LANES), load(pixels[i + 5], kind, c, LANES)
        _put_six(scratch, i * LANES, LANES, _input_points((p, q, r, s, t, u)))
    for j in range(POINTS):
        _put_six(to, j * step, POINTS * step, _input_points(_get_six(scratch, j * LANES, POINTS * LANES)))


@inlined
def _gather_taps(job: Any, kind: int, to: int, panel: int, count: int, first: int, depth: int) -> None:
    """An output's weights for the slice lie in nine runs if they are channels-last, and else in one."""
    runs, width = job.runs, 9 * job.channels
    for n in range(count):
        for run in range(runs):
            start = (panel + n) * PANEL * width + run * job.channels + first * 9 // runs
            for i in range(0, 9 * depth // runs, 4):
                place = to + (n * SLICE * 9 + i * runs + run) * PANEL * 4
                matrices.transpose(place, runs * PANEL, job.weights + (start + i) * size_of(kind), kind, width)


@inlined
def _fetch_weights(job: Any, kind: int, panel: int, count: int, first: int, point: int) -> None:
    """One point's share of a slice's weights, ahead of their use: the processor cannot follow so many short runs."""
    if first >= job.channels:
        panel, first = panel + count, 0
    ninth, quarter = divmod(point, 4)
    start = ninth * job.channels + first if job.runs > 1 else first * 9 + ninth * SLICE
    for output in range(panel * PANEL + quarter, (panel + count) * PANEL, 4):
        for i in range(0, SLICE, LANES):
            simd.prefetch(job.weights, kind, output * 9 * job.channels + start + i)


@inlined
def _down_a_filter(taps: int, index: int, factors: Any) -> Any:
    top, middle, bottom = _get(taps, index), _get(taps, index + 3 * PANEL), _get(taps, index + 6 * PANEL)
    return _plus(_plus(top * splat(factors[0]), factors[1], middle), factors[2], bottom)


_FILTER_ROWS = (
    (_AT_0, 0.0, 0.0),
    *((scale, scale * point, scale * point**2) for scale, point in ((_AT_A, A), (_AT_A, -A), (_AT_B, B), (_AT_B, -B))),
    (0.0, 0.0, 1.0),
)


@inlined
def _transform_filters(to: int, taps: int, count: int, depth: int, row: int) -> None:
    """One row of points, for `count` panels."""
    factors = _FILTER_ROWS[row]
    for n in range(count):
        for c in range(depth):
            at = (n * SLICE + c) * 9 * PANEL
            left, middle = _down_a_filter(taps, at, factors), _down_a_filter(taps, at + PANEL, factors)
            right = _down_a_filter(taps, at + 2 * PANEL, factors)
            _put_six(to, (c * count + n) * PANEL, FILTER_STEP, _filter_points(left, middle, right))


_by_one, _by_two, _by_four = (matrices.matrix_product(BAND, panels, SLICE) for panels in (1, 2, 4))


@inlined
def _multiply_band(sums: int, inputs: int, filters: int, count: int, depth: int, adds: bool) -> None:
    if AT_ONCE == 1 or count == 1:
        _by_one(sums, inputs, filters, depth, adds)
    elif count == 2:
        _by_two(sums, inputs, filters, depth, adds)
    else:
        _by_four(sums, inputs, filters, depth, adds)


@inlined
def _write_tile(job: Any, kind: int, scratch: int, products: int, tile: int, panel: int) -> None:
    sample, top, left = _corner(job, tile)
    step, bias = job.product_step, load(job.bias, kind, panel * PANEL, LANES)
    for j in range(POINTS):
        column = _pixels(_get_six(products, j * step, POINTS * step))
        for i in range(TILE):
            store(scratch, FP32, (i * POINTS + j) * LANES, LANES, column[i])
    for i in range(min(TILE, job.out_height - top)):
        row = _pixels(_get_six(scratch, i * POINTS * LANES, LANES))
        first = (sample * job.out_height + top + i) * job.out_width + left
        for j in range(TILE):
            if left + j < job.out_width:
                at, value = ((first + j) * job.panels + panel) * PANEL, row[j] + bias
                if job.other:
                    value = _plus(value, job.sign, load(job.other, kind, at, LANES))
                store(job.y, kind, at, LANES, simd.leak(value, splat(job.slope)) if job.leaky else value)


@inlined
def _run_panels(job: Any, kind: int, scratch: int, first: int, tiles: int, panel: int, count: int) -> None:
    """Steps 2 and 3, for `count` panels from `panel` on."""
    inputs, filters, products = scratch + job.inputs, scratch + job.filters, scratch + job.products
    for channel in range(0, job.channels, SLICE):
        depth = min(SLICE, job.channels - channel)
        _gather_taps(job, kind, scratch + job.taps, panel, count, channel, depth)
        for point in range(POINTS * POINTS):
            if point % POINTS == 0:
                _transform_filters(filters, scratch + job.taps, count, depth, point // POINTS)
            _fetch_weights(job, kind, panel, count, channel + SLICE, point)
            at_point = filters + point % POINTS * FILTER_STEP * 4
            for slot in range(0, tiles, BAND):
                sums = products + (point * job.product_step + slot * count * PANEL) * 4
                _multiply_band(sums, inputs + slot * SLICE * 4, at_point, count, depth, channel > 0)
            inputs += job.input_step * 4
    for slot in range(tiles):
        for n in range(count):
            _write_tile(job, kind, scratch, products + (slot * count + n) * PANEL * 4, first + slot, panel + n)


def worker_for(kind: int, source_digest: str) -> Callable[[Any], None]:
    """The function that each thread runs, specialised for one element kind."""

    def worker(jobs: Any) -> None:
        _ = source_digest  # Numba's cache key covers a closure's values, but no source file besides this one
        job = carray(jobs, 1)[0]
        scratch = job.scratch + simd.take_ticket(job.counters) * job.scratch_bytes
        while True:
            block, part = divmod(simd.take_ticket(job.counters + 8), job.parts)
            if block >= job.blocks:
                return
            first = block * job.block
            tiles = min(job.block, job.tiles - first)
            for slot in range((tiles + BAND - 1) // BAND * BAND):
                _transform_input(job, kind, scratch, first + slot, slot)
            panel, end = part * job.panels // job.parts, (part + 1) * job.panels // job.parts
            while panel < end:
                count = min(AT_ONCE, 2 if end - panel == 3 else end - panel)
                _run_panels(job, kind, scratch, first, tiles, panel, count)
                panel += count

    return worker
