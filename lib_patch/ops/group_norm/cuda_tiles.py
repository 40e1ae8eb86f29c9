"""Cut a group norm into tiles for the CUDA kernel. The header of group_norm.cu explains the terms."""

import ctypes
import math
from dataclasses import dataclass
from pathlib import Path

import torch

from ...runtime.cuda.program import THREADS, Program, name_of
from ...runtime.operands import KINDS

HELD = 21  # packs that a thread of `whole` keeps in registers: enough for SD's 640 channels at 32 x 32
RECORD_BYTES = 16  # of a Moments, and of an Affine


class Job(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_void_p) for name in ("x", "y", "weight", "bias", "add", "channel_add", "moments", "affines")),
        *((name, ctypes.c_int64) for name in ("rows", "row_stride", "column_stride")),
        *((name, ctypes.c_int32) for name in ("columns", "channels", "group_channels")),
        *((name, ctypes.c_int32) for name in ("tile_columns", "tile_rows", "chunk_rows", "tiles_across", "chunks")),
        *((name, ctypes.c_int32) for name in ("weight_kind", "bias_kind", "add_kind", "channel_add_kind", "silu")),
        ("eps", ctypes.c_float),
    ]


@dataclass(frozen=True)
class Tiling:
    job: Job
    """The kernel's argument, with its geometry filled in."""
    launches: tuple[tuple[str, int], ...]
    """The kernels to launch, each as its name and its number of blocks."""
    pack_bytes: int
    moments_bytes: int = 0
    affines_bytes: int = 0


_STEPS, _FORMS = ("measure", "normalise", "whole"), ("nhwc", "nchw", "scalar")
PROGRAM = Program(
    Path(__file__).with_name("group_norm.cu"),
    {"HELD": HELD},
    ("fold", *(name_of(step, dtype, form) for step in _STEPS for dtype in KINDS for form in _FORMS)),
)


def cut(
    shape: torch.Size, dtype: torch.dtype, num_groups: int, channels_last: bool, *, in_parts: bool = False
) -> Tiling:
    """Return the tiling of a tensor.

    It depends on one sample's shape alone, so neither the batch size nor the card changes the order of a sum.
    """
    samples, channels, pixels = shape[0], shape[1], math.prod(shape[2:])
    size = 16 // dtype.itemsize
    if (channels if channels_last else pixels) % size:
        size = 1
    form = "scalar" if size == 1 else "nhwc" if channels_last else "nchw"
    lanes = size if channels_last else 1
    rows, columns = pixels * lanes // size, channels // lanes
    job = Job(rows=rows, columns=columns, channels=channels, group_channels=channels // num_groups)
    job.row_stride, job.column_stride = (columns, 1) if channels_last else (1, rows)

    # The narrowest tile that ends where a group does, widened to four packs so that its rows fill memory sectors.
    narrowest = math.lcm(job.group_channels, lanes) // lanes
    across = narrowest * math.ceil(4 / narrowest)
    if not in_parts and across * lanes <= THREADS and rows <= THREADS // across * HELD:
        tiles = samples * _set_tile(job, across, rows)
        return Tiling(job, ((name_of("whole", dtype, form), tiles),), size * dtype.itemsize)

    # Channels-last, a wider tile reads longer runs; contiguous, a taller one does. Chunks are short enough to
    # give a UNet's tensors a block for every multiprocessor, and longer where `fold` would have too many.
    across = 8 if not channels_last else 32 if size == 1 else 8 if columns % 16 else 16
    tiles = samples * _set_tile(job, across, 256 if rows < 2**16 else 512)
    measure, normalise = (name_of(step, dtype, form) for step in ("measure", "normalise"))
    launches = ((measure, tiles), ("fold", samples * num_groups), (normalise, tiles))
    affines_bytes = samples * channels * RECORD_BYTES
    return Tiling(job, launches, size * dtype.itemsize, affines_bytes * job.chunks, affines_bytes)


def _set_tile(job: Job, tile_columns: int, chunk_rows: int) -> int:
    """Set the tile's size, and return how many a sample has."""
    job.tile_columns, job.tile_rows, job.chunk_rows = tile_columns, min(THREADS // tile_columns, job.rows), chunk_rows
    job.tiles_across, job.chunks = math.ceil(job.columns / tile_columns), math.ceil(job.rows / chunk_rows)
    return job.tiles_across * job.chunks
