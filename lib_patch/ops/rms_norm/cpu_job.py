"""The structure that the root-mean-square norm's launcher hands to its CPU kernel."""

import ctypes


class Job(ctypes.Structure):
    """Tensors are given by address. Threads take `task_pixels` at a time, by the tickets that `counter` counts."""

    _fields_ = [
        *(
            (name, ctypes.c_int64)
            for name in ("x", "y", "weight", "counter", "pixels", "channels", "task_pixels", "silu")
        ),
        ("eps", ctypes.c_double),
    ]
