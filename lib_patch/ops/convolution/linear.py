"""Plan and launch a layer as one product of matrices. The kernel's header explains blocks, sheets and slices."""

import ctypes
import platform
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...runtime.cpu import jit, memory, threads
from .call import Activation, Call, Epilogue, pieces
from .linear_job import BAND, HALF, SLICE, Job

_BLOCK = 1056
_MIN_ROWS = 48  # with fewer, the time goes to fetching and transposing the weights
_MAX_PATCHES = 128  # with more, oneDNN on a pack is faster than copying them
_MIN_WORK = 1 << 26  # multiplications; a smaller layer does not repay a compile
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")  # Apple's library has a matrix unit that we cannot reach

KERNEL = jit.Kernel(__package__, "linear_kernel")


def suits(call: Call, epilogue: Epilogue) -> bool:
    """On few rows a library's linear layer is as fast, but its convolution needs a pack, and fp16 a wider copy."""
    outputs, inputs, rows = len(call.weight), call.weight.shape[1:].numel(), call.reuse()
    return (
        _IS_X86
        and (call.is_product() or ((call.kind, call.groups) == ("conv2d", 1) and rows <= _MAX_PATCHES))
        and (rows >= _MIN_ROWS or call.kind != "linear" or call.x.dtype != torch.float32)
        and outputs % (2 * HALF if epilogue.gates else HALF) == inputs % 4 == 0
        and epilogue.activation == Activation()
        and max(rows, _MIN_ROWS) >= _MIN_WORK // (outputs * inputs)
        and KERNEL.prepare(call.x.device, call.x.dtype) is None
    )


def run(call: Call, epilogue: Epilogue) -> Tensor:
    """An image's result is channels-last."""
    axis, outputs, inputs = -1 if call.kind == "linear" else 1, len(call.weight), call.weight.shape[1:].numel()
    x = (call.x.movedim(axis, -1) if call.is_product() else _patches(call)).float().contiguous()
    y = call.x.new_empty((*x.shape[:-1], outputs >> epilogue.gates))
    memory.prefer_huge_pages(y)
    job, workers = _plan(x.numel() // inputs, inputs, outputs, torch.get_num_threads())
    job.gates, job.columns = epilogue.gates, y.shape[-1]
    if job.rows < BAND:
        x = functional.pad(x.view(-1, inputs), (0, 0, 0, BAND - job.rows))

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


def _patches(call: Call) -> Tensor:
    """For each output pixel, the inputs under its filter, in the order in which the weights lie."""
    pad_y, pad_x = call.padding
    x = functional.pad(call.x, (pad_x, pad_x, pad_y, pad_y))
    for axis, taps, stride, gap in zip((2, 3), call.weight.shape[2:], call.stride, call.dilation, strict=True):
        x = x.unfold(axis, (taps - 1) * gap + 1, stride)[..., ::gap]
    return x.movedim(1, 3 if call.weight.is_contiguous() else 5).flatten(3)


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
