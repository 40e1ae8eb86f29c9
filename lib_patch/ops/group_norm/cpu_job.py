"""The structure that the group norm's launcher hands to its CPU kernel. cpu_kernel.py explains the terms."""

import ctypes

MEASURE, NORMALISE = 1, 2
COUNTER_BYTES = 64  # a cache line each
SCRATCH_ROWS = 9 + 6  # nine float32 values a channel, and three float64 values a group

_WHOLE_NUMBERS = (
    *("x", "y", "weight", "weight_kind", "bias", "bias_kind", "add", "add_kind"),
    *("sums", "scratch", "counters", "silu", "channels_last"),
    *("units", "chunks", "groups", "channels", "pixels", "sample_channels", "threads", "scratch_width"),
)


class Job(ctypes.Structure):
    """Tensors and buffers are given by address. `counters` count the threads started, then each share's tasks."""

    _fields_ = [
        *((name, ctypes.c_int64) for name in _WHOLE_NUMBERS),
        ("eps", ctypes.c_double),
        ("passes", ctypes.c_int64),
    ]
