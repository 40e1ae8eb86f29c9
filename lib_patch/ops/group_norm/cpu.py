"""Plan and launch the CPU group norm. cpu_kernel.py explains units and chunks."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime import operands
from ...runtime.cpu import jit, memory, threads
from . import parts
from .cpu_job import COUNTER_BYTES, MEASURE, NORMALISE, SCRATCH_ROWS, Job
from .reference import with_torchs_kernel

_CHUNK_ELEMENTS = 1 << 16
_MAX_CHUNKS = 64
_WHOLE_GROUP_ELEMENTS = 1 << 20  # a contiguous tensor has many units, so only huge ones are cut
_THREAD_ELEMENTS = 1 << 15  # less work than this does not repay waking a thread

KERNEL = jit.Kernel("group_norm", f"{__package__}.cpu_kernel")
prepare = KERNEL.prepare


@functools.lru_cache(maxsize=1024)
def _cut(shape: torch.Size, num_groups: int, channels_last: bool, max_threads: int) -> tuple[Job, int, int]:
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


def plan(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    add: Tensor | None,
    channel_add: Tensor | None,
    num_groups: int,
    eps: float,
    silu: bool,
) -> Callable[..., Tensor]:
    if channel_add is not None:  # the CPU's engines add a convolution's bias themselves
        return with_torchs_kernel
    allocate, channels_last, readable = operands.allocator_for(x)
    shape, kernel = x.shape, KERNEL.compiled[x.dtype]
    kinds = [operands.kind_of(parameter) for parameter in (weight, bias, add)]
    converts = not all(map(operands.is_readable, (weight, bias, add)))

    def run(x: Tensor, weight: Tensor | None, bias: Tensor | None, add: Tensor | None, *_: object) -> Tensor:
        y = allocate(x)
        memory.prefer_huge_pages(y)
        if not readable:
            x = y.copy_(x)
        if converts:
            weight, bias, add = map(operands.readable, (weight, bias, add))

        geometry, scratch_bytes, sums_bytes = _cut(shape, num_groups, channels_last, torch.get_num_threads())
        job = Job.from_buffer_copy(geometry)
        job.x, job.y, job.weight, job.bias, job.add = map(operands.address, (x, y, weight, bias, add))
        job.weight_kind, job.bias_kind, job.add_kind = kinds
        job.eps, job.silu = eps, silu
        workspace = x.new_empty(scratch_bytes + sums_bytes, dtype=torch.uint8)
        job.scratch = workspace.data_ptr()
        job.sums = job.scratch + scratch_bytes
        for job.passes in (MEASURE, NORMALISE) if sums_bytes else (MEASURE | NORMALISE,):
            _launch(kernel, job)
        return y

    return run


def measure(x: Tensor, channel_add: Tensor | None, num_groups: int) -> Tensor:
    """Return each group's count, mean and variance over one part of a sample, as `parts.measure` does."""
    sums = _one_pass(MEASURE, x, None, (None, None, channel_add), num_groups, lambda _: None)
    count, (total, squares) = x.numel() // num_groups, sums[..., :2].sum(0).T
    offset = total / count
    return torch.stack([torch.full_like(offset, count), sums[0, :, 2] + offset, (squares / count - offset**2).clamp(0)])


condensed = parts.condensed


def normaliser(
    moments: list[Tensor],
    like: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    channel_add: Tensor | None,
    num_groups: int,
    eps: float,
    silu: bool,
) -> parts.Normalise:
    _, mean, variance = parts.merged(moments)

    def normalise(x: Tensor, y: Tensor) -> None:
        def fill(sums: Tensor) -> None:  # with those that this part would have, if it had the whole's moments
            sums[0, :, 1], sums[0, :, 2] = (variance + eps) * (x.numel() // num_groups), mean

        _one_pass(NORMALISE, x, y, (weight, bias, channel_add), num_groups, fill, silu=silu)

    return normalise


def _one_pass(
    passes: int,
    x: Tensor,
    y: Tensor | None,
    small: Sequence[Tensor | None],
    num_groups: int,
    fill: Callable[[Tensor], None],
    *,
    silu: bool = False,
) -> Tensor:
    """Run one pass of the kernel on a part, and return its sums, by chunk and group."""
    geometry, scratch_bytes, _ = _cut(x.shape, num_groups, True, torch.get_num_threads())
    job, small = Job.from_buffer_copy(geometry), [*map(operands.readable, small)]
    scratch, sums = (
        x.new_empty(scratch_bytes, dtype=torch.uint8),
        x.new_zeros((job.chunks, num_groups, 3), dtype=torch.float64),
    )
    fill(sums)
    job.x, job.y, job.weight, job.bias, job.add, job.scratch, job.sums = map(
        operands.address, (x, y, *small, scratch, sums)
    )
    job.weight_kind, job.bias_kind, job.add_kind = map(operands.kind_of, small)
    job.passes, job.silu = passes, silu
    _launch(KERNEL.compiled[x.dtype], job)
    return sums


def _launch(kernel: Any, job: Job) -> None:
    counters = bytearray(COUNTER_BYTES * (1 + job.threads))
    job.counters = ctypes.addressof(ctypes.c_char.from_buffer(counters))
    threads.run(kernel.address, ctypes.addressof(job), job.threads)
