"""Plan and launch a layer as one product of matrices. The kernel's header explains blocks, sheets and slices."""

import platform

import torch
from torch import Tensor
from torch.nn import functional

from ...runtime.cpu import instructions, jit, memory
from ...runtime.operands import address
from .call import Activation, Call, Epilogue, pieces
from .linear_job import BAND, GROUP, HALF, MULTIPLY, ROUND, SLICE, WEIGHT_WORDS, Job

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
    axis = -1 if call.kind == "linear" else 1
    x = (call.x.movedim(axis, -1) if call.is_product() else _patches(call)).contiguous()
    if epilogue.other is not None:
        epilogue = epilogue._replace(other=epilogue.other.movedim(axis, -1).contiguous().flatten(0, -2))
    rows = x.flatten(0, -2)
    y = _multiply(rows, call, epilogue, rounds=_rounds(rows))
    return y.view(*x.shape[:-1], -1).movedim(-1, axis)


def _rounds(x: Tensor) -> bool:
    rows, inputs = x.shape
    fits = rows >= GROUP and inputs >= 32 and inputs % 16 == 0
    return fits and x.dtype == torch.float16 and instructions.integers_pay()


def _multiply(x: Tensor, call: Call, epilogue: Epilogue, *, rounds: bool) -> Tensor:
    """The layer's result for the rows `x`. What the kernel refuses to round is multiplied again in float32."""
    (rows, inputs), outputs, other = x.shape, len(call.weight), epilogue.other
    y = x.new_empty((rows, outputs >> epilogue.gates))
    memory.prefer_huge_pages(y)
    job, workers = _plan(rows, inputs, outputs, torch.get_num_threads())
    job.gates, job.columns, job.rounds = epilogue.gates, y.shape[-1], rounds
    bias = x.new_zeros(outputs, dtype=torch.float32) if call.bias is None else call.bias.float().contiguous()
    scratch = x.new_empty(workers * job.scratch_bytes, dtype=torch.uint8)
    job.x, job.y, job.weights, job.bias, job.other, job.scratch = map(
        address, (x, y, call.weight, bias, other, scratch)
    )
    job.sign = 1 if epilogue.join == "add" else -1
    if rounds:
        slices, refused = pieces(inputs, job.depth), x.new_zeros(rows, dtype=torch.bool)
        left, scales = bias.new_empty((slices, rows, job.depth // 2)), bias.new_empty((slices, rows))
        memory.prefer_huge_pages(left)
        job.left, job.scales, job.refused = map(address, (left, scales, refused))
        job.slice_step, job.row_step, job.stage = *left.stride()[:2], ROUND
        KERNEL.launch(x.dtype, job, workers)
    else:
        left = x.float() if rows >= BAND else functional.pad(x.float(), (0, 0, 0, BAND - rows))
        job.left, job.slice_step, job.row_step = address(left), job.depth, inputs
    job.stage = MULTIPLY
    KERNEL.launch(x.dtype, job, workers)
    if job.refuses_all:
        return _multiply(x, call, epilogue, rounds=False)
    if job.refuses_rows:
        epilogue = epilogue if other is None else epilogue._replace(other=other[refused])
        y[refused] = _multiply(x[refused], call, epilogue, rounds=False)
    return y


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
    job.depth = pieces(pieces(inputs, pieces(inputs, SLICE)), 32) * 32
    blocks = max(pieces(rows, _BLOCK), min(pieces(2 * max_threads, job.sheets), rows // _MIN_ROWS))
    job.block = pieces(pieces(rows, blocks), BAND) * BAND
    job.blocks = pieces(rows, job.block)
    job.parts = min(job.sheets, pieces(8 * max_threads, job.blocks))
    job.scratch_bytes = (WEIGHT_WORDS + (job.block if job.depth < inputs else BAND) * 2 * HALF) * 4
    return job, min(max_threads, job.blocks * job.parts)
