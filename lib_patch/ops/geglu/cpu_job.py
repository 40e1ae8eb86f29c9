"""The structure that GEGLU's launcher hands to its CPU kernel."""

import ctypes


class Job(ctypes.Structure):
    """Tensors are given by address. Threads take `task_rows` rows at a time, by the tickets that `counter` counts."""

    _fields_ = [(name, ctypes.c_int64) for name in ("x", "y", "counter", "rows", "width", "task_rows")]
