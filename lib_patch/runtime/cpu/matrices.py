"""Small matrix products that keep every sum in a register, and a transposition, for the vectors of `simd`."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .simd import (
    FLOATS,
    FP32,
    HAS_AVX512,
    I32,
    I64,
    LANES,
    WORDS,
    bits_of,
    broadcast,
    call_llvm,
    element_pointer,
    emit_multiply_add,
    emit_prefetch,
    for_kind,
    instruction,
    widen,
)

_REGISTER = ir.VectorType(ir.FloatType(), LANES if HAS_AVX512 else LANES // 2)


def matrix_product(rows: int, vectors: int, row_step: int) -> Any:
    """A function (sums, left, right, depth, adds) that multiplies float32 matrices, with every sum in a register.

    `left` has `rows` rows of `depth` numbers, `row_step` apart. `right` has `depth` dense rows of `vectors` vectors.
    The product goes to the dense `sums`, or with `adds` onto them. The `left` after the next is fetched meanwhile.
    """

    def emit(builder: Any, sums: Any, left: Any, right: Any, depth: Any, adds: Any) -> None:
        sums, right = (builder.inttoptr(address, FLOATS.as_pointer()) for address in (sums, right))
        left = builder.inttoptr(left, ir.FloatType().as_pointer())

        def at(start: Any, offset: int, index: Any = I64(0), step: int = 0) -> Any:  # noqa: B008
            return builder.gep(start, [builder.add(builder.mul(index, I64(step)), I64(offset))])

        held = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(rows * vectors)]
        with builder.if_then(adds):
            for i, register in enumerate(held):
                builder.store(builder.load(at(sums, i), align=4), register)
        with cgutils.for_range(builder, depth) as loop:
            emit_prefetch(builder, at(left, 2 * rows * row_step, loop.index, rows))
            factors = [builder.load(at(right, i, loop.index, vectors), align=4) for i in range(vectors)]
            for row in range(rows):
                number = broadcast(builder, builder.load(at(left, row * row_step, loop.index, 1)))
                for factor, register in zip(factors, held[row * vectors :], strict=False):
                    builder.store(emit_multiply_add(builder, number, factor, builder.load(register)), register)
        for i, register in enumerate(held):
            builder.store(builder.load(register), at(sums, i), align=4)

    return instruction(types.none(*[types.int64] * 4, types.boolean))(emit)


def strided_product(rows: int, columns: int, width: int, transposed: bool) -> Any:
    """As `matrix_product`, for a `left` that is read in place: a function (sums, left, step, right, depth, factors).

    `left`'s rows lie `step` numbers apart, or if it is `transposed`, its columns. The rows of `right` and `sums` lie
    `width` apart. The product is added to the sums times the row at `factors`, or replaces them if that is 0.
    """
    starts, name = range(0, columns, _REGISTER.count), f"llvm.fmuladd.v{_REGISTER.count}f32"

    def emit(builder: Any, sums: Any, left: Any, step: Any, right: Any, depth: Any, factors: Any) -> None:
        def at(address: Any, index: Any, kind: Any = _REGISTER) -> Any:
            return builder.inttoptr(builder.add(address, builder.mul(index, I64(4))), kind.as_pointer())

        places = [(row, column) for row in range(rows) for column in starts]
        held = {place: cgutils.alloca_once_value(builder, _REGISTER(None)) for place in places}
        with builder.if_then(builder.icmp_signed("!=", factors, I64(0))):
            for (row, column), register in held.items():
                before = builder.load(at(sums, I64(row * width + column)), align=4)
                builder.store(builder.fmul(before, builder.load(at(factors, I64(column)), align=4)), register)
        with cgutils.for_range(builder, depth) as loop:
            start = builder.mul(loop.index, I64(width))
            operands = {column: builder.load(at(right, builder.add(start, I64(column))), align=4) for column in starts}
            for row in range(rows):
                far, near = (loop.index, I64(row)) if transposed else (I64(row), loop.index)
                number = builder.load(at(left, builder.add(builder.mul(far, step), near), ir.FloatType()))
                numbers = broadcast(builder, number, _REGISTER.count)
                for column, operand in operands.items():
                    register = held[row, column]
                    builder.store(
                        call_llvm(builder, name, _REGISTER, numbers, operand, builder.load(register)), register
                    )
        for (row, column), register in held.items():
            builder.store(builder.load(register), at(sums, I64(row * width + column)), align=4)

    return instruction(types.none(*[types.int64] * 6))(emit)


@instruction(types.none(*[types.int64] * 5))
def transpose(builder: Any, to: Any, to_step: Any, source: Any, kind: Any, step: Any) -> None:
    """Write four columns of a matrix with 16 rows, `step` elements apart, as four float32 vectors, `to_step` apart.

    The loads put each fourth row in place, so that no shuffle crosses the quarters of a vector, which is slow on AVX2.
    """

    def join(a: Any, b: Any) -> Any:
        return builder.shuffle_vector(a, b, ir.VectorType(I32, 2 * a.type.count)(list(range(2 * a.type.count))))

    def mix(a: Any, b: Any, picks: tuple[int, ...]) -> Any:
        return builder.shuffle_vector(a, b, WORDS([first + pick for first in range(0, LANES, 4) for pick in picks]))

    def emit(case: int) -> None:
        four = ir.VectorType(bits_of(case).element, 4)
        rows = [
            builder.load(element_pointer(builder, source, builder.mul(step, I64(row)), four), align=2)
            for row in range(LANES)
        ]
        a, b, c, d = (widen(builder, join(join(*rows[i:8:4]), join(*rows[8 + i :: 4])), case) for i in range(4))
        pairs = [(mix(a, b, picks), mix(c, d, picks)) for picks in ((0, 16, 1, 17), (2, 18, 3, 19))]
        columns = [mix(*pair, picks) for pair in pairs for picks in ((0, 1, 16, 17), (2, 3, 18, 19))]
        for i, column in enumerate(columns):
            place = element_pointer(builder, to, builder.mul(to_step, I64(i)), bits_of(FP32))
            builder.store(builder.bitcast(column, WORDS), place, align=4)

    for_kind(builder, kind, emit)
