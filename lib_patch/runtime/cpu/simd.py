"""Give Numba a 16-lane float32 vector, with loads and stores that convert fp16 and bf16.

Numba has no half types and its auto-vectoriser stops at 256 bits. These intrinsics emit
target-neutral LLVM vectors, which become one AVX-512, two AVX2 or four NEON registers.
"""

import operator
import platform
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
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
"""The decorator for a large function with one caller.

Under `inlined`, LLVM would compile the function by itself, and again in each function above it.
"""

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


class Vector(Protocol):
    """Sixteen float32 numbers inside a kernel. This class is only for annotations; Numba's type for them is VECTOR."""

    def __add__(self, other: "Vector") -> "Vector": ...
    def __sub__(self, other: "Vector") -> "Vector": ...
    def __mul__(self, other: "Vector") -> "Vector": ...
    def __truediv__(self, other: "Vector") -> "Vector": ...


Matrix = tuple[int, int]
"""Inside a kernel, a matrix is given as its address and the step from one row to the next."""


class _Vector(types.Type):
    pass


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: object, numba_type: _Vector) -> None:
        super().__init__(manager, numba_type, FLOATS)


VECTOR = _Vector("fastnorm_float32x16")


def instruction(signature: Signature) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *operands)` into a function that Numba code calls with `signature`."""

    def define(emit: Callable[..., Any]) -> Callable[..., Any]:
        def typer(context: object, *operands: types.Type) -> object:
            def lower(context: BaseContext, builder: ir.IRBuilder, _: object, packed: Sequence[ir.Value]) -> ir.Value:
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
    def infer(context: object) -> object:
        return lambda a, b: VECTOR if a == b == VECTOR else None

    @lower_builtin(function, VECTOR, VECTOR)
    def lower(context: BaseContext, builder: ir.IRBuilder, signature: object, operands: Sequence[ir.Value]) -> ir.Value:
        return getattr(builder, name)(*operands)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def call_llvm(builder: ir.IRBuilder, name: str, returns: ir.Type, *operands: ir.Value) -> ir.Value:
    prototype = ir.FunctionType(returns, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), operands)


def broadcast(builder: ir.IRBuilder, scalar: ir.Value, lanes: int = LANES) -> ir.Value:
    blank = ir.VectorType(scalar.type, lanes)(ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(blank, scalar, I32(0)), blank, ir.VectorType(I32, lanes)(None))


def words(value: int) -> ir.Value:
    return WORDS([value] * LANES)


def _first_lanes(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    limit = broadcast(builder, builder.trunc(count, I32))
    return builder.icmp_signed("<", WORDS(list(range(LANES))), limit)


def element_pointer(builder: ir.IRBuilder, address: ir.Value, index: ir.Value, bits: ir.VectorType) -> ir.Value:
    offset = builder.mul(index, I64(bits.element.width // 8))
    return builder.inttoptr(builder.add(address, offset), bits.as_pointer())


def bits_of(kind: int) -> ir.VectorType:
    return WORDS if kind == FP32 else _SHORTS


def for_kind(builder: ir.IRBuilder, kind: ir.Value, emit: Callable[[int], None]) -> None:
    """Branch on the element kind. LLVM drops the branches where `kind` is a constant."""
    for case in (FP32, FP16, BF16):
        with builder.if_then(builder.icmp_signed("==", kind, I64(case))):
            emit(case)


def widen(builder: ir.IRBuilder, bits: ir.Value, kind: int) -> ir.Value:
    if kind == FP16:
        return builder.fpext(builder.bitcast(bits, _HALVES), FLOATS)
    if kind == BF16:
        bits = builder.shl(builder.zext(bits, WORDS), words(16))
    return builder.bitcast(bits, FLOATS)


def _narrow(builder: ir.IRBuilder, value: ir.Value, kind: int) -> ir.Value:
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
def load(builder: ir.IRBuilder, address: ir.Value, kind: ir.Value, index: ir.Value, count: ir.Value) -> ir.Value:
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
def store(
    builder: ir.IRBuilder, address: ir.Value, kind: ir.Value, index: ir.Value, count: ir.Value, value: ir.Value
) -> None:
    """Write the first `count` (1 to LANES) lanes to `address[index]`."""

    def emit(case: int) -> None:
        bits = bits_of(case)
        name = f"llvm.masked.store.v{LANES}{bits.element}.p0"
        pointer = element_pointer(builder, address, index, bits)
        raw = _narrow(builder, value, case)
        call_llvm(builder, name, ir.VoidType(), raw, pointer, I32(1), _first_lanes(builder, count))

    for_kind(builder, kind, emit)


@instruction(VECTOR(types.int64, types.int64))
def get(builder: ir.IRBuilder, address: ir.Value, index: ir.Value) -> ir.Value:
    """Read a whole vector of float32. This compiles faster than `load`."""
    return builder.load(builder.bitcast(element_pointer(builder, address, index, WORDS), FLOATS.as_pointer()), align=4)


@instruction(types.none(types.int64, types.int64, VECTOR))
def put(builder: ir.IRBuilder, address: ir.Value, index: ir.Value, value: ir.Value) -> None:
    """Write a whole vector of float32. This compiles faster than `store`."""
    builder.store(builder.bitcast(value, WORDS), element_pointer(builder, address, index, WORDS), align=4)


def on_the_stack(vectors: int) -> Callable[..., Any]:
    """Return a function that gives the address of room for so many vectors.

    The room lasts as long as that function's caller runs.
    """
    return instruction(types.int64())(
        lambda builder: builder.ptrtoint(cgutils.alloca_once(builder, FLOATS, vectors), I64)
    )


@instruction(types.none(types.int64, types.int64, types.int64))
def prefetch(builder: ir.IRBuilder, address: ir.Value, kind: ir.Value, index: ir.Value) -> None:
    """Start fetching the vector at `address[index]` into the cache. Any address is safe."""
    for_kind(
        builder, kind, lambda case: emit_prefetch(builder, element_pointer(builder, address, index, bits_of(case)))
    )


@inlined
def fetch(address: int, start: int, size: int) -> None:
    """Prefetch `size` bytes, which begin `start` bytes after the address."""
    for line in range(address + start, address + start + size, 64):
        prefetch(line, FP32, 0)


def emit_prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    line = builder.bitcast(pointer, cgutils.voidptr_t)
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(3), I32(1))


@instruction(VECTOR(types.float32))
def splat(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    return broadcast(builder, scalar)


@instruction(VECTOR(VECTOR, types.int64))
def keep_first(builder: ir.IRBuilder, value: ir.Value, count: ir.Value) -> ir.Value:
    """Zero the lanes from `count` on."""
    return builder.select(_first_lanes(builder, count), value, FLOATS(None))


def emit_multiply_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return call_llvm(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)


multiply_add = instruction(VECTOR(VECTOR, VECTOR, VECTOR))(emit_multiply_add)


@instruction(VECTOR(VECTOR, VECTOR))
def leak(builder: ir.IRBuilder, value: ir.Value, slope: ir.Value) -> ir.Value:
    """Apply a leaky ReLU, which lets NaN through."""
    return builder.select(builder.fcmp_ordered(">", value, FLOATS(None)), value, builder.fmul(value, slope))


@instruction(VECTOR(VECTOR, VECTOR))
def larger(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """Return the larger value in each lane, or `b` where either is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@instruction(VECTOR(VECTOR))
def square_root(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return call_llvm(builder, f"llvm.sqrt.v{LANES}f32", FLOATS, value)


@instruction(types.float32(VECTOR))
def total(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Sum the lanes pairwise, in the same order on every CPU."""
    width = LANES // 2
    while width:
        rotation = WORDS([(lane + width) % LANES for lane in range(LANES)])
        value = builder.fadd(value, builder.shuffle_vector(value, value, rotation))
        width //= 2
    return builder.extract_element(value, I32(0))


def _shuffle(lanes: Iterable[int]) -> Callable[..., Any]:
    """Return a function that picks these lanes from two vectors laid end to end."""
    picks = WORDS(list(lanes))
    return instruction(VECTOR(VECTOR, VECTOR))(lambda builder, a, b: builder.shuffle_vector(a, b, picks))


evens, odds = (_shuffle(range(first, 2 * LANES, 2)) for first in (0, 1))
zip_low, zip_high = (_shuffle(first + i // 2 + i % 2 * LANES for i in range(LANES)) for first in (0, LANES // 2))


@instruction(types.none(types.int64, types.int64))
def copy_16_bytes(builder: ir.IRBuilder, to: ir.Value, source: ir.Value) -> None:
    pointer = ir.VectorType(I32, 4).as_pointer()
    builder.store(builder.load(builder.inttoptr(source, pointer), align=1), builder.inttoptr(to, pointer), align=1)


@instruction(types.int64(types.int64))
def take_ticket(builder: ir.IRBuilder, counter: ir.Value) -> ir.Value:
    """Atomically add one to the int64 at address `counter`, and return what it held."""
    return builder.atomic_rmw("add", builder.inttoptr(counter, I64.as_pointer()), I64(1), "monotonic")


def _pointer_to(element: types.Type, emitted: ir.Type) -> Callable[..., Any]:
    """Return a function that makes an address indexable."""
    signature = types.CPointer(element)(types.int64)
    return instruction(signature)(lambda builder, address: builder.inttoptr(address, emitted.as_pointer()))


bytes_at = _pointer_to(types.uint8, ir.IntType(8))
int64s = _pointer_to(types.int64, I64)
float32s = _pointer_to(types.float32, ir.FloatType())
float64s = _pointer_to(types.float64, ir.DoubleType())


@instruction(types.voidptr(types.int64))
def as_pointer(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, cgutils.voidptr_t)
