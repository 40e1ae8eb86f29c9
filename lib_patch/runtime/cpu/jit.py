"""Compile Numba kernels through its disk cache, or without it when it cannot be used."""

import ctypes
import functools
import hashlib
import importlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .. import notices, shortage
from ..operands import ALL_KINDS
from . import threads

_compiling = threading.Lock()


class Kernel:
    """A CPU kernel, which is compiled for each dtype on first use.

    Its source module imports Numba, and has a ctypes structure `Job` and a function `work(job, kind)`, which each
    thread runs. The `kind` stands for the dtype, and is a constant in the compiled code.
    """

    def __init__(self, name: str, module: str) -> None:
        self._name, self._module = name, module
        self.compiled: dict[torch.dtype, Any] = {}
        self.failures: dict[torch.dtype, str] = {}

    def prepare(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Compile in one attempt. Return None, or why the kernel cannot run."""
        if dtype in self.compiled:
            return None
        with _compiling:
            if dtype not in self.compiled and dtype not in self.failures:
                try:
                    _require_room()
                    source: Any = importlib.import_module(self._module)
                    worker = _worker_for(source, ALL_KINDS[dtype])
                    worker.__qualname__ = f"{self._name}_{ALL_KINDS[dtype]}"  # which names its files in Numba's cache
                    self.compiled[dtype] = compile_c_function(worker, _signature(source.Job), self._name)
                except Exception as error:
                    self.failures[dtype] = f"the Numba kernel is unavailable ({notices.one_line(error)})"
        return self.failures.get(dtype)

    def launch(self, dtype: torch.dtype, job: ctypes.Structure, workers: int) -> None:
        """Run a job whose two `counters` count the threads that have started and the tasks that they have taken."""
        counters = (ctypes.c_int64 * 2)()
        job.counters = ctypes.addressof(counters)
        threads.run(self.compiled[dtype].address, ctypes.addressof(job), workers)


def _worker_for(source: Any, kind: int) -> Callable[[object], None]:
    """Return the function that gives a thread's job to the kernel in `source`, for one kind of element.

    Numba's cache key covers a closure's values but only one source file, so the worker mentions its sources' digest.
    """
    import numba

    digest = _source_digest(Path(source.__file__))

    def worker(jobs: object) -> None:
        _ = digest
        source.work(numba.carray(jobs, 1)[0], kind)

    return worker


def _signature(job: type[ctypes.Structure]) -> object:
    """Return Numba's signature of `void worker(Job *job)`."""
    import numba
    import numpy as np

    return numba.types.void(numba.types.CPointer(numba.from_dtype(np.dtype(job))))


@functools.cache
def _require_room() -> None:
    """Raise if Numba has no room to start.

    Its first use maps some 400 MB, with LLVM and SciPy's OpenBLAS, which abort or hang where that fails.
    """
    if (room := shortage.room(torch.device("cpu"))).most < 6e8:
        raise notices.Explained(f"{room.limit} has only {room.most / 1e6:.0f} MB free")


def _source_digest(kernel: Path) -> str:
    """Return a hash of every source that the kernel is built from, so that an update never runs a stale cache."""
    shared = map(Path(__file__).with_name, ("simd.py", "curves.py", "matrices.py", "rounding.py", "instructions.py"))
    sources = [kernel, *sorted(kernel.parent.glob("*_job.py")), *shared]
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def compile_c_function(function: Callable[..., Any], signature: object, name: str) -> Any:
    """Return Numba's C callback for `function`. It must be kept alive while its address is used."""
    import numba
    from numba.core import event
    from numba.core.caching import FunctionCache

    class Announcer(event.Listener):
        """A listener that tells the user of a compile. A kernel from Numba's cache raises no event."""

        is_said = False

        def on_start(self, _: object) -> None:
            if not self.is_said:
                self.is_said = True
                notices.say(f"building the CPU's {name} kernel, once.")

        def on_end(self, _: object) -> None:
            pass

    def build(cache: bool) -> Any:
        with event.install_listener("numba:run_pass", Announcer()):
            return numba.cfunc(signature, cache=cache, error_model="numpy")(function)

    def build_with_cache() -> Any:
        """Build through Numba's cache.

        Numba would run damaged machine code, so each of its files gets a checksum beside it.
        """
        folder, pattern = Path(FunctionCache(function).cache_path), f"*.{function.__qualname__}-*.nbc"
        for file in folder.glob(pattern):
            if not _checksum_of(file).exists():
                file.unlink()
        compiled = build(cache=True)
        for file in () if compiled.cache_hits else folder.glob(pattern):
            _checksum_of(file).touch()
        return compiled

    try:
        return build_with_cache()
    except Exception:  # a damaged index: start it afresh
        try:
            FunctionCache(function).flush()
            return build_with_cache()
        except Exception:  # no folder to write to
            return build(cache=False)


def _checksum_of(file: Path) -> Path:
    """Return the path of an empty file whose name is this file's checksum."""
    return file.with_name(f"{hashlib.sha256(file.read_bytes()).hexdigest()[:32]}.checksum")
