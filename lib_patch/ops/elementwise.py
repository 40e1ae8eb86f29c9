"""Launch the elementwise CUDA kernels, in which each thread makes one *pack*, or 16 bytes, of a dense result."""

import ctypes
import math
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from ..runtime.cuda.kernels import Kernels
from ..runtime.cuda.program import THREADS, Program, name_of
from ..runtime.operands import KINDS

_MOST_PACKS = 2**31  # the kernels divide in 32 bits, which is several times as fast
_POINTERS = struct.Struct("5P")


class Job(ctypes.Structure):
    """The kernel's one argument, which must match the structure in packs.cuh."""

    _fields_ = [
        ("y", ctypes.c_void_p),
        ("operands", ctypes.c_void_p * 4),
        *((name, ctypes.c_uint32) for name in ("threads", "columns", "height", "width")),
    ]


def kernels_in(file: Path) -> Kernels:
    return Kernels(Program(file, {}, tuple(name_of(file.stem, dtype) for dtype in KINDS)))


def launcher(
    kernels: Kernels, tensors: tuple[Any, ...], rows: int, row: int, *, height: int = 0, width: int = 0
) -> Callable[..., bool] | None:
    """Return a function that launches the kernel on `rows` rows of `row` elements, or None if it cannot take them.

    The function takes the result and four operands' addresses. It returns False if one is not aligned.
    """
    x = tensors[0]
    columns, ragged = divmod(row * x.element_size(), 16)
    if (
        ragged
        or rows * columns >= _MOST_PACKS
        or any(t is not None and (t.dtype != x.dtype or t.is_neg()) for t in tensors)
    ):
        return None
    rest = bytes(Job(threads=rows * columns, columns=columns, height=height, width=width))[_POINTERS.size :]
    name, blocks = name_of(kernels.program.file.stem, x.dtype), math.ceil(rows * columns / THREADS)
    queue = kernels.launcher(x.device, [(name, blocks)])

    def launch(y: Tensor, a: int, b: int = 0, c: int = 0, d: int = 0) -> bool:
        if (a | b | c | d) & 15:
            return False
        queue(_POINTERS.pack(y.data_ptr(), a, b, c, d) + rest)
        return True

    return launch
