"""The Numba source of a linear layer, or 1 x 1 convolution, with its bias and an add or a GEGLU gate.

It reads the layer's own weights, which are (output, input). `x` is at least 6 float32 rows, read in place too.

One thread takes a *block* of rows, and one of the `parts` of the sheets. A *sheet* is 128 outputs: two halves side by
side, or if the layer `gates`, 64 values and their gates.
1. It transposes the sheet's weights for a *slice* of `depth` inputs, which then stay in the second-level cache.
2. It multiplies each *band* of 6 rows by them, and adds that to the band's sums.
3. After the last slice, it finishes the band and writes it. So a gate's input never reaches memory.

All arithmetic is float32, and a row's does not depend on how the work is shared.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import carray, from_dtype, types

from ...runtime.cpu import matrices, simd
from ...runtime.cpu.curves import gelu
from ...runtime.cpu.simd import FP32, LANES, inlined, load, multiply_add, size_of, splat, store
from .linear_job import BAND, HALF, SLICE, Job

SIGNATURE = types.void(types.CPointer(from_dtype(np.dtype(Job))))
WIDTH = HALF if simd.HAS_AVX512 else LANES  # a band's sums then take three quarters of the registers

_multiply = matrices.strided_product(BAND, WIDTH, WIDTH, transposed=False)


@inlined
def _output(job: Any, sheet: int, column: int) -> int:
    """Which of the layer's outputs this column of the sheet is."""
    return sheet * HALF + column % HALF + column // HALF * job.columns if job.gates else sheet * 2 * HALF + column


@inlined
def _place(column: int, height: int) -> int:
    """Where a column starts, in a sheet that is kept as pieces of (height, WIDTH)."""
    return column // WIDTH * height * WIDTH + column % WIDTH


@inlined
def _transpose_weights(job: Any, kind: int, to: int, sheet: int, width: int, first: int, depth: int) -> None:
    for column in range(0, width, LANES):
        source = job.weights + (_output(job, sheet, column) * job.inputs + first) * size_of(kind)
        for i in range(0, depth, 4):
            matrices.transpose(
                to + (_place(column, depth) + i * WIDTH) * 4, WIDTH, source + i * size_of(kind), kind, job.inputs
            )


@inlined
def _fetch(address: int, kind: int, start: int, count: int) -> None:
    for i in range(start, start + count, LANES):
        simd.prefetch(address, kind, i)


@inlined
def _write_band(job: Any, kind: int, sums: int, top: int, sheet: int, width: int) -> None:
    for row in range(min(BAND, job.rows)):
        for column in range(0, HALF if job.gates else width, LANES):
            output = _output(job, sheet, column)
            at = (top + row) * job.columns + output
            value = load(sums, FP32, _place(column, BAND) + row * WIDTH, LANES) + load(job.bias, FP32, output, LANES)
            if job.gates:
                gate = load(sums, FP32, _place(column + HALF, BAND) + row * WIDTH, LANES)
                value = value * gelu(gate + load(job.bias, FP32, output + job.columns, LANES))
            if job.other:
                value = multiply_add(splat(job.sign), load(job.other, kind, at, LANES), value)
            store(job.y, kind, at, LANES, value)


@inlined
def _run_sheet(job: Any, kind: int, scratch: int, start: int, bands: int, sheet: int) -> None:
    """The last band moves up to end at the last row. Some rows are then written twice, with the same bits."""
    width, inputs = 2 * HALF if job.gates else min(2 * HALF, job.columns - sheet * 2 * HALF), job.inputs
    pieces = width // WIDTH
    for first in range(0, inputs, job.depth):
        depth = min(job.depth, inputs - first)
        is_last, fetched = first + depth == inputs, 0
        next_sheet, next_first = (sheet + 1, 0) if is_last else (sheet, first + depth)
        _transpose_weights(job, kind, scratch, sheet, width, first, depth)
        for band in range(bands):
            top = max(0, min(start + band * BAND, job.rows - BAND))
            sums = scratch + (SLICE + (band * BAND if depth < inputs else 0)) * 2 * HALF * 4
            left, ones = job.x + (top * inputs + first) * 4, job.ones if first else 0
            for piece in range(pieces):
                for row in range(piece, BAND, pieces):
                    _fetch(left, FP32, (BAND + row) * inputs, depth)
                    if is_last:
                        _fetch(job.y, kind, (top + row) * job.columns + _output(job, sheet, 0), width >> job.gates)
                if fetched < 2 * HALF and (bands - band) * pieces <= 2 * HALF + pieces:
                    _fetch(job.weights, kind, _output(job, next_sheet, fetched) * inputs + next_first, job.depth)
                    fetched += 1
                _multiply(
                    sums + piece * BAND * WIDTH * 4, left, inputs, scratch + piece * depth * WIDTH * 4, depth, ones
                )
            if is_last:
                _write_band(job, kind, sums, top, sheet, width)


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
            bands = (min(job.block, job.rows - block * job.block) + BAND - 1) // BAND
            for sheet in range(part * job.sheets // job.parts, (part + 1) * job.sheets // job.parts):
                _run_sheet(job, kind, scratch, block * job.block, bands, sheet)

    return worker
