"""The Numba source of GEGLU. A row of the input holds a row's values, then its gates."""

from collections.abc import Callable

from ...runtime.cpu import simd
from ...runtime.cpu.curves import gelu
from ...runtime.cpu.simd import LANES, inlined, load, store
from .cpu_job import Job


@inlined
def _write(x: int, y: int, kind: int, width: int, row: int, column: int, count: int) -> None:
    at = 2 * row * width + column
    store(y, kind, row * width + column, count, load(x, kind, at, count) * gelu(load(x, kind, at + width, count)))


def worker_for(kind: int) -> Callable[[Job], None]:
    """Return the function that each thread runs, which takes the job's tasks until none is left."""

    def worker(job: Job) -> None:
        x, y, width = job.x, job.y, job.width
        whole = width - width % LANES
        while True:
            first = simd.take_ticket(job.counter) * job.task_rows
            if first >= job.rows:
                break
            for row in range(first, min(first + job.task_rows, job.rows)):
                for column in range(0, whole, LANES):
                    _write(x, y, kind, width, row, column, LANES)
                if whole < width:
                    _write(x, y, kind, width, row, whole, width - whole)

    return worker
