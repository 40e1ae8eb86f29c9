"""The structure that the Winograd launcher hands to its CPU kernel. winograd_kernel.py explains the terms."""

import ctypes

from ...runtime.cpu import instructions

TILE = 4  # outputs along a tile's side
POINTS = 6  # inputs along it
PANEL = 16  # output channels at a time
SLICE = 64  # input channels at a time
MOST_PANELS = 4  # at a time
LINE = 16  # floats. Steps get one to spare, or they would all fall on the same cache sets.
SCALES = 48  # floats, for the scales of a tile's 36 points in whole vectors
STORE_FILTERS, CONVOLVE = range(2)  # the stages

_FIELDS = (
    *("sources", "source_count"),  # an address and a number of channels, for each part of the input
    *("y", "weights", "bias", "other", "zeros", "scratch", "counters"),
    *("leaky", "mish", "doubled", "runs", "stage", "rounds"),
    *("channels", "slices", "panels", "group", "height", "width", "out_height", "out_width", "pad_y", "pad_x"),
    *("tiles", "tiles_y", "tiles_x", "block", "blocks", "parts"),
    "chosen",  # the numbers of the tiles to make, or 0 for all
    *("stored", "stored_bytes"),  # the stored filters, or 0
    *("refused", "refuses_tiles", "refuses_all", "is_not_finite"),  # a byte for each tile, and what the kernel reports
    *("scratch_bytes", "taps", "filters", "products"),  # a thread's, and offsets into it after the inputs
    *("input_step", "filter_step", "product_step"),  # in words: between tiles, points and tiles
)


def band_and_group() -> tuple[int, int]:
    """Return the tiles in a band, whose sums stay in the registers, and the most panels in a group."""
    return (8, MOST_PANELS) if instructions.has("avx512dq") else (6, 1)


class Job(ctypes.Structure):
    """Tensors and buffers are given by address. `counters` count the threads started, and the tasks taken."""

    _fields_ = [*((name, ctypes.c_int64) for name in _FIELDS), ("sign", ctypes.c_float), ("slope", ctypes.c_float)]
