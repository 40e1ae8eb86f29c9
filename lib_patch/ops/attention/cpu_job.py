"""What attention's launcher hands to its kernel. The kernel's header explains the terms."""

import ctypes

BLOCK = 48
"""The queries of one task."""
CHUNK = 96
"""The keys that a task scores at a time. With the queries and the sums, their scores stay in the first-level cache."""
STEP = 8
"""The kernel takes keys, and the numbers of a head, so many at a time."""
SCRATCH = (CHUNK + 3) * BLOCK
"""A thread's floats: the scores, then each query's highest score, its total, and what its sums shrink by.

A block's queries and its sums follow."""

_FIELDS = (
    *("q", "k", "v", "y", "scratch", "counters", "samples", "heads", "queries", "keys", "padded_keys", "size"),
    *("sample_step", "head_step", "query_step", "number_step"),  # q's strides
)


class Job(ctypes.Structure):
    """Tensors are given by address. `counters` count the threads started, then the tasks taken."""

    _fields_ = [(name, ctypes.c_int64) for name in _FIELDS]
