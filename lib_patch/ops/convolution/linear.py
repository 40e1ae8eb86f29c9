"""Plan and launch a linear layer or 1 x 1 convolution. The kernel's header explains blocks, sheets and slices."""

import ctypes
import platform
from typing import Any

import torch
from torch import Tensor

from ...runtime.cpu import jit, memory, threads
from .call import Activation, Call, Epilogue, pieces
from .linear_job import BAND, HALF, SLICE, Job

_BLOCK = 1056
_MIN_ROWS = 48  # with fewer, transposing the weights costs what the kernel saves
_MIN_WORK = 1 << 26  # multiplications; a smaller layer does not repay a compile
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")  # Apple's library has a matrix unit that we cannot reach

KERNEL = jit.Kernel(__package__, "linear_kernel")


def suits(call: Call, epilogue: Epilogue) -> bool:
    outputs, inputs = call.weight.shape[:2]
    return (
        _IS_X86
        and call.is_product()
        and outputs % (2 * HALF if epilogue.gates else HALF) == inputs % 4 == 0
        and epilogue.activation == Activation()
        and call.reuse() >= max(_MIN_ROWS, _MIN_WORK // (outputs * inputs))
        and KERNEL.prepare(call.x.device, call.x.dtype) is None
    )


def run(call: Call, epilogue: Epilogue) -> Tensor:
    """An image's result is channels-last."""
    axis, (outputs, inputs) = -1 if call.kind == "linear" else 1, call.weight.shape[:2]
    x = call.x.movedim(axis, -1).float().contiguous()
    y = call.x.new_empty((*x.shape[:-1], outputs >> epilogue.gates))
    memory.prefer_huge_pages(y)
    job, workers = _plan(call.reuse(), inputs, outputs, torch.get_num_threads())
    job.gates, job.columns = epilogue.gates, y.shape[-1]

    bias = x.new_zeros(outputs) if call.bias is None else call.bias.float().contiguous()
    scratch, counters = x.new_empty(workers * job.scratch_bytes // 4), (ctypes.c_int64 * 2)()
    tensors: Any = x, y, call.weight, bias, x.new_ones(HALF), scratch
    job.x, job.y, job.weights, job.bias, job.ones, job.scratch = map(Tensor.data_ptr, tensors)
    if epilogue.other is not None:
        other = epilogue.other.movedim(axis, -1).contiguous()
        job.other, job.sign = other.data_ptr(), 1 if epilogue.join == "add" else -1
    job.counters = ctypes.addressof(counters)
    threads.run(KERNEL.compiled[y.dtype].address, ctypes.addressof(job), workers)
    return y.movedim(-1, axis)


def _plan(rows: int, inputs: int, outputs: int, max_threads: int) -> tuple[Job, int]:
    """Slices and blocks are even shares. Each thread gets several tasks, so that none waits long for the last."""
    job = Job(rows=rows, inputs=inputs, sheets=pieces(outputs, 2 * HALF))
    job.depth = pieces(pieces(inputs, pieces(inputs, SLICE)), 4) * 4
    blocks = max(pieces(rows, _BLOCK), min(pieces(2 * max_threads, job.sheets), rows // _MIN_ROWS))
    job.block = pieces(pieces(rows, blocks), BAND) * BAND
    job.blocks = pieces(rows, job.block)
    job.parts = min(job.sheets, pieces(8 * max_threads, job.blocks))
    job.scratch_bytes = (SLICE + (job.block if job.depth < inputs else BAND)) * 2 * HALF * 4
    return job, min(max_threads, job.blocks * job.parts)
