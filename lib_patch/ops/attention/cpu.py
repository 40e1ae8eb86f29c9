"""Lay out attention's operands for the CPU kernel, and launch it."""

import ctypes
import math
from collections.abc import Callable

import torch
from torch import Tensor

from ...runtime.cpu import jit, threads
from .cpu_job import BLOCK, SCRATCH, STEP, Job
from .reference import with_torchs_kernel

FEW_KEYS, FEW_QUERIES, LARGEST_HEAD = 1024, 256, 80
"""Beyond these, laying out the operands costs what the kernel saves, or torch's is as fast."""
_LARGEST = 1e15
"""With larger numbers a score or a sum may overflow, and only torch knows where its own would give NaN."""

KERNEL = jit.Kernel(__package__, "cpu_kernel")


def prepare(device: torch.device, dtype: torch.dtype) -> str | None:
    """The operands are widened as they are laid out, so one kernel serves every dtype."""
    return KERNEL.prepare(device, torch.float32)


def takes(q: Tensor, k: Tensor, v: Tensor) -> bool:
    alike = all(x.dim() == 4 and x.is_cpu and x.dtype is q.dtype and not x.is_nested and x.numel() for x in (q, k, v))
    return alike and k.shape == v.shape == (*q.shape[:2], k.shape[2], q.shape[3]) and not q.shape[3] % STEP


def pays(q: Tensor, k: Tensor) -> bool:
    return k.shape[2] >= FEW_KEYS and q.shape[2] >= FEW_QUERIES and q.shape[3] <= LARGEST_HEAD


def plan(q: Tensor, k: Tensor, v: Tensor) -> Callable[..., Tensor]:
    return _run if takes(q, k, v) else with_torchs_kernel


def _run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The result's tokens are outermost in memory, as torch's are, so that joining the heads copies nothing."""
    (samples, heads, queries, size), keys = q.shape, k.shape[2]
    given = q, k, v = q.resolve_neg(), k.resolve_neg(), v.resolve_neg()  # torch 2.1 can lose a lazy sign when it widens
    wide, k, v = q.float(), _padded(k), _padded(v)
    if not all(-_LARGEST < float(low) <= float(high) < _LARGEST for low, high in map(torch.aminmax, (wide, k, v))):
        return with_torchs_kernel(*given)
    y = wide.new_empty((samples, queries, heads, size))
    workers = min(torch.get_num_threads(), samples * heads * math.ceil(queries / BLOCK))
    scratch, counters = y.new_empty(workers * (SCRATCH + 2 * size * BLOCK)), (ctypes.c_int64 * 2)()
    addresses = *map(Tensor.data_ptr, (wide, k, v, y, scratch)), ctypes.addressof(counters)
    job = Job(*addresses, samples, heads, queries, keys, k.shape[2], size, *wide.stride())
    threads.run(KERNEL.compiled[torch.float32].address, ctypes.addressof(job), workers)
    return y.to(q.dtype).transpose(1, 2)


def _padded(x: Tensor) -> Tensor:
    """Dense and in float32, with zeros up to a whole step of keys."""
    tokens = x.shape[2]
    y = x.new_empty((*x.shape[:2], tokens + -tokens % STEP, x.shape[3]), dtype=torch.float32)
    y[:, :, :tokens], y[:, :, tokens:] = x, 0
    return y
