"""Compile Numba kernels through its disk cache, or without it when it cannot be used."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any


def source_digest() -> str:
    """Changes whenever any kernel source does, so that an update never runs a stale cache."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def compile_c_function(function: Callable[..., Any], signature: Any) -> Any:
    """Return Numba's C callback for `function`. It must be kept alive while its address is used."""
    import numba
    from numba.core.caching import FunctionCache

    def build(cache: bool) -> Any:
        return numba.cfunc(signature, cache=cache, error_model="numpy")(function)

    try:
        return build(cache=True)
    except Exception:  # a damaged cache file: start it afresh
        try:
            FunctionCache(function).flush()
            return build(cache=True)
        except Exception:  # no folder to write to
            return build(cache=False)
