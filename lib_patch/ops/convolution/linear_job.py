"""What the linear layers' launcher hands to its kernel. The kernel's header explains the terms."""

import ctypes

BAND = 6  # rows at a time
HALF = 64  # columns in half a sheet
SLICE = 384  # inputs at a time, at most

_FIELDS = (
    *("x", "y", "weights", "bias", "other", "ones", "scratch", "counters", "gates"),
    *("rows", "inputs", "columns", "depth", "block", "blocks", "sheets", "parts", "scratch_bytes"),
)


class Job(ctypes.Structure):
    """Tensors and buffers are given by address. `counters` count the threads started, and the tasks taken."""

    _fields_ = [*((name, ctypes.c_int64) for name in _FIELDS), ("sign", ctypes.c_float)]
