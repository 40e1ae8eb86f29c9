"""Run a native function on several threads at once, on torch's own workers where possible.

After a convolution torch's OpenMP workers spin for a while. A second runtime, such as Numba's,
would fight them for the cores; handing them the work instead costs a few microseconds.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from .. import torch_compat


def _find_openmp() -> Callable[[int, int, int], None] | None:
    """Return a function like `run` that uses the OpenMP runtime which torch is linked to, or None if there is none."""
    try:
        if sys.platform == "win32":  # Intel's runtime, through the entry points that it has for Microsoft's compiler
            runtime = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libiomp5md.dll"))
            set_threads, fork = runtime["_vcomp_set_num_threads"], runtime["_vcomp_fork"]
        else:
            parallel = ctypes.CDLL(torch_compat.NATIVE_LIBRARY).GOMP_parallel
    except (OSError, AttributeError):
        return None

    def run_in_parallel(function: int, argument: int, threads: int) -> None:
        if sys.platform == "win32":
            set_threads(threads)  # for the next fork only
            fork(1, 1, ctypes.c_void_p(function), ctypes.c_void_p(argument))
        else:
            parallel(ctypes.c_void_p(function), ctypes.c_void_p(argument), threads, 0)

    return run_in_parallel


_openmp = _find_openmp()
_pool = ThreadPoolExecutor(os.cpu_count(), "fastnorm")  # starts no thread until it is used


def run(function: int, argument: int, threads: int) -> None:
    """Call `void function(void *argument)` on up to `threads` threads, and wait.

    The calls must share the work among themselves, so that any one of them would finish it.
    """
    if threads > 1 and _openmp:
        _openmp(function, argument, threads)
        return
    call = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)
    helpers = [_pool.submit(call, argument) for _ in range(threads - 1)]
    try:
        call(argument)
    finally:  # even after Ctrl+C, no helper may outlive the caller's buffers
        for helper in helpers:
            if not helper.cancel():
                helper.result()
