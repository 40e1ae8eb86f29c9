"""Plan and launch the CPU's 3 x 3 convolution. winograd_kernel.py explains tiles, blocks and panels."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from ...runtime.cpu import instructions, jit, memory
from ...runtime.operands import address
from .call import Call, Epilogue, pieces
from .winograd_job import CONVOLVE, LINE, PANEL, POINTS, SCALES, SLICE, STORE_FILTERS, TILE, Job, band_and_group

_BLOCK = 64
_MOST_STORED = 24 << 20  # bytes of transformed filters; more would not stay in the last-level cache
_MIN_TILES = 8  # with fewer, transforming the filters costs what the products save
_MIN_WORK = 1 << 22  # pixels x channels in x channels out; a smaller layer does not repay a compile

KERNEL = jit.Kernel("convolution", f"{__package__}.winograd_kernel")


def suits(call: Call, epilogue: Epilogue) -> bool:
    outputs, channels, *taps = call.weight.shape
    return (
        (call.kind, taps, call.stride, call.dilation, call.groups) == ("conv2d", [3, 3], (1, 1), (1, 1), 1)
        and (outputs % PANEL == 0 or (outputs < PANEL and channels >= SLICE and epilogue.other is None))
        and channels % PANEL == 0
        and not any(part.shape[1] % PANEL for part in call.beside)
        and epilogue.activation.name in ("none", "relu", "leaky_relu", "mish")
        and min(call.input_shape()[2:]) >= TILE
        and call.reuse() >= max(_MIN_TILES * TILE**2, _MIN_WORK // (outputs * channels))
        and KERNEL.prepare(call.x.device, call.x.dtype) is None
    )


def run(call: Call, epilogue: Epilogue) -> Tensor | None:
    """Return the channels-last result, or None if it is not finite, as a NaN would have spread over whole tiles."""
    if (outputs := len(call.weight)) < PANEL:  # as in a model's last layer: they are repeated to fill a panel
        order = torch.arange(PANEL, device=call.x.device) % outputs
        bias = None if call.bias is None else call.bias[order]
        y = run(call._replace(weight=call.weight[order], bias=bias), epilogue)
        return None if y is None else y[:, :outputs].clone(memory_format=torch.channels_last)
    shape: Any = call.output_shape()
    x, *beside = (part.contiguous(memory_format=torch.channels_last) for part in (call.x, *call.beside))
    call = call._replace(x=x, beside=tuple(beside), bias=None if call.bias is None else call.bias.contiguous())
    if epilogue.other is not None:
        epilogue = epilogue._replace(other=epilogue.other.contiguous(memory_format=torch.channels_last))
    y = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
    memory.prefer_huge_pages(y)
    fits = x.dtype == torch.float16 and call.weight.shape[1] >= 32
    rounds = fits and call.may_round and instructions.integers_pay()
    return y if _fill(y, call, epilogue, rounds=rounds) else None


def _fill(y: Tensor, call: Call, epilogue: Epilogue, *, rounds: bool, chosen: Tensor | None = None) -> bool:
    """Write all tiles or the `chosen` tiles, and return whether they are finite.

    Tiles that the kernel refuses to round are made again in float32.
    """
    job, workers = _plan(call.input_shape(), y.shape, chosen, rounds, torch.get_num_threads())
    (job.pad_y, job.pad_x), job.doubled = call.padding, call.doubled
    job.runs = 1 if call.weight.is_contiguous() else 9
    job.mish = epilogue.activation.name == "mish"
    job.leaky, job.slope = epilogue.activation.name != "none", sum(epilogue.activation.scalars)
    job.sign = 1 if epilogue.join == "add" else -1

    zeros, refused = y.new_zeros(max(job.channels, y.shape[1])), y.new_zeros(job.tiles, dtype=torch.bool)
    scratch = y.new_empty(workers * job.scratch_bytes + job.stored_bytes, dtype=torch.uint8)
    memory.prefer_huge_pages(scratch)
    job.y, job.weights, job.other, job.zeros = map(address, (y, call.weight, epilogue.other, zeros))
    job.chosen, job.refused, job.scratch = map(address, (chosen, refused, scratch))
    job.bias = address(call.bias) or job.zeros
    sources = call.x, *call.beside
    table = (ctypes.c_int64 * (2 * len(sources)))(*(n for part in sources for n in (part.data_ptr(), part.shape[1])))
    job.sources, job.source_count = ctypes.addressof(table), len(sources)
    if job.stored_bytes:
        job.stored, job.stage = job.scratch + workers * job.scratch_bytes, STORE_FILTERS
        KERNEL.launch(y.dtype, job, workers)
    job.stage = CONVOLVE
    KERNEL.launch(y.dtype, job, workers)
    if (job.refuses_all or job.refuses_tiles) and not job.is_not_finite:
        del scratch
        return _fill(y, call, epilogue, rounds=False, chosen=None if job.refuses_all else refused.nonzero())
    return not job.is_not_finite


def _plan(x: tuple[int, ...], y: torch.Size, chosen: Tensor | None, rounds: bool, max_threads: int) -> tuple[Job, int]:
    job = Job(channels=x[1], height=x[2], width=x[3], panels=y[1] // PANEL, out_height=y[2], out_width=y[3])
    job.rounds, job.slices = rounds, pieces(job.channels, SLICE)
    band, group = band_and_group()
    job.group = min(job.panels, group)
    job.tiles_y, job.tiles_x = pieces(y[2], TILE), pieces(y[3], TILE)
    job.tiles = y[0] * job.tiles_y * job.tiles_x if chosen is None else len(chosen)
    words, width = SLICE >> rounds, job.group * PANEL
    job.input_step, job.filter_step = POINTS**2 * words + SCALES, (words + 1) * width
    job.product_step = POINTS**2 * width + LINE

    filter_bytes = pieces(job.panels, job.group) * job.slices * POINTS**2 * job.filter_step * 4
    stores = filter_bytes <= _MOST_STORED and job.tiles > 2 * _BLOCK
    block = _BLOCK if stores else _BLOCK << rounds  # a larger one transforms the filters less often
    job.block = pieces(pieces(job.tiles, pieces(job.tiles, block)), band) * band  # even shares, in whole bands
    job.blocks, job.stored_bytes = pieces(job.tiles, job.block), filter_bytes * stores
    job.parts = 1 if job.blocks >= 4 * max_threads else _parts(job, max_threads)
    job.taps = job.slices * job.block * job.input_step * 4
    job.filters = job.taps + SLICE * 9 * width * 4
    job.products = job.filters + POINTS * job.filter_step * 4
    job.scratch_bytes = job.products + job.block * job.product_step * 4
    return job, min(max_threads, job.blocks * job.parts)


def _parts(job: Job, threads: int) -> int:
    """Return among how many tasks to share a block's panels.

    Each task transforms the input again, which costs about as much as two panels.
    """

    def time(parts: int) -> float:
        turns = pieces(job.blocks * parts, threads) + 0.5  # as some thread will be late
        return turns * (2 + pieces(job.panels, parts))

    return min(range(1, min(threads, job.panels) + 1), key=time)
