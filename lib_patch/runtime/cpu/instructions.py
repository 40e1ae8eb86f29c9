"""Find which instructions the CPU kernels may use. Numba is imported at the first question, and not before."""

import functools

_ONE_INTEGER_MULTIPLIER = ("haswell", "broadwell", "bdver4", "znver1", "znver2")
"""These processors have two multipliers for floats and only one for integers."""


@functools.cache
def has(feature: str) -> bool:
    """Return whether Numba may use this feature, named as LLVM names it. `NUMBA_CPU_FEATURES` can hold some back."""
    from numba import config
    from numba.core.codegen import get_host_cpu_features

    return f"+{feature}" in (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")


def has_integer_product() -> bool:
    """Return whether the CPU multiplies pairs of 16-bit integers faster than float32.

    AVX-512 without VNNI takes two instructions for a pair, and so gains nothing.
    """
    return has("avx512vnni") if has("avx512dq") else has("avx2")


@functools.cache
def integers_pay() -> bool:
    """Return whether fp16 operands should be rounded to 16-bit integers on this processor."""
    from llvmlite.binding import get_host_cpu_name

    return has_integer_product() and get_host_cpu_name() not in _ONE_INTEGER_MULTIPLIER
