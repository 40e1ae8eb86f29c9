"""The structure that upfirdn2d's launcher hands to its CPU kernel. cpu_kernel.py explains the terms."""

import ctypes

_FIELDS = (
    *("x", "y", "weights", "table", "scratch", "counters", "separable", "vertical_only"),
    *("rows", "task_rows", "height", "width", "out_height", "out_width", "lanes"),
    *("taps_y", "up_y", "down_y", "before_y", "taps_x", "up_x", "reach_x"),
    *("phases", "period", "residues", "run", "first_column", "pixelwise"),
    *("scratch_bytes", "line", "staged", "staged_bytes", "by_phase", "merged"),  # a thread's, and offsets into it
)


class Job(ctypes.Structure):
    """Tensors and buffers are given by address. `counters` count the threads started, and the tasks taken."""

    _fields_ = [(name, ctypes.c_int64) for name in _FIELDS]
