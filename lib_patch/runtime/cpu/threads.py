"""Run a native function on several threads at once, on torch's own workers where possible.

After a convolution torch's OpenMP workers spin for a while. A second runtime, such as Numba's,
would fight them for the cores; handing them the work instead costs a few microseconds.
"""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .. import torch_compat


def _find_openmp() -> Any:
    """GOMP_parallel from the runtime that torch is linked to. Windows builds do not export it."""
    try:
        parallel = ctypes.CDLL(torch_compat.NATIVE_LIBRARY).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    parallel.restype = None
    return parallel


_openmp = _find_openmp()
_pool = ThreadPoolExecutor(os.cpu_count(), "fastnorm")  # starts no thread until it is used


def run(function: int, argument: int, threads: int) -> None:
    """Call `void function(void *argument)` on up to `threads` threads, and wait.

    The calls must share the work among themselves, so that any one of them would finish it.
    """
    if threads > 1 and _openmp:
        _openmp(function, argument, threads, 0)
        return
    call = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)
    helpers = [_pool.submit(call, argument) for _ in range(threads - 1)]
    try:
        call(argument)
    finally:  # even after Ctrl+C, no helper may outlive the caller's buffers
        for helper in helpers:
            if not helper.cancel():
                helper.result()
