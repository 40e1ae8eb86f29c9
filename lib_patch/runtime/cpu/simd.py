"""A 16-lane float32 vector for Numba, with loads and stores that convert fp16 and bf16.

Numba has no half types and its auto-vectoriser stops at 256 bits. These intrinsics emit
target-neutral LLVM vectors, which become one AVX-512, two AVX2 or four NEON registers.
"""

import operator
import platform
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import config, njit, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
FP32, FP16, BF16, FP64 = range(4)  # the vectors take only the first three

OPTIONS: Any = {
    "forceinline": True,
    "error_model": "numpy",  # no checks for division by zero
    "_nrt": False,  # no reference counts: nothing here allocates
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}
inlined = njit(**OPTIONS)

_FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
HAS_AVX512 = "+avx512dq" in _FEATURES
if platform.machine().lower() in ("x86_64", "amd64") and "+f16c" not in _FEATURES:
    # LLVM would call conversion helpers that the process may lack, and abort.
    raise ImportError("this CPU has no F16C instructions")

_I16, _I32, _I64 = (ir.IntType(bits) for bits in (16, 32, 64))
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_HALVES = ir.VectorType(ir.HalfType(), LANES)
_WORDS = ir.VectorType(_I32, LANES)
_SHORTS = ir.VectorType(_I16, LANES)


@inlined
def size_of(kind: int) -> int:
    return 8 if kind == FP64 else 4 if kind == FP32 else 2


class _Vector(types.Type):
    pass


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _Vector) -> None:
        super().__init__(manager, numba_type, _FLOATS)


_vector = _Vector("fastnorm_float32x16")


def _instruction(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *operands)` into a function that Numba code calls with `signature`."""

    def define(emit: Callable[..., Any]) -> Any:
        def typer(context: Any, *operands: Any) -> Any:
            def lower(context: Any, builder: Any, _: Any, packed: Any) -> Any:
                result = emit(builder, *cgutils.unpack_tuple(builder, packed[0]))
                return context.get_dummy_value() if result is None else result

            return signature.return_type(types.StarArgTuple.from_types(signature.args)), lower

        return intrinsic(typer)

    return define


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    @type_callable(function)
    def infer(context: Any) -> Any:
        return lambda a, b: _vector if a == b == _vector else None

    @lower_builtin(function, _vector, _vector)
    def lower(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        return getattr(builder, instruction)(*operands)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def _call(builder: Any, name: str, returns: Any, *operands: Any) -> Any:
    prototype = ir.FunctionType(returns, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), operands)


def _broadcast(builder: Any, scalar: Any) -> Any:
    blank = ir.VectorType(scalar.type, LANES)(ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(blank, scalar, _I32(0)), blank, _WORDS(None))


def _words(value: int) -> Any:
    return _WORDS([value] * LANES)


def _first_lanes(builder: Any, count: Any) -> Any:
    limit = _broadcast(builder, builder.trunc(count, _I32))
    return builder.icmp_signed("<", _WORDS(list(range(LANES))), limit)


def _pointer(builder: Any, address: Any, index: Any, bits: Any) -> Any:
    offset = builder.mul(index, _I64(bits.element.width // 8))
    return builder.inttoptr(builder.add(address, offset), bits.as_pointer())


def _bits_of(kind: int) -> Any:
    return _WORDS if kind == FP32 else _SHORTS


def _for_kind(builder: Any, kind: Any, emit: Callable[[int], None]) -> None:
    """Branch on the element kind. LLVM drops the branches where `kind` is a constant."""
    for case in (FP32, FP16, BF16):
        with builder.if_then(builder.icmp_signed("==", kind, _I64(case))):
            emit(case)


def _widen(builder: Any, bits: Any, kind: int) -> Any:
    if kind == FP16:
        return builder.fpext(builder.bitcast(bits, _HALVES), _FLOATS)
    if kind == BF16:
        bits = builder.shl(builder.zext(bits, _WORDS), _words(16))
    return builder.bitcast(bits, _FLOATS)


def _narrow(builder: Any, value: Any, kind: int) -> Any:
    if kind == FP16:
        return builder.bitcast(builder.fptrunc(value, _HALVES), _SHORTS)
    bits = builder.bitcast(value, _WORDS)
    if kind == FP32:
        return bits
    # Round to nearest even. The carry could turn a NaN into a number, so NaNs are rewritten.
    odd = builder.and_(builder.lshr(bits, _words(16)), _words(1))
    rounded = builder.lshr(builder.add(bits, builder.add(odd, _words(0x7FFF))), _words(16))
    is_nan = builder.fcmp_unordered("uno", value, value)
    return builder.trunc(builder.select(is_nan, _words(0x7FC0), rounded), _SHORTS)


@_instruction(_vector(types.int64, types.int64, types.int64, types.int64))
def load(builder: Any, address: Any, kind: Any, index: Any, count: Any) -> Any:
    """Read `count` (1 to LANES) elements from `address[index]`. The other lanes are zero."""
    result = cgutils.alloca_once(builder, _FLOATS)

    def emit(case: int) -> None:
        bits = _bits_of(case)
        name = f"llvm.masked.load.v{LANES}{bits.element}.p0"
        pointer = _pointer(builder, address, index, bits)
        raw = _call(builder, name, bits, pointer, _I32(1), _first_lanes(builder, count), bits(None))
        builder.store(_widen(builder, raw, case), result)

    _for_kind(builder, kind, emit)
    return builder.load(result)


@_instruction(types.none(types.int64, types.int64, types.int64, types.int64, _vector))
def store(builder: Any, address: Any, kind: Any, index: Any, count: Any, value: Any) -> None:
    """Write the first `count` (1 to LANES) lanes to `address[index]`."""

    def emit(case: int) -> None:
        bits = _bits_of(case)
        name = f"llvm.masked.store.v{LANES}{bits.element}.p0"
        pointer = _pointer(builder, address, index, bits)
        raw = _narrow(builder, value, case)
        _call(builder, name, ir.VoidType(), raw, pointer, _I32(1), _first_lanes(builder, count))

    _for_kind(builder, kind, emit)


@_instruction(types.none(types.int64, types.int64, types.int64))
def prefetch(builder: Any, address: Any, kind: Any, index: Any) -> None:
    """Start fetching the vector at `address[index]` into the cache. Any address is safe."""
    _for_kind(builder, kind, lambda case: _prefetch(builder, _pointer(builder, address, index, _bits_of(case))))


def _prefetch(builder: Any, pointer: Any) -> None:
    line = builder.bitcast(pointer, cgutils.voidptr_t)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), line, _I32(0), _I32(3), _I32(1))


@_instruction(_vector(types.float32))
def splat(builder: Any, scalar: Any) -> Any:
    return _broadcast(builder, scalar)


@_instruction(_vector(_vector, types.int64))
def keep_first(builder: Any, value: Any, count: Any) -> Any:
    """Zero the lanes from `count` on."""
    return builder.select(_first_lanes(builder, count), value, _FLOATS(None))


def _multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, a, b, c)


multiply_add = _instruction(_vector(_vector, _vector, _vector))(_multiply_add)


@_instruction(_vector(_vector, _vector))
def leak(builder: Any, value: Any, slope: Any) -> Any:
    """Leaky ReLU, which lets NaN through."""
    return builder.select(builder.fcmp_ordered(">", value, _FLOATS(None)), value, builder.fmul(value, slope))


@_instruction(_vector(_vector, _vector))
def larger(builder: Any, a: Any, b: Any) -> Any:
    """Where either is NaN, `b`."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def matrix_product(rows: int, vectors: int, row_step: int) -> Any:
    """A function (sums, left, right, depth, adds) that multiplies float32 matrices, with every sum in a register.

    `left` has `rows` rows of `depth` numbers, `row_step` apart. `right` has `depth` dense rows of `vectors` vectors.
    The product goes to the dense `sums`, or with `adds` onto them. The `left` after the next is fetched meanwhile.
    """

    def emit(builder: Any, sums: Any, left: Any, right: Any, depth: Any, adds: Any) -> None:
        sums, right = (builder.inttoptr(address, _FLOATS.as_pointer()) for address in (sums, right))
        left = builder.inttoptr(left, ir.FloatType().as_pointer())

        def at(start: Any, offset: int, index: Any = _I64(0), step: int = 0) -> Any:  # noqa: B008
            return builder.gep(start, [builder.add(builder.mul(index, _I64(step)), _I64(offset))])

        held = [cgutils.alloca_once_value(builder, _FLOATS(None)) for _ in range(rows * vectors)]
        with builder.if_then(adds):
            for i, register in enumerate(held):
                builder.store(builder.load(at(sums, i), align=4), register)
        with cgutils.for_range(builder, depth) as loop:
            _prefetch(builder, at(left, 2 * rows * row_step, loop.index, rows))
            factors = [builder.load(at(right, i, loop.index, vectors), align=4) for i in range(vectors)]
            for row in range(rows):
                number = _broadcast(builder, builder.load(at(left, row * row_step, loop.index, 1)))
                for factor, register in zip(factors, held[row * vectors :], strict=False):
                    builder.store(_multiply_add(builder, number, factor, builder.load(register)), register)
        for i, register in enumerate(held):
            builder.store(builder.load(register), at(sums, i), align=4)

    return _instruction(types.none(*[types.int64] * 4, types.boolean))(emit)


def strided_product(rows: int, vectors: int, width: int, transposed: bool) -> Any:
    """As `matrix_product`, for a `left` that is read in place: a function (sums, left, step, right, depth, factors).

    `left`'s rows lie `step` numbers apart, or if it is `transposed`, its columns. The rows of `right` and `sums` lie
    `width` apart. The product is added to the sums times the vectors at `factors`, or replaces them if that is 0.
    """

    def emit(builder: Any, sums: Any, left: Any, step: Any, right: Any, depth: Any, factors: Any) -> None:
        def at(address: Any, index: Any, kind: Any = _FLOATS) -> Any:
            return builder.inttoptr(builder.add(address, builder.mul(index, _I64(4))), kind.as_pointer())

        places = [_I64(row * width + i * LANES) for row in range(rows) for i in range(vectors)]
        held = [cgutils.alloca_once_value(builder, _FLOATS(None)) for _ in places]
        with builder.if_then(builder.icmp_signed("!=", factors, _I64(0))):
            for i, (place, register) in enumerate(zip(places, held, strict=True)):
                factor = builder.load(at(factors, _I64(i % vectors * LANES)), align=4)
                builder.store(builder.fmul(builder.load(at(sums, place), align=4), factor), register)
        with cgutils.for_range(builder, depth) as loop:
            start = builder.mul(loop.index, _I64(width))
            operands = [builder.load(at(right, builder.add(start, _I64(i * LANES))), align=4) for i in range(vectors)]
            for row in range(rows):
                far, near = (loop.index, _I64(row)) if transposed else (_I64(row), loop.index)
                number = builder.load(at(left, builder.add(builder.mul(far, step), near), ir.FloatType()))
                for operand, register in zip(operands, held[row * vectors :], strict=False):
                    total = _multiply_add(builder, _broadcast(builder, number), operand, builder.load(register))
                    builder.store(total, register)
        for place, register in zip(places, held, strict=True):
            builder.store(builder.load(register), at(sums, place), align=4)

    return _instruction(types.none(*[types.int64] * 6))(emit)


def _floor(builder: Any, value: Any) -> Any:
    return _call(builder, f"llvm.floor.v{LANES}f32", _FLOATS, value)


def _as_exponent(builder: Any, value: Any) -> Any:
    """Limit to the exponents that float32 has. NaN becomes the lowest."""
    for comparison, limit in ((">", -125.0), ("<", 128.0)):
        limits = _FLOATS([limit] * LANES)
        value = builder.select(builder.fcmp_ordered(comparison, value, limits), value, limits)
    return value


def _avx512(builder: Any, name: str, *operands: Any) -> Any:
    every_lane, default_rounding = (_FLOATS(None), _I16(-1)), _I32(4)
    return _call(builder, f"llvm.x86.avx512.mask.{name}.ps.512", _FLOATS, *operands, *every_lane, default_rounding)


@_instruction(_vector(_vector))
def fraction(builder: Any, t: Any) -> Any:
    """t - floor(t), for an exponent t."""
    if HAS_AVX512:
        return _avx512(builder, "reduce", t, _I32(9))  # round down, raising no exception
    t = _as_exponent(builder, t)
    return builder.fsub(t, _floor(builder, t))


@_instruction(_vector(_vector, _vector))
def times_power_of_two(builder: Any, value: Any, t: Any) -> Any:
    """value * 2^floor(t), for a value in [1, 2) and an exponent t."""
    if HAS_AVX512:
        return _avx512(builder, "scalef", value, t)
    exponent = builder.shl(builder.fptosi(_floor(builder, _as_exponent(builder, t)), _WORDS), _words(23))
    return builder.bitcast(builder.add(builder.bitcast(value, _WORDS), exponent), _FLOATS)


@inlined
def power_of_two(t: Any, kind: int) -> Any:
    """2^t, as exact as that kind of element needs: a whole power times a fitted polynomial."""
    f = fraction(t)
    if kind == FP32:  # relative error 1e-7
        p = multiply_add(f, splat(0.00186713057), splat(0.00901702925))
        p = multiply_add(f, p, splat(0.0557999139))
        p = multiply_add(f, p, splat(0.24016445))
        p = multiply_add(f, p, splat(0.693151312))
    else:  # 3e-6, under a hundredth of an fp16 step
        p = multiply_add(f, splat(0.0134266886), splat(0.0522424672))
        p = multiply_add(f, p, splat(0.241280208))
        p = multiply_add(f, p, splat(0.693044844))
    p = multiply_add(f, p, splat(1.0))
    return times_power_of_two(p, t)


@_instruction(types.float32(_vector))
def total(builder: Any, value: Any) -> Any:
    """Sum the lanes pairwise, in the same order on every CPU."""
    width = LANES // 2
    while width:
        rotation = _WORDS([(lane + width) % LANES for lane in range(LANES)])
        value = builder.fadd(value, builder.shuffle_vector(value, value, rotation))
        width //= 2
    return builder.extract_element(value, _I32(0))


def _shuffle(lanes: Iterable[int]) -> Any:
    """A function that picks these lanes from two vectors laid end to end."""
    picks = _WORDS(list(lanes))
    return _instruction(_vector(_vector, _vector))(lambda builder, a, b: builder.shuffle_vector(a, b, picks))


evens, odds = (_shuffle(range(first, 2 * LANES, 2)) for first in (0, 1))
zip_low, zip_high = (_shuffle(first + i // 2 + i % 2 * LANES for i in range(LANES)) for first in (0, LANES // 2))


@_instruction(types.none(types.int64, types.int64))
def copy_16_bytes(builder: Any, to: Any, source: Any) -> None:
    pointer = ir.VectorType(_I32, 4).as_pointer()
    builder.store(builder.load(builder.inttoptr(source, pointer), align=1), builder.inttoptr(to, pointer), align=1)


@_instruction(types.int64(types.int64))
def take_ticket(builder: Any, counter: Any) -> Any:
    """Atomically add one to the int64 at address `counter`, and return what it held."""
    return builder.atomic_rmw("add", builder.inttoptr(counter, _I64.as_pointer()), _I64(1), "monotonic")


def _pointer_to(element: Any, emitted: Any) -> Any:
    """A function that makes an address indexable."""
    signature = types.CPointer(element)(types.int64)
    return _instruction(signature)(lambda builder, address: builder.inttoptr(address, emitted.as_pointer()))


int64s = _pointer_to(types.int64, _I64)
float32s = _pointer_to(types.float32, ir.FloatType())
float64s = _pointer_to(types.float64, ir.DoubleType())


@_instruction(types.voidptr(types.int64))
def as_pointer(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, cgutils.voidptr_t)
