"""Multiply and transpose small matrices inside a CPU kernel, keeping every sum in a register."""

import itertools
from collections.abc import Callable, Sequence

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

_REGISTERS, _COUNT = (32, LANES) if HAS_AVX512 else (16, LANES // 2)  # and the words in each
_HAS_VNNI = instructions.has("avx512vnni" if HAS_AVX512 else "avxvnni")
_FLOATS, _INTEGERS = ir.VectorType(ir.FloatType(), _COUNT), ir.VectorType(I32, _COUNT)  # one register of each
_MATRIX = types.UniTuple(types.int64, 2)


def _add_floats(builder: ir.IRBuilder, sums: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    return call_llvm(builder, f"llvm.fmuladd.v{_COUNT}f32", _FLOATS, a, b, sums)


def _add_pairs(builder: ir.IRBuilder, sums: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    """In each lane, add the products of the two 16-bit integers in `a` with the two in `b`."""
    if _HAS_VNNI:
        return call_llvm(builder, f"llvm.x86.avx512.vpdpwssd.{32 * _COUNT}", _INTEGERS, sums, a, b)
    shorts = (builder.bitcast(x, ir.VectorType(I16, 2 * _COUNT)) for x in (a, b))
    return builder.add(sums, call_llvm(builder, "llvm.x86.avx2.pmadd.wd", _INTEGERS, *shorts))


class _Matrix:
    """An emitter of LLVM code that reads and writes a matrix of 32-bit words, from its column `first` on."""

    def __init__(self, builder: ir.IRBuilder, address: ir.Value, step: ir.Value, first: ir.Value | None = None) -> None:
        self._builder, self._step = builder, step
        self._start = builder.gep(builder.inttoptr(address, I32.as_pointer()), [I64(0) if first is None else first])

    def _at(self, row: ir.Value | int, column: ir.Value | int, kind: ir.Type) -> ir.Value:
        builder = self._builder
        row, column = (I64(index) if isinstance(index, int) else index for index in (row, column))
        index = builder.add(builder.mul(row, self._step), column)
        return builder.bitcast(builder.gep(self._start, [index]), kind.as_pointer())

    def read(self, row: ir.Value | int, column: ir.Value | int, kind: ir.Type = _FLOATS) -> ir.Value:
        return self._builder.load(self._at(row, column, kind), align=4)

    def repeated(self, row: ir.Value | int, column: ir.Value | int, kind: ir.Type = _FLOATS) -> ir.Value:
        return broadcast(self._builder, self.read(row, column, kind.element), _COUNT)

    def write(self, row: int, column: int, value: ir.Value) -> None:
        self._builder.store(value, self._at(row, column, _FLOATS), align=4)


class _Tile:
    """An emitter of LLVM code for as many columns of a `product` as the registers can sum at once."""

    def __init__(
        self,
        builder: ir.IRBuilder,
        operands: Sequence[ir.Value],
        first: ir.Value,
        *,
        rows: int,
        width: int,
        transposed: bool,
        shrinks: bool,
    ) -> None:
        sums, left, scales, right = (cgutils.unpack_tuple(builder, pair) for pair in operands[:4])
        self._builder, self._depth, adds = builder, operands[4], operands[5]
        self._sums, self._right = (_Matrix(builder, address, step, first) for address, step in (sums, right))
        self._left, self._scales = _Matrix(builder, *left), _Matrix(builder, *scales)
        self._factors = _Matrix(builder, adds, I64(0), first) if shrinks else None
        self._adds = builder.icmp_signed("!=", adds, I64(0))
        self._rows, self._columns, self._transposed = range(rows), range(0, width, _COUNT), transposed

    def in_floats(self) -> None:
        builder, held = self._builder, self._zeros(_FLOATS)
        with builder.if_then(self._adds):
            for place, register in held.items():
                builder.store(self._before(*place), register)
        self._accumulate(held, _FLOATS, _add_floats, self._depth)
        for (row, column), register in held.items():
            self._sums.write(row, column, builder.load(register))

    def in_integers(self) -> None:
        builder, held, words = self._builder, self._zeros(_INTEGERS), self._builder.lshr(self._depth, I64(1))
        self._accumulate(held, _INTEGERS, _add_pairs, words)
        with builder.if_else(self._adds) as branches:
            for branch, adds in zip(branches, (True, False), strict=True):
                with branch:
                    self._scale(held, words, adds)

    def _zeros(self, kind: ir.Type) -> dict[tuple[int, int], ir.Value]:
        places = itertools.product(self._rows, self._columns)
        return {place: cgutils.alloca_once_value(self._builder, kind(None)) for place in places}

    def _before(self, row: int, column: int) -> ir.Value:
        sums = self._sums.read(row, column)
        return self._builder.fmul(sums, self._factors.read(0, column)) if self._factors else sums

    def _accumulate(
        self, held: dict[tuple[int, int], ir.Value], kind: ir.Type, add: Callable[..., ir.Value], words: ir.Value
    ) -> None:
        builder, left = self._builder, self._left
        with cgutils.for_range(builder, words) as (i, _):
            vectors = {column: self._right.read(i, column, kind) for column in self._columns}
            for row in self._rows:
                word = left.repeated(i, row, kind) if self._transposed else left.repeated(row, i, kind)
                for column, vector in vectors.items():
                    builder.store(add(builder, builder.load(held[row, column]), word, vector), held[row, column])

    def _scale(self, held: dict[tuple[int, int], ir.Value], words: ir.Value, adds: bool) -> None:
        builder, of_columns = self._builder, {column: self._right.read(words, column) for column in self._columns}
        for row in self._rows:
            of_row = self._scales.repeated(row, 0)
            for column, of_column in of_columns.items():
                value = builder.fmul(builder.sitofp(builder.load(held[row, column]), _FLOATS), of_column)
                if adds:
                    value = _add_floats(builder, self._before(row, column), value, of_row)
                self._sums.write(row, column, value if adds else builder.fmul(value, of_row))


def product(rows: int, columns: int, *, transposed: bool = False, shrinks: bool = False) -> Callable[..., None]:
    """Return a function (rounds, sums, left, scales, right, depth, adds) that multiplies `left` by `right`.

    `left` has `rows` rows of `depth` numbers, stored by column if it is `transposed`, and `right` has the `columns`.
    Each matrix is given as an address and the step between its rows, in 32-bit words. The product replaces the float32
    `sums` if `adds` is 0, and is otherwise added to them. If the function `shrinks`, then `adds` is the address of a
    row of factors, by which the sums are first multiplied.

    The operands are float32, or with `rounds` the words of `rounding`. The one column of `scales` then has the scales
    of `left`'s rows, and the scales of `right`'s columns follow its last row.
    """

    def emit(builder: ir.IRBuilder, rounds: ir.Value, *operands: ir.Value) -> None:
        def multiply(in_integers: bool) -> None:
            spare = 1 + (in_integers and not _HAS_VNNI)  # for one number of `left`, and one product
            most = (_REGISTERS - spare) // (rows + 1) * _COUNT
            width = max(size for size in range(_COUNT, most + 1, _COUNT) if columns % size == 0)
            with cgutils.for_range_slice(builder, I64(0), I64(columns), I64(width)) as (first, _):
                tile = _Tile(builder, operands, first, rows=rows, width=width, transposed=transposed, shrinks=shrinks)
                (tile.in_integers if in_integers else tile.in_floats)()

        if not instructions.has_integer_product():
            return multiply(False)
        with builder.if_else(rounds) as branches:
            for branch, in_integers in zip(branches, (True, False), strict=True):
                with branch:
                    multiply(in_integers)

    return instruction(types.none(types.boolean, *[_MATRIX] * 4, types.int64, types.int64))(emit)


@instruction(types.none(*[types.int64] * 5))
def transpose(
    builder: ir.IRBuilder, to: ir.Value, to_step: ir.Value, source: ir.Value, kind: ir.Value, step: ir.Value
) -> None:
    """Write four columns of a matrix with 16 rows, `step` elements apart, as four float32 vectors, `to_step` apart.

    The loads put each fourth row in place, so that no shuffle crosses the quarters of a vector, which is slow on AVX2.
    """

    def join(a: ir.Value, b: ir.Value) -> ir.Value:
        return builder.shuffle_vector(a, b, ir.VectorType(I32, 2 * a.type.count)(list(range(2 * a.type.count))))

    def mix(a: ir.Value, b: ir.Value, picks: tuple[int, ...]) -> ir.Value:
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
