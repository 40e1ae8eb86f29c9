"""Plan and launch the CUDA upfirdn2d. The header of upfirdn2d.cu explains the terms."""

import ctypes
import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from ...runtime import operands
from ...runtime.cuda.kernels import Kernels
from ...runtime.cuda.program import THREADS, Program, name_of
from .axis import Axis

_ROWS = {"planar": 8, "scalar": 8, "vector": 4}  # of the input that a tile covers
_CASES = {(2, 1): "up2", (1, 1): "blur", (1, 2): "down2"}  # by (up, down)


class _Axis(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in ("size", "taps", "up", "down", "before", "out")]


class Job(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_void_p) for name in ("x", "y", "weights")),
        *((name, _Axis) for name in ("vertical", "horizontal")),
        *((name, ctypes.c_int64) for name in ("lanes", "strips", "threads")),
    ]


PROGRAM = Program(
    Path(__file__).with_name("upfirdn2d.cu"),
    {"SCALAR_ROWS": _ROWS["scalar"], "VECTOR_ROWS": _ROWS["vector"]},
    (
        *(name_of("any", dtype) for dtype in operands.ALL_KINDS),
        *(name_of(case, dtype, form) for case in _CASES.values() for dtype in operands.KINDS for form in _ROWS),
    ),
)
KERNELS = Kernels(PROGRAM)
prepare = KERNELS.prepare


def plan(*_: object) -> Callable[..., Tensor]:
    """Return the same launcher for every call. An upscaler makes a few large calls, so each plans for itself."""
    return _run


def _run(x: Tensor, kernel: Tensor, vertical: Axis, horizontal: Axis) -> Tensor:
    weights = kernel.to(operands.widened(x.dtype)).resolve_neg().contiguous()
    if weights.dim() == 2:
        return _launch(x, weights, vertical, horizontal)
    if vertical.reach * horizontal.reach <= 16:
        return _launch(x, torch.outer(weights, weights), vertical, horizontal)
    across = _launch(x.to(weights.dtype), weights, Axis(vertical.size, 1), horizontal)
    return _launch(across, weights, vertical, Axis(horizontal.out, 1)).to(x.dtype)


def _launch(x: Tensor, weights: Tensor, vertical: Axis, horizontal: Axis) -> Tensor:
    x, y, lanes = operands.resized(x, vertical.out, horizontal.out)
    axes = (_Axis(*axis[:5], axis.out) for axis in (vertical, horizontal))
    job = Job(x.data_ptr(), y.data_ptr(), weights.data_ptr(), *axes, lanes, 0, y.numel())
    kernel = name_of("any", x.dtype)

    case = vertical[1:4] == horizontal[1:4] and vertical.taps == 4 and _CASES.get((vertical.up, vertical.down))
    if case and x.dtype in operands.KINDS:
        size = 16 // x.element_size()
        size = 1 if lanes % size or x.data_ptr() % 16 else size
        form = "planar" if lanes == 1 else "scalar" if size == 1 else "vector"
        strips = math.ceil(
            (vertical.out + vertical.before % vertical.up) / (_ROWS[form] * vertical.up // vertical.down)
        )
        threads = y.numel() // vertical.out // size * strips
        if max(threads, lanes * 4, *map(abs, vertical + horizontal)) < 2**28:  # room for its sums in 31 bits
            kernel, job.lanes, job.strips, job.threads = name_of(case, x.dtype, form), lanes // size, strips, threads
    KERNELS.launcher(x.device, [(kernel, math.ceil(job.threads / THREADS))])(bytes(job))
    return y
