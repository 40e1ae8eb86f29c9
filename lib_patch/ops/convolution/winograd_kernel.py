"""The Numba source of the 3 x 3 convolution: Winograd's F(4 x 4, 3 x 3), with a quarter of the multiplications.

Layout. Images are channels-last. A *tile* is 4 x 4 output pixels and the 6 x 6 input pixels under them. A *panel* is
16 output channels, and the weights are (panel, input channel, 3, 3, 16).

One thread takes a *block* of tiles, and all the panels or one of their `parts`:
1. It transforms each tile's input to 36 *points*.
2. For each panel it transforms the filters likewise, one row of points at a time, so that they stay in the cache and
   are never stored. At each point it multiplies (tiles x channels) by (channels x 16), a *band* of 6 tiles at a time.
3. It transforms each tile's 36 products back to 16 pixels, and finishes them with bias, `other` and activation.

The transforms interpolate at 0, +-A, +-B and infinity. These A and B lose fewer digits than 1 and 2, and their powers
are exact. All arithmetic is float32, and a pixel's does not depend on how the work is shared.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import carray, from_dtype, types

from ...runtime.cpu import simd
from ...runtime.cpu.simd import FP32, LANES, float32s, inlined, int64s, load, multiply_add, size_of, splat, store
from .winograd_job import BAND, PANEL, POINTS, TILE, Job

SIGNATURE = types.void(types.CPointer(from_dtype(np.dtype(Job))))

AT_ONCE = 2 if simd.HAS_AVX512 else 1  # panels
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
    """A tile past the last is zeros, to fill its band."""
    sample, top, left = _corner(job, tile)
    pixels, channels, step = int64s(scratch + POINTS * POINTS * LANES * 4), job.channels, job.input_step
    for i in range(POINTS * POINTS):
        y, x = top - job.pad_y + i // POINTS, left - job.pad_x + i % POINTS
        inside = tile < job.tiles and 0 <= y < job.height and 0 <= x < job.width
        pixels[i] = (
            job.x + ((sample * job.height + y) * job.width + x) * channels * size_of(kind) if inside else job.zeros
        )
    to = scratch + job.inputs + slot * job.tile_step * 4
    for c in range(0, channels, LANES):
        for i in range(0, POINTS * POINTS, POINTS):
            p, q, r = (
                load(pixels[i], kind, c, LANES),
                load(pixels[i + 1], kind, c, LANES),
                load(pixels[i + 2], kind, c, LANES),
            )
            s, t, u = (
                load(pixels[i + 3], kind, c, LANES),
                load(pixels[i + 4], kind, c, LANES),
                load(pixels[i + 5], kind, c, LANES),
            )
            _put_six(scratch, i * LANES, LANES, _input_points((p, q, r, s, t, u)))
        for j in range(POINTS):
            _put_six(to, j * step + c, POINTS * step, _input_points(_get_six(scratch, j * LANES, POINTS * LANES)))


@inlined
def _down_a_filter(weights: int, kind: int, index: int, factors: Any) -> Any:
    top, middle = load(weights, kind, index, LANES), load(weights, kind, index + 3 * PANEL, LANES)
    return _plus(
        _plus(top * splat(factors[0]), factors[1], middle), factors[2], load(weights, kind, index + 6 * PANEL, LANES)
    )


_FILTER_ROWS = (
    (_AT_0, 0.0, 0.0),
    *((scale, scale * point, scale * point**2) for scale, point in ((_AT_A, A), (_AT_A, -A), (_AT_B, B), (_AT_B, -B))),
    (0.0, 0.0, 1.0),
)


@inlined
def _transform_filters(job: Any, kind: int, to: int, panel: int, row: int) -> None:
    factors, weights, channels, step = _FILTER_ROWS[row], job.weights, job.channels, job.filter_step
    for c in range(channels):
        at = (panel * channels + c) * 9 * PANEL
        left, middle = _down_a_filter(weights, kind, at, factors), _down_a_filter(weights, kind, at + PANEL, factors)
        _put_six(
            to, c * PANEL, step, _filter_points(left, middle, _down_a_filter(weights, kind, at + 2 * PANEL, factors))
        )


@inlined
def _multiply_band(to: int, inputs: int, step: int, filters: int, channels: int) -> None:
    """Six sums of 16 lanes fill twelve of AVX2's sixteen registers."""
    x = float32s(inputs)
    a = b = c = d = e = f = splat(0.0)
    for i in range(channels):
        w = _get(filters, i * PANEL)
        a, b, c = _plus(a, x[i], w), _plus(b, x[i + step], w), _plus(c, x[i + 2 * step], w)
        d, e, f = _plus(d, x[i + 3 * step], w), _plus(e, x[i + 4 * step], w), _plus(f, x[i + 5 * step], w)
    _put_six(to, 0, PANEL, (a, b, c, d, e, f))


@inlined
def _multiply_two_panels(
    to: int, gap: int, inputs: int, step: int, filters: int, next_filters: int, channels: int
) -> None:
    """AVX-512 has registers for twelve sums, which halves the loads. The second panel's go `gap` bytes after."""
    x = float32s(inputs)
    a = b = c = d = e = f = a2 = b2 = c2 = d2 = e2 = f2 = splat(0.0)
    for i in range(channels):
        w, w2 = _get(filters, i * PANEL), _get(next_filters, i * PANEL)
        a, a2 = _plus(a, x[i], w), _plus(a2, x[i], w2)
        b, b2 = _plus(b, x[i + step], w), _plus(b2, x[i + step], w2)
        c, c2 = _plus(c, x[i + 2 * step], w), _plus(c2, x[i + 2 * step], w2)
        d, d2 = _plus(d, x[i + 3 * step], w), _plus(d2, x[i + 3 * step], w2)
        e, e2 = _plus(e, x[i + 4 * step], w), _plus(e2, x[i + 4 * step], w2)
        f, f2 = _plus(f, x[i + 5 * step], w), _plus(f2, x[i + 5 * step], w2)
    _put_six(to, 0, PANEL, (a, b, c, d, e, f))
    _put_six(to + gap, 0, PANEL, (a2, b2, c2, d2, e2, f2))


@inlined
def _write_tile(job: Any, kind: int, scratch: int, products: int, tile: int, slot: int, panel: int) -> None:
    sample, top, left = _corner(job, tile)
    step, bias = job.product_step, load(job.bias, kind, panel * PANEL, LANES)
    for j in range(POINTS):
        column = _pixels(_get_six(products, j * step + slot * PANEL, POINTS * step))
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
    filter_gap, gap = POINTS * job.filter_step * 4, POINTS * POINTS * job.product_step * 4
    for point in range(POINTS * POINTS):
        for n in range(0 if point % POINTS else count):
            _transform_filters(job, kind, scratch + job.filters + n * filter_gap, panel + n, point // POINTS)
        filters = scratch + job.filters + point % POINTS * job.filter_step * 4
        for slot in range(0, tiles, BAND):
            inputs = scratch + job.inputs + (point * job.input_step + slot * job.tile_step) * 4
            products = scratch + job.products + (point * job.product_step + slot * PANEL) * 4
            if AT_ONCE > 1 and count > 1:
                _multiply_two_panels(products, gap, inputs, job.tile_step, filters, filters + filter_gap, job.channels)
            else:
                _multiply_band(products, inputs, job.tile_step, filters, job.channels)
    for slot in range(tiles):
        for n in range(count):
            _write_tile(job, kind, scratch, scratch + job.products + n * gap, first + slot, slot, panel + n)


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
            end = (part + 1) * job.panels // job.parts
            for panel in range(part * job.panels // job.parts, end, AT_ONCE):
                _run_panels(job, kind, scratch, first, tiles, panel, min(AT_ONCE, end - panel))

    return worker
