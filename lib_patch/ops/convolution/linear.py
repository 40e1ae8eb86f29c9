"""Plan and launch a CPU layer as one product of matrices. linear_kernel.py explains blocks, sheets and slices."""

import itertools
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
_FEW_PATCHES = 128  # with more in float32, oneDNN on a pack is faster than copying them
_STRIP = 1 << 22  # numbers of the input that are copied at a time
_MIN_WORK = 1 << 26  # multiplications; a smaller layer does not repay a compile
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")  # Apple's library has a matrix unit that we cannot reach

KERNEL = jit.Kernel("linear", f"{__package__}.linear_kernel")


def suits(call: Call, epilogue: Epilogue) -> bool:
    """Return whether this kernel should take the call.

    On few rows a library's linear layer is as fast, but its convolution needs a pack, and its fp16 a wider copy.
    """
    outputs, inputs, rows = len(call.weight), call.weight.shape[1:].numel(), call.reuse()
    is_wide, has_patches = call.x.dtype == torch.float32, (call.kind, call.groups) == ("conv2d", 1)
    return (
        _IS_X86
        and (call.is_product() or (has_patches and (rows <= _FEW_PATCHES or not is_wide)))
        and (rows >= _MIN_ROWS or call.kind != "linear" or not is_wide)
        and outputs % (2 * HALF if epilogue.gates else HALF) == 0
        and (inputs % 4 == 0 or _has_many_patches(call))
        and epilogue.activation == Activation()
        and max(rows, _MIN_ROWS) >= _MIN_WORK // (outputs * inputs)
        and KERNEL.prepare(call.x.device, call.x.dtype) is None
    )


def _has_many_patches(call: Call) -> bool:
    return not call.is_product() and call.reuse() > _FEW_PATCHES


def run(call: Call, epilogue: Epilogue) -> Tensor:
    """Return the layer's result, which is channels-last for a picture."""
    axis, has_many_patches = -1 if call.kind == "linear" else 1, _has_many_patches(call)
    if has_many_patches:  # rearranging the weights costs less than gathering the patches number by number
        call = call._replace(weight=call.weight.contiguous(memory_format=torch.channels_last))
    x = call.x.movedim(axis, -1) if call.is_product() else _patches(call)
    shape = x.shape[:-1] if call.is_product() else x.shape[:3]
    y = x.new_empty((*shape, len(call.weight) >> epilogue.gates))
    memory.prefer_huge_pages(y)
    if epilogue.other is not None:
        epilogue = epilogue._replace(other=epilogue.other.movedim(axis, -1).contiguous())
    (_fill_from_patches if has_many_patches else _fill_from_rows)(y, x, call, epilogue)
    return y.movedim(-1, axis)


def _fill_from_rows(y: Tensor, x: Tensor, call: Call, epilogue: Epilogue) -> None:
    """Write the result for the rows `x`.

    In fp16 they are rounded or widened first, so only as many are taken at a time as the cache holds.
    """
    y = y.flatten(0, -2)
    x, other = x.reshape(len(y), -1), None if epilogue.other is None else epilogue.other.view(y.shape)
    strips = 1 if x.dtype == torch.float32 else min(pieces(x.numel(), _STRIP), pieces(len(x), _BLOCK))
    for strip in range(strips):
        part = slice(strip * len(x) // strips, (strip + 1) * len(x) // strips)
        _fill(y[part], x[part].contiguous(), call, epilogue._replace(other=None if other is None else other[part]))


def _fill_from_patches(y: Tensor, patches: Tensor, call: Call, epilogue: Epilogue) -> None:
    """Write a convolution's result, copying only as many patches at a time as the cache holds.

    Zeros make the inputs a multiple of 4.
    """
    inputs, (samples, height, width, _) = patches.shape[3:].numel(), y.shape
    weight = call.weight.movedim(1, 3).flatten(1)
    call = call._replace(weight=functional.pad(weight, (0, -inputs % 4)) if inputs % 4 else weight)
    rows = min(height, pieces(_STRIP, width * inputs))
    strip = patches.new_zeros((rows, width, call.weight.shape[1]))
    for sample, top in itertools.product(range(samples), range(0, height, rows)):
        part = sample, slice(top, top + rows)
        x = strip[: height - top]
        x[..., :inputs].unflatten(2, patches.shape[3:]).copy_(patches[part])
        other = None if epilogue.other is None else epilogue.other[part]
        _fill(y[part], x.flatten(0, 1), call, epilogue._replace(other=other))


def _rounds(x: Tensor) -> bool:
    rows, inputs = x.shape
    fits = rows >= GROUP and inputs >= 32 and inputs % 16 == 0
    return fits and x.dtype == torch.float16 and instructions.integers_pay()


def _fill(y: Tensor, x: Tensor, call: Call, epilogue: Epilogue, *, may_round: bool = True) -> None:
    """Write the layer's result for the rows `x`. What the kernel refuses to round is multiplied again in float32."""
    (rows, inputs), outputs, other = x.shape, len(call.weight), epilogue.other
    rounds = may_round and call.may_round and _rounds(x)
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
        job.padded_rows = rows + -rows % GROUP
        left, scales = bias.new_empty((slices, rows, job.depth // 2)), bias.new_empty((slices, job.padded_rows))
        job.left, job.scales, job.refused = map(address, (left, scales, refused))
        job.slice_step, job.row_step, job.stage = *left.stride()[:2], ROUND
        KERNEL.launch(x.dtype, job, workers)
    else:
        left = x.float() if rows >= BAND else functional.pad(x.float(), (0, 0, 0, BAND - rows))
        job.left, job.slice_step, job.row_step = address(left), job.depth, inputs
    job.stage = MULTIPLY
    KERNEL.launch(x.dtype, job, workers)
    if job.refuses_all:
        _fill(y, x, call, epilogue, may_round=False)
    elif job.refuses_rows:
        epilogue = epilogue if other is None else epilogue._replace(other=other.view(rows, -1)[refused])
        again = y.new_empty((int(refused.sum()), job.columns))
        _fill(again, x[refused], call, epilogue, may_round=False)
        y.view(rows, -1)[refused] = again


def _patches(call: Call) -> Tensor:
    """Return a view of the inputs under each output pixel's filter, in the order in which the weights lie."""
    pad_y, pad_x = call.padding
    x = call.x.contiguous(memory_format=torch.channels_last) if _has_many_patches(call) else call.x
    x = functional.pad(x, (pad_x, pad_x, pad_y, pad_y)) if pad_x or pad_y else x
    for axis, taps, stride, gap in zip((2, 3), call.weight.shape[2:], call.stride, call.dilation, strict=True):
        x = x.unfold(axis, (taps - 1) * gap + 1, stride)[..., ::gap]
    return x.movedim(1, 5 if call.weight.is_contiguous(memory_format=torch.channels_last) else 3)


def _plan(rows: int, inputs: int, outputs: int, max_threads: int) -> tuple[Job, int]:
    """Return the job and its number of threads.

    Slices and blocks are even shares, and each thread gets several tasks, so that none waits long for the last.
    """
    job = Job(rows=rows, inputs=inputs, sheets=pieces(outputs, 2 * HALF))
    job.depth = pieces(pieces(inputs, pieces(inputs, SLICE)), 32) * 32
    blocks = max(pieces(rows, _BLOCK), min(pieces(2 * max_threads, job.sheets), rows // _MIN_ROWS))
    job.block = pieces(pieces(rows, blocks), BAND) * BAND
    job.blocks = pieces(rows, job.block)
    job.parts = min(job.sheets, pieces(8 * max_threads, job.blocks))
    job.scratch_bytes = (WEIGHT_WORDS + (job.block if job.depth < inputs else BAND) * 2 * HALF) * 4
    return job, min(max_threads, job.blocks * job.parts)
