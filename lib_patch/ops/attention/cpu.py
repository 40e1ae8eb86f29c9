"""Lay out attention's operands for the CPU kernel, and launch it."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ...runtime.cpu import identity, instructions, jit, memory
from .cpu_job import ATTEND, BLOCK, CHUNK, HEADER, LAY_OUT, STATE, STEP, Job
from .reference import with_torchs_kernel

FEW_QUERIES, FEW_KEYS, LARGEST_HEAD = 256, 64, 512
"""With fewer queries or keys, or a larger head, laying out the operands costs what the kernel saves."""
_MANY_KEYS, _SMALL_HEAD = 1024, 80
"""With fewer keys or a larger head, torch's kernel is as fast wherever it runs well."""
_KEYS_TO_ROUND = 256
"""The fewest keys that are rounded to integers.

A prompt has fewer: its first token can take nearly all the weight, beside which the other tokens' weights would round
coarsely.
"""

KERNEL = jit.Kernel("attention", f"{__package__}.cpu_kernel")
prepare = KERNEL.prepare


def takes(q: Tensor, k: Tensor, v: Tensor) -> bool:
    alike = all(x.dim() == 4 and x.is_cpu and x.dtype is q.dtype and not x.is_nested and x.numel() for x in (q, k, v))
    return alike and k.shape == v.shape == (*q.shape[:2], k.shape[2], q.shape[3]) and not q.shape[3] % STEP


def pays(q: Tensor, k: Tensor) -> bool:
    """Return whether our kernel is faster than torch's.

    On x86, torch's needs wider copies of fp16 operands, and takes twice our time on AMD's AVX-512.
    """
    (queries, size), keys = q.shape[2:], k.shape[2]
    if queries < FEW_QUERIES or keys < FEW_KEYS or size > LARGEST_HEAD:
        return False
    vectors = torch.backends.cpu.get_cpu_capability()
    is_slow = vectors.startswith("AVX") if q.dtype is torch.float16 else identity.is_amd() and vectors == "AVX512"
    return is_slow or (keys >= _MANY_KEYS and size <= _SMALL_HEAD)


def plan(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Callable[..., Tensor]:
    return _run if takes(q, k, v) else with_torchs_kernel


def _run(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
    """Return the result with its tokens outermost in memory, as torch does, so joining the heads copies nothing."""
    samples, heads, queries, size = q.shape
    q, k, v = operands = [(x if x.stride(3) == 1 else x.contiguous()).resolve_neg() for x in (q, k, v)]
    y, refused = q.new_empty((samples, queries, heads, size)), q.new_zeros(samples * heads, dtype=torch.bool)
    fits = q.dtype is torch.float16 and k.shape[2] >= _KEYS_TO_ROUND and 32 <= size <= LARGEST_HEAD
    if fits and instructions.integers_pay():
        if not _launch(operands, y, scale, refused, rounds=True).refuses_heads:
            return y.transpose(1, 2)
        refused.logical_not_()
    if _launch(operands, y, scale, refused, rounds=False).is_extreme:  # only torch knows where its own would give NaN
        return with_torchs_kernel(q.float(), k.float(), v.float(), scale).to(q.dtype)
    return y.transpose(1, 2)


def _launch(operands: list[Tensor], y: Tensor, scale: float | None, skipped: Tensor, *, rounds: bool) -> Job:
    """Compute all heads but those marked in `skipped`, where the kernel also marks the heads that it refuses."""
    (samples, queries, heads, size), keys = y.shape, operands[1].shape[2]
    job = Job(rounds=rounds, samples=samples, heads=heads, queries=queries, keys=keys, size=size)
    for name, x in zip("qkv", operands, strict=True):
        setattr(job, name, x.data_ptr())
        for axis, step in zip(("sample", "head", "token"), x.stride(), strict=False):
            setattr(job, f"{name}_{axis}_step", step)
    job.scale = (size**-0.5 if scale is None else scale) / math.log(2)
    job.width, job.chunks = size + -size % 16, math.ceil(keys / CHUNK)
    job.values = HEADER + (CHUNK >> rounds) * job.width
    job.record_step = job.values + ((CHUNK >> rounds) + 1) * job.width
    job.scratch_bytes = 4 * (STATE + (2 * CHUNK + 2 * job.width) * BLOCK + CHUNK * job.width)
    workers = min(torch.get_num_threads(), samples * heads * math.ceil(queries / BLOCK))
    scratch = y.new_empty(workers * job.scratch_bytes, dtype=torch.uint8)
    records = y.new_empty(samples * heads * job.chunks * job.record_step, dtype=torch.float32)
    memory.prefer_huge_pages(records)
    job.y, job.scratch, job.records, job.refused = map(Tensor.data_ptr, (y, scratch, records, skipped))
    for job.stage in (LAY_OUT, ATTEND):
        KERNEL.launch(y.dtype, job, workers)
    return job
