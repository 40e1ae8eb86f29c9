"""Small matrix products that keep every sum in a register, and a transposition, for the vectors of `simd`."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from . import instructions
from .simd import (
    FP32,
    HAS_AVX512,
    I16,
    I32,
    I64,
    LANES,
    WORDS,
    bits_of,
    broadcast,
    call_llvm,
    element_pointer,
    for_kind,
    instruction,
    widen,
)

_COUNT = LANES if HAS_AVX512 else LANES // 2
_FLOATS, _INTEGERS = ir.VectorType(ir.FloatType(), _COUNT), ir.VectorType(I32, _COUNT)  # one register of each
_MATRIX = types.UniTuple(types.int64, 2)


def _add_floats(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    return call_llvm(builder, f"llvm.fmuladd.v{_COUNT}f32", _FLOATS, a, b, sums)


def _add_pairs(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    """In each lane, add the products of the two 16-bit integers in `a` with the two in `b`."""
    if HAS_AVX512 or instructions.has("avxvnni"):
        return call_llvm(builder, f"llvm.x86.avx512.vpdpwssd.{32 * _COUNT}", _INTEGERS, sums, a, b)
    shorts = (builder.bitcast(x, ir.VectorType(I16, 2 * _COUNT)) for x in (a, b))
    return builder.add(sums, call_llvm(builder, "llvm.x86.avx2.pmadd.wd", _INTEGERS, *shorts))


class _Matrix:
    """Emits reads and writes of a matrix of 32-bit words, which is given as an address and the step between rows."""

    def __init__(self, builder: Any, pair: Any) -> None:
        self._builder = builder
        self._address, self._step = cgutils.unpack_tuple(builder, pair)

    def at(self, row: Any, column: Any, kind: Any) -> Any:
        builder = self._builder
        row, column = (I64(index) if isinstance(index, int) else index for index in (row, column))
        index = builder.add(builder.mul(row, self._step), column)
        return builder.bitcast(
            builder.gep(builder.inttoptr(self._address, I32.as_pointer()), [index]), kind.as_pointer()
        )

    def vector(self, row: Any, column: Any, kind: Any = _FLOATS) -> Any:
        return self._builder.load(self.at(row, column, kind), align=4)

    def repeated(self, row: Any, column: Any, kind: Any = _FLOATS) -> Any:
        return broadcast(self._builder, self.vector(row, column, kind.element), _COUNT)


def product(rows: int, columns: int, *, transposed: bool = False, shrinks: bool = False) -> Any:
    """A function (rounds, sums, left, scales, right, depth, adds) that multiplies `left` by `right`.

    `left` has `rows` rows of `depth` numbers, stored by column if it is `transposed`, and `right` has the `columns`.
    Each matrix is given as an address and the step between its rows, in 32-bit words. The product replaces the float32
    `sums` if `adds` is 0, and is otherwise added to them. If the function `shrinks`, then `adds` is the address of a
    row of factors, by which the sums are first multiplied.

    The operands are float32, or with `rounds` the words of `rounding`. The one column of `scales` then has the scales
    of `left`'s rows, and the scales of `right`'s columns follow its last row.
    """
    starts = range(0, columns, _COUNT)
    places = [(row, column) for row in range(rows) for column in starts]

    def emit(builder: Any, rounds: Any, *operands: Any) -> None:
        sums, left, scales, right = (_Matrix(builder, pair) for pair in operands[:4])
        depth, adds = operands[4:]
        is_added = builder.icmp_signed("!=", adds, I64(0))

        def before(row: int, column: int) -> Any:
            if not shrinks:
                return sums.vector(row, column)
            factors = builder.inttoptr(builder.add(adds, I64(4 * column)), _FLOATS.as_pointer())
            return builder.fmul(sums.vector(row, column), builder.load(factors, align=4))

        def accumulate(held: dict[tuple[int, int], Any], kind: Any, add: Any, count: Any) -> None:
            with cgutils.for_range(builder, count) as loop:
                factors = {column: right.vector(loop.index, column, kind) for column in starts}
                for row in range(rows):
                    number = (
                        left.repeated(loop.index, row, kind) if transposed else left.repeated(row, loop.index, kind)
                    )
                    for column, factor in factors.items():
                        builder.store(add(builder, builder.load(held[row, column]), number, factor), held[row, column])

        def in_floats() -> None:
            held = {place: cgutils.alloca_once_value(builder, _FLOATS(None)) for place in places}
            with builder.if_then(is_added):
                for place, register in held.items():
                    builder.store(before(*place), register)
            accumulate(held, _FLOATS, _add_floats, depth)
            for place, register in held.items():
                builder.store(builder.load(register), sums.at(*place, _FLOATS), align=4)

        def in_integers() -> None:
            held = {place: cgutils.alloca_once_value(builder, _INTEGERS(None)) for place in places}
            accumulate(held, _INTEGERS, _add_pairs, pairs := builder.lshr(depth, I64(1)))
            with builder.if_else(is_added) as branches:
                for branch, has_sums in zip(branches, (True, False), strict=True):
                    with branch:
                        scale_and_store(held, pairs, has_sums)

        def scale_and_store(held: dict[tuple[int, int], Any], pairs: Any, has_sums: bool) -> None:
            of_columns = {column: right.vector(pairs, column) for column in starts}
            for row in range(rows):
                of_row = scales.repeated(row, 0)
                for column in starts:
                    value = builder.fmul(builder.sitofp(builder.load(held[row, column]), _FLOATS), of_columns[column])
                    if has_sums:
                        value = _add_floats(builder, before(row, column), value, of_row)
                    else:
                        value = builder.fmul(value, of_row)
                    builder.store(value, sums.at(row, column, _FLOATS), align=4)

        if not instructions.has_integer_product():
            return in_floats()
        with builder.if_else(rounds) as (rounded, plain):
            with rounded:
                in_integers()
            with plain:
                in_floats()

    return instruction(types.none(types.boolean, *[_MATRIX] * 4, types.int64, types.int64))(emit)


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
