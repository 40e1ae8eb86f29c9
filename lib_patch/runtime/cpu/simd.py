"""A 16-lane float32 vector for Numba, with loads and stores that convert fp16 and bf16.

Numba has no half types and its auto-vectoriser stops at 256 bits. These intrinsics emit
target-neutral LLVM vectors, which become one AVX-512, two AVX2 or four NEON registers.
"""

import operator
import platform
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from . import instructions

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
pasted = njit(inline="always", **OPTIONS)
"""For a large function with one caller. LLVM would compile it by itself, and again in each function above it."""

HAS_AVX512 = instructions.has("avx512dq")
if platform.machine().lower() in ("x86_64", "amd64") and not instructions.has("f16c"):
    # LLVM would call conversion helpers that the process may lack, and abort.
    raise ImportError("this CPU has no F16C instructions")

I16, I32, I64 = (ir.IntType(bits) for bits in (16, 32, 64))
FLOATS = ir.VectorType(ir.FloatType(), LANES)
_HALVES = ir.VectorType(ir.HalfType(), LANES)
WORDS = ir.VectorType(I32, LANES)
_SHORTS = ir.VectorType(I16, LANES)


@inlined
def size_of(kind: int) -> int:
    return 8 if kind == FP64 else 4 if kind == FP32 else 2


class _Vector(types.Type):
    pass


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _Vector) -> None:
        super().__init__(manager, numba_type, FLOATS)


VECTOR = _Vector("fastnorm_float32x16")


def instruction(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *operands)` into a function that Numba code calls with `signature`."""

    def define(emit: Callable[..., Any]) -> Any:
        def typer(context: Any, *operands: Any) -> Any:
            def lower(context: Any, builder: Any, _: Any, packed: Any) -> Any:
                # Numba optimises a function again after LLVM has prepared it for machine code. That may have made
                # `null + address` of an address, and LLVM would then assume that nothing is read or written there.
                builder.function.attributes.update(["null_pointer_is_valid"])  # `add` knows few attributes
                result = emit(builder, *cgutils.unpack_tuple(builder, packed[0]))
                return context.get_dummy_value() if result is None else result

            return signature.return_type(types.StarArgTuple.from_types(signature.args)), lower

        return intrinsic(typer)

    return define


def _define_operator(function: Callable[..., Any], name: str) -> None:
    @type_callable(function)
    def infer(context: Any) -> Any:
        return lambda a, b: VECTOR if a == b == VECTOR else None

    @lower_builtin(function, VECTOR, VECTOR)
    def lower(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        return getattr(builder, name)(*operands)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def call_llvm(builder: Any, name: str, returns: Any, *operands: Any) -> Any:
    prototype = ir.FunctionType(returns, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), operands)


def broadcast(builder: Any, scalar: Any, lanes: int = LANES) -> Any:
    blank = ir.VectorType(scalar.type, lanes)(ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(blank, scalar, I32(0)), blank, ir.VectorType(I32, lanes)(None))


def words(value: int) -> Any:
    return WORDS([value] * LANES)


def _first_lanes(builder: Any, count: Any) -> Any:
    limit = broadcast(builder, builder.trunc(count, I32))
    return builder.icmp_signed("<", WORDS(list(range(LANES))), limit)


def element_pointer(builder: Any, address: Any, index: Any, bits: Any) -> Any:
    offset = builder.mul(index, I64(bits.element.width // 8))
    return builder.inttoptr(builder.add(address, offset), bits.as_pointer())


def bits_of(kind: int) -> Any:
    return WORDS if kind == FP32 else _SHORTS


def for_kind(builder: Any, kind: Any, emit: Callable[[int], None]) -> None:
    """Branch on the element kind. LLVM drops the branches where `kind` is a constant."""
    for case in (FP32, FP16, BF16):
        with builder.if_then(builder.icmp_signed("==", kind, I64(case))):
            emit(case)


def widen(builder: Any, bits: Any, kind: int) -> Any:
    if kind == FP16:
        return builder.fpext(builder.bitcast(bits, _HALVES), FLOATS)
    if kind == BF16:
        bits = builder.shl(builder.zext(bits, WORDS), words(16))
    return builder.bitcast(bits, FLOATS)


def _narrow(builder: Any, value: Any, kind: int) -> Any:
    if kind == FP16:
        return builder.bitcast(builder.fptrunc(value, _HALVES), _SHORTS)
    bits = builder.bitcast(value, WORDS)
    if kind == FP32:
        return bits
    # Round to nearest even. The carry could turn a NaN into a number, so NaNs are rewritten.
    odd = builder.and_(builder.lshr(bits, words(16)), words(1))
    rounded = builder.lshr(builder.add(bits, builder.add(odd, words(0x7FFF))), words(16))
    is_nan = builder.fcmp_unordered("uno", value, value)
    return builder.trunc(builder.select(is_nan, words(0x7FC0), rounded), _SHORTS)


@instruction(VECTOR(types.int64, types.int64, types.int64, types.int64))
def load(builder: Any, address: Any, kind: Any, index: Any, count: Any) -> Any:
    """Read `count` (1 to LANES) elements from `address[index]`. The other lanes are zero."""
    result = cgutils.alloca_once(builder, FLOATS)

    def emit(case: int) -> None:
        bits = bits_of(case)
        name = f"llvm.masked.load.v{LANES}{bits.element}.p0"
        pointer = element_pointer(builder, address, index, bits)
        raw = call_llvm(builder, name, bits, pointer, I32(1), _first_lanes(builder, count), bits(None))
        builder.store(widen(builder, raw, case), result)

    for_kind(builder, kind, emit)
    return builder.load(result)


@instruction(types.none(types.int64, types.int64, types.int64, types.int64, VECTOR))
def store(builder: Any, address: Any, kind: Any, index: Any, count: Any, value: Any) -> None:
    """Write the first `count` (1 to LANES) lanes to `address[index]`."""

    def emit(case: int) -> None:
        bits = bits_of(case)
        name = f"llvm.masked.store.v{LANES}{bits.element}.p0"
        pointer = element_pointer(builder, address, index, bits)
        raw = _narrow(builder, value, case)
        call_llvm(builder, name, ir.VoidType(), raw, pointer, I32(1), _first_lanes(builder, count))

    for_kind(builder, kind, emit)


@instruction(VECTOR(types.int64, types.int64))
def get(builder: Any, address: Any, index: Any) -> Any:
    """`load` for a whole vector of float32, which compiles faster."""
    return builder.load(builder.bitcast(element_pointer(builder, address, index, WORDS), FLOATS.as_pointer()), align=4)


@instruction(types.none(types.int64, types.int64, VECTOR))
def put(builder: Any, address: Any, index: Any, value: Any) -> None:
    """`store` for a whole vector of float32."""
    builder.store(builder.bitcast(value, WORDS), element_pointer(builder, address, index, WORDS), align=4)


def on_the_stack(vectors: int) -> Any:
    """A function that returns the address of room for so many vectors, which lasts as long as its caller runs."""
    return instruction(types.int64())(
        lambda builder: builder.ptrtoint(cgutils.alloca_once(builder, FLOATS, vectors), I64)
    )


@instruction(types.none(types.int64, types.int64, types.int64))
def prefetch(builder: Any, address: Any, kind: Any, index: Any) -> None:
    """Start fetching the vector at `address[index]` into the cache. Any address is safe."""
    for_kind(
        builder, kind, lambda case: emit_prefetch(builder, element_pointer(builder, address, index, bits_of(case)))
    )


@inlined
def fetch(address: int, start: int, size: int) -> None:
    """`prefetch` for `size` bytes, which begin `start` bytes after the address."""
    for line in range(address + start, address + start + size, 64):
        prefetch(line, FP32, 0)


def emit_prefetch(builder: Any, pointer: Any) -> None:
    line = builder.bitcast(pointer, cgutils.voidptr_t)
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(3), I32(1))


@instruction(VECTOR(types.float32))
def splat(builder: Any, scalar: Any) -> Any:
    return broadcast(builder, scalar)


@instruction(VECTOR(VECTOR, types.int64))
def keep_first(builder: Any, value: Any, count: Any) -> Any:
    """Zero the lanes from `count` on."""
    return builder.select(_first_lanes(builder, count), value, FLOATS(None))


def emit_multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call_llvm(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)


multiply_add = instruction(VECTOR(VECTOR, VECTOR, VECTOR))(emit_multiply_add)


@instruction(VECTOR(VECTOR, VECTOR))
def leak(builder: Any, value: Any, slope: Any) -> Any:
    """Leaky ReLU, which lets NaN through."""
    return builder.select(builder.fcmp_ordered(">", value, FLOATS(None)), value, builder.fmul(value, slope))


@instruction(VECTOR(VECTOR, VECTOR))
def larger(builder: Any, a: Any, b: Any) -> Any:
    """Where either is NaN, `b`."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@instruction(VECTOR(VECTOR))
def square_root(builder: Any, value: Any) -> Any:
    return call_llvm(builder, f"llvm.sqrt.v{LANES}f32", FLOATS, value)


@instruction(types.float32(VECTOR))
def total(builder: Any, value: Any) -> Any:
    """Sum the lanes pairwise, in the same order on every CPU."""
    width = LANES // 2
    while width:
        rotation = WORDS([(lane + width) % LANES for lane in range(LANES)])
        value = builder.fadd(value, builder.shuffle_vector(value, value, rotation))
        width //= 2
    return builder.extract_element(value, I32(0))


def _shuffle(lanes: Iterable[int]) -> Any:
    """A function that picks these lanes from two vectors laid end to end."""
    picks = WORDS(list(lanes))
    return instruction(VECTOR(VECTOR, VECTOR))(lambda builder, a, b: builder.shuffle_vector(a, b, picks))


evens, odds = (_shuffle(range(first, 2 * LANES, 2)) for first in (0, 1))
zip_low, zip_high = (_shuffle(first + i // 2 + i % 2 * LANES for i in range(LANES)) for first in (0, LANES // 2))


@instruction(types.none(types.int64, types.int64))
def copy_16_bytes(builder: Any, to: Any, source: Any) -> None:
    pointer = ir.VectorType(I32, 4).as_pointer()
    builder.store(builder.load(builder.inttoptr(source, pointer), align=1), builder.inttoptr(to, pointer), align=1)


@instruction(types.int64(types.int64))
def take_ticket(builder: Any, counter: Any) -> Any:
    """Atomically add one to the int64 at address `counter`, and return what it held."""
    return builder.atomic_rmw("add", builder.inttoptr(counter, I64.as_pointer()), I64(1), "monotonic")


def _pointer_to(element: Any, emitted: Any) -> Any:
    """A function that makes an address indexable."""
    signature = types.CPointer(element)(types.int64)
    return instruction(signature)(lambda builder, address: builder.inttoptr(address, emitted.as_pointer()))


bytes_at = _pointer_to(types.uint8, ir.IntType(8))
int64s = _pointer_to(types.int64, I64)
float32s = _pointer_to(types.float32, ir.FloatType())
float64s = _pointer_to(types.float64, ir.DoubleType())


@instruction(types.voidptr(types.int64))
def as_pointer(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, cgutils.voidptr_t)
