"""Plan and launch the 3 x 3 convolution. The kernel's header explains tiles, blocks and panels."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from ...runtime.cpu import jit, memory, threads
from .call import Call, Epilogue, pieces
from .winograd_job import BAND, FILTER_STEP, LINE, MOST_PANELS, PANEL, POINTS, SLICE, TILE, Job

_BLOCK = 48
_MIN_TILES = 8  # with fewer, transforming the filters costs what the products save
_MIN_WORK = 1 << 22  # pixels x channels in x channels out; a smaller layer does not repay a compile

KERNEL = jit.Kernel(__package__, "winograd_kernel")


def suits(call: Call, epilogue: Epilogue) -> bool:
    outputs, channels, *taps = call.weight.shape
    return (
        (call.kind, taps, call.stride, call.dilation, call.groups) == ("conv2d", [3, 3], (1, 1), (1, 1), 1)
        and outputs % PANEL == channels % PANEL == 0
        and not any(part.shape[1] % PANEL for part in call.beside)
        and epilogue.activation.name in ("none", "relu", "leaky_relu")
        and min(call.input_shape()[2:]) >= TILE
        and call.reuse() >= max(_MIN_TILES * TILE**2, _MIN_WORK // (outputs * channels))
        and KERNEL.prepare(call.x.device, call.x.dtype) is None
    )


def run(call: Call, epilogue: Epilogue) -> Tensor:
    """The result is channels-last."""
    shape: Any = call.output_shape()
    x, *_ = sources = [part.contiguous(memory_format=torch.channels_last) for part in (call.x, *call.beside)]
    y = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
    memory.prefer_huge_pages(y)
    job, workers = _plan(call.input_shape(), y.shape, torch.get_num_threads())
    (job.pad_y, job.pad_x), job.doubled = call.padding, call.doubled
    job.runs = 1 if call.weight.is_contiguous() else 9

    zeros = x.new_zeros(max(job.channels, y.shape[1]))
    bias = zeros if call.bias is None else call.bias.contiguous()
    scratch = x.new_empty(workers * job.scratch_bytes, dtype=torch.uint8)
    memory.prefer_huge_pages(scratch)
    job.y, job.weights, job.bias, job.zeros, job.scratch = map(Tensor.data_ptr, (y, call.weight, bias, zeros, scratch))
    table = (ctypes.c_int64 * (2 * len(sources)))(*(n for part in sources for n in (part.data_ptr(), part.shape[1])))
    job.sources, job.source_count = ctypes.addressof(table), len(sources)
    if epilogue.other is not None:
        other = epilogue.other.contiguous(memory_format=torch.channels_last)
        job.other, job.sign = other.data_ptr(), 1 if epilogue.join == "add" else -1
    job.leaky, job.slope = epilogue.activation.name != "none", sum(epilogue.activation.scalars)
    counters = (ctypes.c_int64 * 2)()
    job.counters = ctypes.addressof(counters)
    threads.run(KERNEL.compiled[x.dtype].address, ctypes.addressof(job), workers)
    return y


def _plan(x: tuple[int, ...], y: torch.Size, max_threads: int) -> tuple[Job, int]:
    job = Job(channels=x[1], height=x[2], width=x[3], panels=y[1] // PANEL, out_height=y[2], out_width=y[3])
    job.tiles_y, job.tiles_x = pieces(y[2], TILE), pieces(y[3], TILE)
    job.tiles = y[0] * job.tiles_y * job.tiles_x
    job.block = pieces(pieces(job.tiles, pieces(job.tiles, _BLOCK)), BAND) * BAND  # even shares, in whole bands
    job.blocks = pieces(job.tiles, job.block)
    job.parts = 1 if job.blocks >= 4 * max_threads else min(max_threads, job.panels)

    job.input_step, job.product_step = job.block * SLICE + LINE, job.block * MOST_PANELS * PANEL + LINE
    job.inputs = POINTS**2 * 2 * LINE * 4  # after room for one tile's vectors, and its pixels' places
    job.taps = job.inputs + pieces(job.channels, SLICE) * POINTS**2 * job.input_step * 4
    job.filters = job.taps + MOST_PANELS * SLICE * 9 * PANEL * 4
    job.products = job.filters + POINTS * FILTER_STEP * 4
    job.scratch_bytes = job.products + POINTS**2 * job.product_step * 4
    return job, min(max_threads, job.blocks * job.parts)
