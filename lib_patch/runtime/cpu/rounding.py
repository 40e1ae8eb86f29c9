"""Round blocks of numbers to 16-bit integers for `matrices.product`, and tell where that loses too much.

A *block* is a run of numbers along the axis that a product sums over. It is divided by its *scale* and rounded, and
each two neighbours are packed into one 32-bit *word*. The scale gives the longer of the block's two halves the
Euclidean length LENGTH. So every number fits 16 bits, and by the inequality of Cauchy and Schwarz no sum of two blocks'
products passes 2 LENGTH^2 < 2^31, whatever the numbers are. A block with a NaN or an infinity gets the scale NaN.

Every number of a block gets the same absolute error, where fp16 gives each the same relative error. That is worse only
if a large number of one operand meets a small one of the other. `is_drowned` sees this in a row of results, and
`is_lopsided` sees a huge weight that could spoil a single column. The kernels *refuse* such work, and their launchers
have it done again in float32.
"""

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .simd import (
    FLOATS,
    I16,
    I32,
    I64,
    LANES,
    VECTOR,
    WORDS,
    Matrix,
    Vector,
    call_llvm,
    element_pointer,
    evens,
    float32s,
    get,
    inlined,
    instruction,
    larger,
    load,
    multiply_add,
    odds,
    on_the_stack,
    put,
    splat,
    square_root,
    words,
)

LENGTH = 32700.0
MOST_ROWS = 96
NOISE = LENGTH**2 / 3
"""The variance that rounding adds to the product of two blocks whose scales are 1."""
_WHOLE = 1.5 * 2**23
"""Adding this to a float32 rounds it, and leaves the integer in its lowest bits."""
_LEAST_SQUARES = 1e-24
"""The sum of squares that a block of zeros is given, so that the product of two scales is never a slow denormal."""
_MOST_BITS = 8
"""How many bits the largest number of a run may stand above the typical one."""
_SHORTS = ir.VectorType(I16, 2 * LANES)
_room_for_squares = on_the_stack(MOST_ROWS)


def _pick_shorts(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, picks: list[int]) -> ir.Value:
    order = ir.VectorType(I32, 2 * LANES)(picks)
    return builder.bitcast(builder.shuffle_vector(*(builder.bitcast(x, _SHORTS) for x in (a, b)), order), FLOATS)


@instruction(VECTOR(VECTOR, VECTOR))
def _pack_in_order(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    """Pack the lower 16 bits of all 32 lanes into one vector, in order."""
    return _pick_shorts(builder, first, second, list(range(0, 4 * LANES, 2)))


@instruction(VECTOR(VECTOR, VECTOR))
def _pack_by_lane(builder: ir.IRBuilder, low: ir.Value, high: ir.Value) -> ir.Value:
    """Pack the lower 16 bits of both operands' lanes into the same lane of one vector."""
    moved = builder.shl(builder.bitcast(high, WORDS), words(16))
    return _pick_shorts(builder, low, moved, [i + i % 2 * 2 * LANES for i in range(2 * LANES)])


@inlined
def _whole(value: Vector, factor: Vector) -> Vector:
    return multiply_add(value, factor, splat(_WHOLE))


@inlined
def scales_for(squares: Vector, other_squares: Vector) -> Vector:
    """Return the scales of 16 blocks, from the sums of squares of their two halves."""
    longer = larger(splat(_LEAST_SQUARES), larger(squares, other_squares))
    return multiply_add(squares + other_squares, splat(0.0), square_root(longer) * splat(1 / LENGTH))  # keeps a NaN


@inlined
def round_rows(to: Matrix, scales: int, source: Matrix, kind: int, rows: int, depth: int) -> None:
    """Round up to MOST_ROWS rows of `depth` numbers. A matrix is an address and the step between its rows.

    `depth` is a multiple of 16. Whole vectors are written, both to `scales` and to each row of `to`.
    """
    squares, last, padded = _room_for_squares(), depth - LANES, rows + -rows % LANES
    for row in range(padded):
        one = other = splat(0.0)
        for i in range(0, depth if row < rows else 0, 2 * LANES):
            a = load(source[0], kind, row * source[1] + i, LANES)
            b = load(source[0], kind, row * source[1] + min(i + LANES, last), LANES)
            one, other = multiply_add(a, a, one), multiply_add(b, b, other)
        put(squares, row * LANES, one + other)
    for top in range(0, padded, LANES):
        group = squares + top * LANES * 4
        for i in range(LANES - 2):  # each turn folds two vectors into one, until each row has two lanes left
            a, b = get(group, 2 * i % LANES * LANES), get(group, (2 * i + 1) % LANES * LANES)
            put(group, i * LANES, evens(a, b) + odds(a, b))
        a, b = get(group, (LANES - 4) * LANES), get(group, (LANES - 3) * LANES)
        found = scales_for(evens(a, b), odds(a, b))
        put(scales, top, found)
        put(squares, top, splat(1.0) / found)
    for row in range(rows):
        factor = splat(float32s(squares)[row])
        for i in range(0, depth, 2 * LANES):
            a = load(source[0], kind, row * source[1] + i, LANES)
            b = load(source[0], kind, row * source[1] + min(i + LANES, last), LANES)
            put(to[0], row * to[1] + i // 2, _pack_in_order(_whole(a, factor), _whole(b, factor)))


@inlined
def pack_columns(to: Matrix, source: Matrix, depth: int, scales: Vector) -> None:
    """Do the work of `round_columns` for a caller that has already found the scales."""
    factors = splat(1.0) / scales
    for i in range(depth // 2):
        low, high = get(source[0], 2 * i * source[1]), get(source[0], (2 * i + 1) * source[1])
        put(to[0], i * to[1], _pack_by_lane(_whole(low, factors), _whole(high, factors)))
    put(to[0], depth // 2 * to[1], scales)


@inlined
def round_columns(to: Matrix, source: Matrix, depth: int) -> None:
    """Round 16 columns of `depth` float32 numbers, a multiple of 4. Their scales follow the last row of words."""
    first = second = third = fourth = splat(0.0)
    for i in range(0, depth, 4):
        a, b = get(source[0], i * source[1]), get(source[0], (i + 1) * source[1])
        c, d = get(source[0], (i + 2) * source[1]), get(source[0], (i + 3) * source[1])
        first, second = multiply_add(a, a, first), multiply_add(b, b, second)
        third, fourth = multiply_add(c, c, third), multiply_add(d, d, fourth)
    pack_columns(to, source, depth, scales_for(first + third, second + fourth))


@instruction(types.boolean(VECTOR, VECTOR))
def is_drowned(builder: ir.IRBuilder, results: ir.Value, least_squares: ir.Value) -> ir.Value:
    """Return whether three quarters of the results are NaN, or have squares below `least_squares`.

    A few results are always small by chance.
    """
    squares = builder.fadd(builder.fmul(results, results), FLOATS([1e-16] * LANES))  # what fp16 rounds to zero is safe
    small = builder.bitcast(builder.fcmp_unordered("<", squares, least_squares), I16)
    return builder.icmp_unsigned(">=", builder.ctpop(small), I16(LANES * 3 // 4))


@instruction(types.boolean(types.UniTuple(types.int64, 2), types.int64, types.int64))
def is_lopsided(builder: ir.IRBuilder, source: ir.Value, rows: ir.Value, count: ir.Value) -> ir.Value:
    """Return whether up to 65,536 fp16 numbers hold a NaN, an infinity, or a number far above the typical one.

    The typical number is the geometric mean of those that are not zero, since zeros are rounded exactly. Each row is
    read 32 numbers at a time, and its last read is moved back to end with the row.
    """

    def each(value: int) -> ir.Value:
        return _SHORTS([value] * _SHORTS.count)

    def reduced(name: str, tally: ir.Value) -> ir.Value:
        wide = builder.zext(builder.load(tally), ir.VectorType(I32, _SHORTS.count))
        return call_llvm(builder, f"llvm.vector.reduce.{name}.v{_SHORTS.count}i32", I32, wide)

    def pick(name: str, a: ir.Value, b: ir.Value) -> ir.Value:
        return call_llvm(builder, f"llvm.{name}.v{_SHORTS.count}i16", _SHORTS, a, b)

    (address, step), last = cgutils.unpack_tuple(builder, source), builder.sub(count, I64(_SHORTS.count))
    highest, exponents, numbers = (cgutils.alloca_once_value(builder, each(0)) for _ in range(3))
    with (
        cgutils.for_range(builder, rows) as row,
        cgutils.for_range_slice(builder, I64(0), count, I64(_SHORTS.count)) as (i, _),
    ):
        index = builder.add(builder.mul(row.index, step), builder.select(builder.icmp_signed("<", i, last), i, last))
        sizes = builder.and_(builder.load(element_pointer(builder, address, index, _SHORTS), align=2), each(0x7FFF))
        builder.store(pick("umax", builder.load(highest), sizes), highest)
        builder.store(builder.add(builder.load(exponents), builder.lshr(sizes, each(10))), exponents)
        builder.store(builder.add(builder.load(numbers), pick("umin", sizes, each(1))), numbers)
    top = builder.lshr(reduced("umax", highest), I32(10))
    least = builder.mul(builder.sub(top, I32(_MOST_BITS)), reduced("add", numbers))
    is_finite = builder.icmp_signed("<", top, I32(31))
    return builder.or_(builder.not_(is_finite), builder.icmp_signed("<", reduced("add", exponents), least))
