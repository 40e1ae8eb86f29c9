"""Compile Numba kernels through its disk cache, or without it when it cannot be used."""

import hashlib
import importlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..notices import one_line
from ..operands import ALL_KINDS

_compiling = threading.Lock()


class Kernel:
    """The `worker_for` of a module that imports Numba, compiled for each dtype on first use."""

    def __init__(self, module: str) -> None:
        self._module = module
        self.compiled: dict[torch.dtype, Any] = {}
        self.failures: dict[torch.dtype, str] = {}

    def prepare(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Compile in one attempt. Return None, or why the kernel cannot run."""
        if dtype in self.compiled:
            return None
        with _compiling:
            if dtype not in self.compiled and dtype not in self.failures:
                try:
                    source = importlib.import_module(f"{__package__}.{self._module}")
                    worker = source.worker_for(ALL_KINDS[dtype], _source_digest())
                    self.compiled[dtype] = compile_c_function(worker, source.SIGNATURE)
                except Exception as error:
                    self.failures[dtype] = f"the Numba kernel is unavailable ({one_line(error)})"
        return self.failures.get(dtype)


def _source_digest() -> str:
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
