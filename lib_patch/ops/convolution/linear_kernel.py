"""The Numba source of a linear layer, or 1 x 1 convolution, with its bias and an add or a GEGLU gate.

It reads the layer's own weights, which are (output, input). The inputs are cut into *slices* of `depth`. If the job
`rounds`, a first stage rounds each slice of each row of `x` into `left`. Otherwise `left` is at least 6 float32 rows.

One thread takes a *block* of rows, and one of the `parts` of the sheets. A *sheet* is 128 outputs: two halves side by
side, or if the layer `gates`, 64 values and their gates.
1. It transposes the sheet's weights for a slice, rounded if need be, which then stay in the second-level cache.
2. It multiplies each *band* of 6 rows by them, and adds that to the band's sums.
3. After the last slice, it finishes the band and writes it. So a gate's input never reaches memory.

The sums are float32, and a row's do not depend on how the work is shared.
"""

from collections.abc import Callable

import numpy as np

from ...runtime.cpu import matrices, rounding, simd
from ...runtime.cpu.curves import gelu
from ...runtime.cpu.simd import (
    FP16,
    FP32,
    LANES,
    Vector,
    fetch,
    get,
    inlined,
    load,
    multiply_add,
    size_of,
    splat,
    store,
)
from .linear_job import BAND, GROUP, HALF, ROUND, SLICE, WEIGHT_WORDS, Job

WIDTH = HALF if simd.HAS_AVX512 else LANES  # a band's sums then take three quarters of the registers
MARGIN = 1024.0
"""A row is refused if its results are not so many times as large as the error that rounding gives them."""

_multiply = matrices.product(BAND, WIDTH)
_room_for_rounded_weights = simd.on_the_stack(SLICE // 2)


@simd.pasted
def _round_inputs(job: Job) -> None:
    """Run the first stage, which rounds the rows of `x`."""
    while True:
        start = simd.take_ticket(job.counters + 8) * 4 * GROUP
        if start >= job.rows:
            return
        for top in range(start, min(start + 4 * GROUP, job.rows), GROUP):
            rows = min(GROUP, job.rows - top)
            for index, first in enumerate(range(0, job.inputs, job.depth)):
                to = job.left + (index * job.slice_step + top * job.row_step) * 4, job.row_step
                source = job.x + (top * job.inputs + first) * 2, job.inputs
                scales = job.scales + (index * job.padded_rows + top) * 4
                rounding.round_rows(to, scales, source, FP16, rows, min(job.depth, job.inputs - first))


@inlined
def _output(job: Job, sheet: int, column: int) -> int:
    """Return which of the layer's outputs this column of the sheet is."""
    return sheet * HALF + column % HALF + column // HALF * job.columns if job.gates else sheet * 2 * HALF + column


@inlined
def _place(column: int, height: int) -> int:
    """Return where a column starts, in a sheet that is kept as pieces of (height, WIDTH)."""
    return column // WIDTH * height * WIDTH + column % WIDTH


@inlined
def _transpose_weights(job: Job, kind: int, rounds: bool, to: int, output: int, first: int, depth: int) -> None:
    """Transpose one slice of the weights of 16 outputs. Rounded words are transposed as if they were float32."""
    source, step = job.weights + (output * job.inputs + first) * size_of(kind), job.inputs
    if rounds:
        for row in range(LANES):
            if rounding.is_lopsided((source + row * step * 2, 0), 1, depth):
                job.refuses_all = 1
        words = _room_for_rounded_weights()
        rounding.round_rows((words, SLICE // 2), to + depth // 2 * WIDTH * 4, (source, step), FP16, LANES, depth)
        for i in range(0, depth // 2, 4):
            matrices.transpose(to + i * WIDTH * 4, WIDTH, words + i * 4, FP32, SLICE // 2)
    else:
        for i in range(0, depth, 4):
            matrices.transpose(to + i * WIDTH * 4, WIDTH, source + i * size_of(kind), kind, step)


@inlined
def _check_band(job: Job, sums: int, top: int, sheet: int, weight_squares: Vector) -> None:
    """Refuse the rows whose first 16 results are drowned. `weight_squares` are the squared scales of those columns."""
    slices, scales = (job.inputs + job.depth - 1) // job.depth, simd.float32s(job.scales)
    least = weight_squares * splat(MARGIN**2 * rounding.NOISE / slices)
    for row in range(BAND):
        squares = np.float32(0)
        for index in range(slices):
            squares += scales[index * job.padded_rows + top + row] ** 2
        if rounding.is_drowned(get(sums, row * WIDTH) + get(job.bias, _output(job, sheet, 0)), least * splat(squares)):
            simd.bytes_at(job.refused)[top + row] = job.refuses_rows = 1


@inlined
def _write_band(job: Job, kind: int, sums: int, top: int, sheet: int, width: int) -> None:
    y, bias, other, columns, gates, sign = job.y, job.bias, job.other, job.columns, job.gates, splat(job.sign)
    start, rows = _output(job, sheet, 0), min(BAND, job.rows)
    for column in range(0, HALF if gates else width, LANES):
        for row in range(rows):
            at = (top + row) * columns + start + column
            value = get(sums, _place(column, BAND) + row * WIDTH) + get(bias, start + column)
            if gates:
                gate = get(sums, _place(column + HALF, BAND) + row * WIDTH) + get(bias, start + column + columns)
                value = value * gelu(gate)
            if other:
                value = multiply_add(sign, load(other, kind, at, LANES), value)
            store(y, kind, at, LANES, value)


@simd.pasted
def _run_sheet(job: Job, kind: int, scratch: int, start: int, bands: int, sheet: int) -> None:
    """Compute one sheet for a block of rows.

    The last band moves up to end at the last row, so some rows are written twice, with the same bits.
    """
    width, inputs = 2 * HALF if job.gates else min(2 * HALF, job.columns - sheet * 2 * HALF), job.inputs
    rounds, pieces, size, step = kind == FP16 and job.rounds != 0, width // WIDTH, size_of(kind), job.row_step
    weight_squares, rows_a_call = splat(0.0), (2 * HALF + bands * pieces - 1) // (bands * pieces)
    for index, first in enumerate(range(0, inputs, job.depth)):
        depth = min(job.depth, inputs - first)
        is_final, fetched, words = first + depth == inputs, 0, depth >> rounds
        next_sheet, next_first = (sheet + 1, 0) if is_final else (sheet, first + depth)
        for column in range(0, width, LANES):
            to = scratch + _place(column, words + rounds) * 4
            _transpose_weights(job, kind, rounds, to, _output(job, sheet, column), first, depth)
        if rounds:
            weight_squares = multiply_add(get(scratch, words * WIDTH), get(scratch, words * WIDTH), weight_squares)
        for band in range(bands):
            top = max(0, min(start + band * BAND, job.rows - BAND))
            sums = scratch + (WEIGHT_WORDS + (band * BAND * 2 * HALF if depth < inputs else 0)) * 4
            left = job.left + (index * job.slice_step + top * step) * 4
            scales = job.scales + (index * job.padded_rows + top) * 4
            for piece in range(pieces):
                for row in range(piece, BAND, pieces):
                    fetch(left, (BAND + row) * step * 4, words * 4)
                    if is_final:
                        at = ((top + row) * job.columns + _output(job, sheet, 0)) * size
                        fetch(job.y, at, (width >> job.gates) * size)
                        fetch(job.other, at, width * size if job.other else 0)
                is_due = fetched < 2 * HALF and (bands - band) * pieces <= 2 * HALF + pieces
                for _ in range(rows_a_call if is_due else 0):
                    at = (_output(job, next_sheet, fetched) * inputs + next_first) * size
                    fetch(job.weights, at, job.depth * size)
                    fetched += 1
                right = scratch + piece * (words + rounds) * WIDTH * 4, WIDTH
                to = sums + piece * BAND * WIDTH * 4
                _multiply(rounds, (to, WIDTH), (left, step), (scales, 1), right, depth, first)
            if is_final:
                if rounds:
                    _check_band(job, sums, top, sheet, weight_squares)
                _write_band(job, kind, sums, top, sheet, width)


def worker_for(kind: int) -> Callable[[Job], None]:
    """Return the function that each thread runs, which takes the job's tasks until none is left."""

    def worker(job: Job) -> None:
        if kind == FP16 and job.stage == ROUND:
            return _round_inputs(job)
        scratch = job.scratch + simd.take_ticket(job.counters) * job.scratch_bytes
        while not job.refuses_all:
            block, part = divmod(simd.take_ticket(job.counters + 8), job.parts)
            if block >= job.blocks:
                return
            bands = (min(job.block, job.rows - block * job.block) + BAND - 1) // BAND
            for sheet in range(part * job.sheets // job.parts, (part + 1) * job.sheets // job.parts):
                _run_sheet(job, kind, scratch, block * job.block, bands, sheet)

    return worker
