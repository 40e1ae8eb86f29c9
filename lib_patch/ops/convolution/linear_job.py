"""The structure that a linear layer's launcher hands to its CPU kernel. linear_kernel.py explains the terms."""

import ctypes

BAND = 6  # rows at a time
HALF = 64  # columns in half a sheet
SLICE = 384  # inputs at a time, at most
GROUP = 16  # rows that are rounded at a time
WEIGHT_WORDS = SLICE * 2 * HALF  # the start of a thread's scratch, before its sums
ROUND, MULTIPLY = range(2)  # the stages

_FIELDS = (
    *("x", "y", "weights", "bias", "other", "scratch", "counters", "gates", "stage", "rounds"),
    *("left", "row_step", "slice_step", "scales", "padded_rows"),  # `x` as the product reads it, with steps in words
    *("refused", "refuses_rows", "refuses_all"),  # a byte for each row, and what the kernel reports
    *("rows", "inputs", "columns", "depth", "block", "blocks", "sheets", "parts", "scratch_bytes"),
)


class Job(ctypes.Structure):
    """Tensors and buffers are given by address. `counters` count the threads started, and the tasks taken."""

    _fields_ = [*((name, ctypes.c_int64) for name in _FIELDS), ("sign", ctypes.c_float)]
