"""Launch the CPU root-mean-square norm."""

import ctypes
from collections.abc import Callable

import torch
from torch import Tensor

from ...runtime.cpu import jit, memory, threads
from .cpu_job import Job
from .reference import is_by_pixels, rms_norm

_TASK_ELEMENTS = 1 << 15

KERNEL = jit.Kernel("rms_norm", f"{__package__}.cpu_kernel")
prepare = KERNEL.prepare


def plan(x: Tensor, *_: object) -> Callable[..., Tensor]:
    return _run if is_by_pixels(x) else rms_norm


def _run(x: Tensor, weight: Tensor | None, eps: float, silu: bool) -> Tensor:
    y, channels, counter = torch.empty_like(x), x.shape[1], ctypes.c_int64()
    memory.prefer_huge_pages(y)
    weight = (x.new_ones(channels) if weight is None else weight).float().contiguous().resolve_neg()
    addresses = *map(Tensor.data_ptr, (x, y, weight)), ctypes.addressof(counter)
    job = Job(*addresses, x.numel() // channels, channels, 1 + _TASK_ELEMENTS // channels, silu, eps)
    workers = min(torch.get_num_threads(), 1 + job.pixels // job.task_pixels)
    threads.run(KERNEL.compiled[x.dtype].address, ctypes.addressof(job), workers)
    return y
