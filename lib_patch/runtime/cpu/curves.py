"""Compute the exponential, GELU and SiLU inside a CPU kernel, on the 16-lane vectors of `simd`."""

from llvmlite import ir

from .simd import (
    FLOATS,
    FP32,
    HAS_AVX512,
    I16,
    I32,
    LANES,
    VECTOR,
    WORDS,
    Vector,
    call_llvm,
    inlined,
    instruction,
    larger,
    leak,
    multiply_add,
    splat,
    words,
)


def _floor(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return call_llvm(builder, f"llvm.floor.v{LANES}f32", FLOATS, value)


def _as_exponent(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Clamp a value to the exponents that float32 has. NaN becomes the lowest exponent."""
    for comparison, limit in ((">", -125.0), ("<", 128.0)):
        limits = FLOATS([limit] * LANES)
        value = builder.select(builder.fcmp_ordered(comparison, value, limits), value, limits)
    return value


def _avx512(builder: ir.IRBuilder, name: str, *operands: ir.Value) -> ir.Value:
    every_lane, default_rounding = (FLOATS(None), I16(-1)), I32(4)
    return call_llvm(builder, f"llvm.x86.avx512.mask.{name}.ps.512", FLOATS, *operands, *every_lane, default_rounding)


@instruction(VECTOR(VECTOR))
def fraction(builder: ir.IRBuilder, t: ir.Value) -> ir.Value:
    """Return t - floor(t), for an exponent t."""
    if HAS_AVX512:
        return _avx512(builder, "reduce", t, I32(9))  # round down, raising no exception
    t = _as_exponent(builder, t)
    return builder.fsub(t, _floor(builder, t))


@instruction(VECTOR(VECTOR, VECTOR))
def times_power_of_two(builder: ir.IRBuilder, value: ir.Value, t: ir.Value) -> ir.Value:
    """Return value * 2^floor(t), for a value in [1, 2) and an exponent t."""
    if HAS_AVX512:
        return _avx512(builder, "scalef", value, t)
    exponent = builder.shl(builder.fptosi(_floor(builder, _as_exponent(builder, t)), WORDS), words(23))
    return builder.bitcast(builder.add(builder.bitcast(value, WORDS), exponent), FLOATS)


@instruction(VECTOR(VECTOR))
def _rounded_down(builder: ir.IRBuilder, t: ir.Value) -> ir.Value:
    return _floor(builder, t)


@instruction(VECTOR(VECTOR))
def _whole_power(builder: ir.IRBuilder, n: ir.Value) -> ir.Value:
    """Return 2^n for a whole n. Adding 2^23 moves n to the lowest bits, from where it is shifted into the exponent."""
    lowest = builder.bitcast(builder.fadd(n, FLOATS([2.0**23 + 127] * LANES)), WORDS)
    return builder.bitcast(builder.shl(lowest, words(23)), FLOATS)


@inlined
def _power_of_fraction(f: Vector, kind: int) -> Vector:
    """Return 2^f for f in [0, 1), by a fitted polynomial that is as exact as this kind of element needs."""
    if kind == FP32:  # relative error 1e-7
        p = multiply_add(f, splat(0.00186713057), splat(0.00901702925))
        p = multiply_add(f, p, splat(0.0557999139))
        p = multiply_add(f, p, splat(0.24016445))
        p = multiply_add(f, p, splat(0.693151312))
    else:  # 3e-6, under a hundredth of an fp16 step
        p = multiply_add(f, splat(0.0134266886), splat(0.0522424672))
        p = multiply_add(f, p, splat(0.241280208))
        p = multiply_add(f, p, splat(0.693044844))
    return multiply_add(f, p, splat(1.0))


@inlined
def power_of_two(t: Vector, kind: int) -> Vector:
    return times_power_of_two(_power_of_fraction(fraction(t), kind), t)


@inlined
def moderate_power_of_two(t: Vector, kind: int) -> Vector:
    """Return 2^t for a t within 126 of zero, and NaN for NaN. Not clamping t saves a third of the time on AVX2."""
    if HAS_AVX512:
        return power_of_two(t, kind)
    n = _rounded_down(t)
    return _power_of_fraction(t - n, kind) * _whole_power(n)


@inlined
def gelu(gate: Vector) -> Vector:
    """Return max(g, 0) - |g| erfc(|g| / sqrt 2) / 2.

    Formula 7.1.26 of Abramowitz and Stegun gives erfc to within 1.5e-7.
    """
    size = leak(gate, splat(-1.0))
    t = splat(1.0) / multiply_add(size, splat(0.3275911 * 0.70710678), splat(1.0))
    p = multiply_add(t, splat(1.061405429 / 2), splat(-1.453152027 / 2))
    p = multiply_add(t, p, splat(1.421413741 / 2))
    p = multiply_add(t, p, splat(-0.284496736 / 2))
    p = multiply_add(t, p, splat(0.254829592 / 2))
    tail = t * p * power_of_two(gate * gate * splat(-1.44269504 / 2), FP32)
    return leak(gate, splat(0.0)) - size * tail


@inlined
def silu_divisor(y: Vector, kind: int) -> Vector:
    """Return 1 + e^-y. Dividing y by this gives its SiLU."""
    return power_of_two(y * splat(-1.44269504), kind) + splat(1.0)


@inlined
def mish(x: Vector) -> Vector:
    """Return x tanh(ln(1 + e^x)), which is x n / (n + 2) for n = e^x (e^x + 2). Beyond x = 20 that fraction is 1."""
    power = power_of_two(larger(x * splat(-1.44269504), splat(-29.0)) * splat(-1.0), FP32)
    n = power * (power + splat(2.0))
    return x * (n / (n + splat(2.0)))
