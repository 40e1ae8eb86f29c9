"""Plan and launch the CPU group norm. The kernel's header explains units and chunks."""

import ctypes
import functools
import math

import torch
from torch import Tensor

from .. import operands
from . import jit, memory, threads
from .group_norm_job import COUNTER_BYTES, MEASURE, NORMALISE, SCRATCH_ROWS, Job

_CHUNK_ELEMENTS = 1 << 16
_MAX_CHUNKS = 64
_WHOLE_GROUP_ELEMENTS = 1 << 20  # a contiguous tensor has many units, so only huge ones are cut
_THREAD_ELEMENTS = 1 << 15  # less work than this does not repay waking a thread

KERNEL = jit.Kernel("group_norm_kernel")
prepare = KERNEL.prepare


@functools.lru_cache(maxsize=1024)
def _plan(shape: torch.Size, num_groups: int, channels_last: bool, max_threads: int) -> tuple[Job, int, int]:
    """Return a job with its geometry filled in, and the bytes that its scratch and its sums need."""
    samples, sample_channels, pixels = shape[0], shape[1], math.prod(shape[2:])
    if channels_last:
        units, groups, channels = samples, num_groups, sample_channels
    else:
        units, groups, channels = samples * num_groups, 1, sample_channels // num_groups

    # The cut depends on one sample's shape alone, so neither the batch size nor the threads change the bits.
    wanted = channels * pixels // (_CHUNK_ELEMENTS if channels_last else _WHOLE_GROUP_ELEMENTS)
    affordable = channels * pixels // (512 * groups)  # keeps the sums under 2.5% of the input
    chunks = max(1, min(wanted, affordable, pixels, _MAX_CHUNKS))

    job = Job(channels_last=channels_last, sample_channels=sample_channels, pixels=pixels)
    job.units, job.chunks, job.groups, job.channels = units, chunks, groups, channels
    job.threads = max(1, min(max_threads, units * chunks, shape.numel() // _THREAD_ELEMENTS))
    job.scratch_width = (channels // 16 + 2) * 16  # whole vectors, and one to spare after the last channel
    sums_bytes = units * chunks * groups * 3 * 8 if chunks > 1 else 0
    return job, job.threads * SCRATCH_ROWS * job.scratch_width * 4, sums_bytes


def run(
    x: Tensor, num_groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, add: Tensor | None, silu: bool
) -> Tensor:
    """Normalise checked, non-empty arguments with a kernel that `prepare` has built."""
    y, channels_last, readable = operands.output_for(x)
    memory.prefer_huge_pages(y)
    if not readable:
        x = y.copy_(x)

    plan, scratch_bytes, sums_bytes = _plan(x.shape, num_groups, channels_last, torch.get_num_threads())
    job = Job.from_buffer_copy(plan)
    job.x, job.y, job.eps, job.silu = x.data_ptr(), y.data_ptr(), eps, silu
    weight, job.weight, job.weight_kind = operands.parameter(weight)
    bias, job.bias, job.bias_kind = operands.parameter(bias)
    add, job.add, job.add_kind = operands.parameter(add)
    workspace = x.new_empty(scratch_bytes + sums_bytes, dtype=torch.uint8)
    job.scratch = workspace.data_ptr()
    job.sums = job.scratch + scratch_bytes

    kernel = KERNEL.compiled[x.dtype].address
    for job.passes in (MEASURE, NORMALISE) if sums_bytes else (MEASURE | NORMALISE,):
        counters = ctypes.create_string_buffer(COUNTER_BYTES * (1 + job.threads))
        job.counters = ctypes.addressof(counters)
        threads.run(kernel, ctypes.addressof(job), job.threads)
    return y
