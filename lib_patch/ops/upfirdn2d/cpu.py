"""Plan and launch the CPU upfirdn2d. cpu_kernel.py explains the terms."""

import ctypes
import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ...runtime import operands
from ...runtime.cpu import jit, memory, threads
from .axis import Axis
from .cpu_job import Job

_THREAD_ELEMENTS = 1 << 15  # less work than this does not repay waking a thread
_SLACK = 256  # bytes after each buffer, for whole vectors

KERNEL = jit.Kernel("upfirdn2d", f"{__package__}.cpu_kernel")
prepare = KERNEL.prepare


def plan(*_: object) -> Callable[..., Tensor]:
    """Return the same launcher for every call. The plan depends on the filter's values too, so `_cut` caches it."""
    return _run


def _run(x: Tensor, kernel: Tensor, vertical: Axis, horizontal: Axis) -> Tensor:
    x, y, lanes = operands.resized(x, vertical.out, horizontal.out)
    memory.prefer_huge_pages(y)
    weights, separable = _weights(kernel)
    geometry, table = _cut(vertical, horizontal, lanes, separable, max(x.element_size(), 4))

    job = Job.from_buffer_copy(geometry)
    job.vertical_only = kernel.dim() == 2 and horizontal[1:] == (1, 1, 1, 0, 0) and x.element_size() >= 4
    job.rows = y.numel() // (horizontal.out * lanes)
    count = max(1, min(torch.get_num_threads(), job.rows, max(x.numel(), y.numel()) // _THREAD_ELEMENTS))
    job.task_rows = math.ceil(job.rows / (8 * count))
    scratch, counters = x.new_zeros(count * job.scratch_bytes, dtype=torch.uint8), (ctypes.c_int64 * 2)()
    job.x, job.y, job.scratch, job.counters = x.data_ptr(), y.data_ptr(), scratch.data_ptr(), ctypes.addressof(counters)
    job.weights, job.table = weights.ctypes.data, table.ctypes.data
    threads.run(KERNEL.compiled[x.dtype].address, ctypes.addressof(job), count)
    return y


def _weights(kernel: Tensor) -> tuple[np.ndarray, bool]:
    """Return the flipped weights, and whether they are given as a column and a row.

    StyleGAN's filters are the product of a column and a row.
    """
    flipped = np.flip(kernel.detach().double().resolve_neg().numpy())
    if flipped.ndim == 1:
        return np.concatenate([flipped, flipped]), True
    if 1 in flipped.shape:
        return np.append(flipped, 1.0) if flipped.shape[1] == 1 else np.append(1.0, flipped), True
    if flipped[0, 0] and np.isfinite(flipped).all():
        column, row = flipped[:, 0] / flipped[0, 0], flipped[0]
        if np.array_equal(np.outer(column, row), flipped) and abs(column).max() < 1e4:  # or its sums might overflow
            return np.concatenate([column, row]), True
    return np.ascontiguousarray(flipped), False


@functools.lru_cache(maxsize=256)
def _cut(vertical: Axis, horizontal: Axis, lanes: int, separable: bool, sum_bytes: int) -> tuple[Job, np.ndarray]:
    """Return a job with its geometry filled in, and each phase's first tap, number of taps, and their offsets."""
    job = Job(separable=separable, lanes=lanes, out_height=vertical.out, out_width=horizontal.out)
    job.height, job.taps_y, job.up_y, job.down_y, job.before_y, _ = vertical
    job.width, job.taps_x, job.up_x, job.reach_x = horizontal.size, horizontal.taps, horizontal.up, horizontal.reach

    common = math.gcd(horizontal.up, horizontal.down)
    job.phases, job.period = min(horizontal.up // common, horizontal.out), horizontal.down // common
    job.pixelwise = lanes % 16 == 0 and (job.phases, job.period) != (1, 1)
    most = math.ceil(horizontal.out / job.phases)  # outputs in a phase
    job.residues = 1 if job.pixelwise or most == 1 else job.period
    columns, taps = horizontal.first(np.arange(job.phases, dtype=np.int64))
    job.first_column = columns[0]
    reads = columns[:, None] - columns[0] + np.arange(horizontal.reach)
    job.run = (int(reads[-1, -1]) + (most - 1) * job.period) // job.residues + 1
    pixel_bytes = lanes * sum_bytes
    offsets = (reads % job.residues * job.run + reads // job.residues) * pixel_bytes
    table = np.column_stack([taps, -((taps - horizontal.taps) // horizontal.up), offsets])

    terms = 1 if separable else vertical.reach
    job.staged_bytes = _room(job.residues * job.run * pixel_bytes)
    merged_bytes = 0 if job.phases == 1 or job.pixelwise else _room(job.phases * most * pixel_bytes)
    job.line = _room(16 * max(vertical.reach, terms * horizontal.reach))  # after the taps
    job.staged = job.line + (job.staged_bytes if job.residues > 1 else 0)
    job.by_phase = job.staged + terms * job.staged_bytes
    job.merged = job.by_phase + merged_bytes
    job.scratch_bytes = job.merged + merged_bytes
    return job, table


def _room(size: int) -> int:
    return (size + _SLACK) // 64 * 64
