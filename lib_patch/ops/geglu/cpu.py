"""Launch the CPU GEGLU."""

import ctypes
from collections.abc import Callable

import torch
from torch import Tensor

from ...runtime.cpu import jit, memory, threads
from .cpu_job import Job
from .reference import geglu, is_whole_rows

_TASK_ELEMENTS = 1 << 15

KERNEL = jit.Kernel("geglu", f"{__package__}.cpu_kernel")
prepare = KERNEL.prepare


def plan(x: Tensor) -> Callable[..., Tensor]:
    return _run if is_whole_rows(x) else geglu


def _run(x: Tensor) -> Tensor:
    width, counter = x.shape[-1] // 2, ctypes.c_int64()
    y = x.new_empty((*x.shape[:-1], width))
    memory.prefer_huge_pages(y)
    job = Job(
        x.data_ptr(), y.data_ptr(), ctypes.addressof(counter), y.numel() // width, width, 1 + _TASK_ELEMENTS // width
    )
    workers = min(torch.get_num_threads(), 1 + job.rows // job.task_rows)
    threads.run(KERNEL.compiled[x.dtype].address, ctypes.addressof(job), workers)
    return y
