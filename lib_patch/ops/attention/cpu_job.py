"""What attention's launcher hands to its kernel. The kernel's header explains the terms."""

import ctypes

BLOCK = 48
"""The queries of one task."""
CHUNK = 96
"""The keys that a task scores at a time. With the queries and the sums, their scores stay in the first-level cache."""
STEP = 8
"""The kernel takes keys, and the numbers of a head, so many at a time."""
SCRATCH = (CHUNK + 3) * BLOCK
"""A thread's floats: the scores, then each query's highest score, its total, and what its sums shrink by."""


class Job(ctypes.Structure):
    """Tensors are given by address. `counters` count the threads started, then the tasks taken."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in ("q", "k", "v", "y", "scratch", "counters", "heads", "blocks", "keys", "padded_keys", "size")
    ]
