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

    Its source module imports Numba, and has a ctypes structure `Job` and a function `worker_for(kind)`, which
    returns the function that each thread runs. The `kind` stands for the dtype, and the closure makes it a constant in
    the compiled code. One wrapper here for all kernels would do that too, but takes Numba a fifth longer to compile.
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
                    self.compiled[dtype] = self._compile(ALL_KINDS[dtype])
                except Exception as error:
                    self.failures[dtype] = f"the Numba kernel is unavailable ({notices.one_line(error)})"
        return self.failures.get(dtype)

    def _compile(self, kind: int) -> Any:
        source: Any = importlib.import_module(self._module)
        worker = source.worker_for(kind)
        worker.__qualname__ = f"{self._name}_{kind}"  # which names its files in Numba's cache
        digest = _source_digest(Path(source.__file__))
        return compile_c_function(worker, _signature(source.Job), name=self._name, digest=digest)

    def launch(self, dtype: torch.dtype, job: ctypes.Structure, workers: int) -> None:
        """Run a job whose two `counters` count the threads that have started and the tasks that they have taken."""
        counters = (ctypes.c_int64 * 2)()
        job.counters = ctypes.addressof(counters)
        threads.run(self.compiled[dtype].address, ctypes.addressof(job), workers)


def _signature(job: type[ctypes.Structure]) -> object:
    """Return Numba's signature of `void worker(Job *job)`. Numba passes a record by its address."""
    import numba
    import numpy as np

    return numba.types.void(numba.from_dtype(np.dtype(job)))


@functools.cache
def _require_room() -> None:
    """Raise if Numba has no room to start.

    Its first use maps some 400 MB, with LLVM and SciPy's OpenBLAS, which abort or hang where that fails.
    """
    if (room := shortage.room(torch.device("cpu"))).most < 6e8:
        raise notices.Explained(f"{room.limit} has only {room.most / 1e6:.0f} MB free")


def _source_digest(kernel: Path) -> bytes:
    """Return a hash of every source that the kernel is built from, so that an update never runs a stale cache."""
    shared = map(Path(__file__).with_name, ("simd.py", "curves.py", "matrices.py", "rounding.py", "instructions.py"))
    sources = [kernel, *sorted(kernel.parent.glob("*_job.py")), *shared]
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).digest()


def compile_c_function(function: Callable[..., Any], signature: object, *, name: str, digest: bytes) -> Any:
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

        Numba would run damaged machine code, and watches only one of its source files. So each of its files gets a
        checksum beside it, which also covers the `digest` of all the sources.
        """
        folder, pattern = Path(FunctionCache(function).cache_path), f"*.{function.__qualname__}-*.nbc"
        for file in folder.glob(pattern):
            if not _checksum_of(file, digest).exists():
                file.unlink()
        compiled = build(cache=True)
        for file in () if compiled.cache_hits else folder.glob(pattern):
            _checksum_of(file, digest).touch()
        return compiled

    try:
        return build_with_cache()
    except Exception:  # a damaged index: start it afresh
        try:
            FunctionCache(function).flush()
            return build_with_cache()
        except Exception:  # no folder to write to
            return build(cache=False)


def _checksum_of(file: Path, digest: bytes) -> Path:
    """Return the path of an empty file whose name is the checksum of this file and of its sources' digest."""
    return file.with_name(f"{hashlib.sha256(digest + file.read_bytes()).hexdigest()[:32]}.checksum")
