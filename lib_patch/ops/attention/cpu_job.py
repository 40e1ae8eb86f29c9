"""The structure that attention's launcher hands to its CPU kernel. cpu_kernel.py explains the terms."""

import ctypes

BLOCK = 48
"""The number of queries in one task."""
CHUNK = 96
"""The keys that a task scores at a time. With the queries and the sums, their scores stay in the first-level cache."""
STEP = 8
"""The kernel takes this many keys, or numbers of a head, at a time."""
HEADER = CHUNK + 16
"""The floats that a record starts with: its keys' scales, and the largest of them."""
STATE = 3 * BLOCK
"""The floats that a thread's scratch starts with: each query's highest score, total, and factor for its sums."""
LAY_OUT, ATTEND = range(2)
"""The kernel's two stages."""

_FIELDS = (
    *("q", "k", "v", "y", "scratch", "counters", "stage", "rounds", "samples", "heads", "queries", "keys", "size"),
    *(f"{name}_{axis}_step" for name in "qkv" for axis in ("sample", "head", "token")),
    *("width", "scratch_bytes"),  # the size in whole vectors; a thread's
    *(
        "records",
        "chunks",
        "record_step",
        "values",
    ),  # the last two are in words: a record's size, and where its values start
    *("refused", "refuses_heads", "is_extreme"),  # a byte for each head, and what the kernel reports
)


class Job(ctypes.Structure):
    """Tensors are given by address. `counters` count the threads started, then the tasks taken."""

    _fields_ = [*((name, ctypes.c_int64) for name in _FIELDS), ("scale", ctypes.c_float)]
