"""Find how much memory a device has left, and whether an error means that the memory has run out."""

import contextlib
import math
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from .cuda import cards

_FULL = re.compile(
    "out.?of.?(device.|host.)?memory|(can't|cannot|could not) allocate|not enough (GPU video )?memory"
    "|alloc(ation)?.?failed|bad.alloc|OUT_OF_RESOURCES|invalid buffer size|allocation is larger than 4GB",
    re.I,
)
_MAYBE_FULL = re.compile("unable to find an engine|CUBLAS_STATUS_NOT_INITIALIZED|could not create a primitive", re.I)
"""cuDNN, cuBLAS and oneDNN say these when they have no room for a workspace, but also for other reasons."""
SYSTEM = Path("/")
_CGROUPS = {  # by a line's controller in /proc/self/cgroup: the mount, the limit, the use, and the files' cache in it
    "": ("", "memory.max", "memory.current", "(?:in)?active_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file"),
}


class Room(NamedTuple):
    """The memory that a device has left."""

    free: float
    """The bytes that can be had at full speed, or infinity for a device that cannot tell."""
    most: float
    """The bytes that can be had at all, as by swapping.

    Unpatched code might get these, so we refuse no run that fits.
    """
    limit: str
    """The name of what sets `most`, for a message such as "the RAM has only 300 MB free"."""


def room(device: torch.device) -> Room:
    if device.type == "cpu":
        rooms = [*_in_ram()]
        return min(rooms, key=lambda each: each.most)._replace(free=min(each.free for each in rooms))
    if device.type == "cuda":
        return _on_cuda(torch.device("cuda", cards.index_of(device)))
    free = math.inf
    with contextlib.suppress(AttributeError, RuntimeError):  # older versions and drivers lack these
        if device.type == "xpu":
            free = torch.xpu.mem_get_info(device)[0] + _cached(torch.xpu.memory_stats(device))
        elif device.type == "mps":  # whose memory is the RAM
            taken, in_tensors = torch.mps.driver_allocated_memory(), torch.mps.current_allocated_memory()
            free = psutil.virtual_memory().available + taken - in_tensors
            free = min(free, torch.mps.recommended_max_memory() - in_tensors)
    return Room(free, math.inf, "the card")


def _on_cuda(device: torch.device) -> Room:
    statistics, (free, total) = torch.cuda.memory_stats(device), torch.cuda.mem_get_info(device.index)
    cached, limit, by_nvml = _cached(statistics), "the card", math.inf
    most = free + statistics.get("reserved_bytes.all.current", 0) - statistics.get("allocated_bytes.all.current", 0)
    if _spills():
        most, by_nvml = most + psutil.virtual_memory().available, cards.free_by_nvml(device)
    share = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1)(device.index)  # since torch 2.6
    if share < 1 and (allowed := share * total - statistics.get("allocated_bytes.all.current", 0)) < most:
        most, limit = allowed, "this program's share of the card"
    return Room(min(min(free, by_nvml) + cached, most), most, limit)


def _spills() -> bool:
    """Return whether a full card spills into RAM, as on Windows and WSL. There CUDA may not count the memory of other
    programs.
    """
    return sys.platform == "win32" or (SYSTEM / "dev/dxg").exists()


def _cached(statistics: Mapping[str, int]) -> int:
    """Return the cached bytes that torch can give back.

    Gaps between tensors do not count, as a large tensor does not fit them.
    """
    kinds = ("reserved", "allocated", "inactive_split")
    reserved, allocated, gaps = (statistics.get(f"{kind}_bytes.all.current", 0) for kind in kinds)
    return reserved - allocated - gaps


def _in_ram() -> Iterator[Room]:
    ram = psutil.virtual_memory()
    swap = psutil.swap_memory().free if sys.platform == "linux" else ram.total  # other systems add swap as they need
    yield Room(ram.available, ram.available + swap, "the RAM")
    if sys.platform == "linux":
        process = psutil.Process()
        if (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            free = max(limit - process.memory_info().vms, 0)
            yield Room(free, free, f"the address-space limit of {limit / 1e6:.0f} MB")
        for limit, free in _cgroups():
            yield Room(free, free + swap, f"the container's limit of {limit / 1e6:.0f} MB")


def _cgroups() -> Iterator[tuple[int, int]]:
    """Return the limit and the free bytes of our cgroup, and of each one above it."""
    with contextlib.suppress(OSError):
        for controller, path in re.findall(r"^\d+:(|memory):/(.*)", (SYSTEM / "proc/self/cgroup").read_text(), re.M):
            mount, *names, cache = _CGROUPS[controller]
            for folder in (SYSTEM / "sys/fs/cgroup" / mount / each for each in (path, *Path(path).parents)):
                with contextlib.suppress(OSError, ValueError):  # it is outside the container, or its limit is "max"
                    limit, used = (int((folder / name).read_text()) for name in names)
                    in_files = re.findall(rf"^{cache} (\d+)", (folder / "memory.stat").read_text(), re.M)
                    yield limit, max(limit - used + sum(map(int, in_files)), 0)


class Ceiling:
    """A guard that keeps torch from reserving more than is free.

    Torch's cache can grow to twice the tensors' size, and then spill into RAM.
    """

    def __init__(self, device: torch.device, free: float) -> None:
        self._library: Any = getattr(torch, device.type) if device.type in ("cuda", "xpu") else None
        self._device, self._slack, self._most = device, math.inf, math.inf
        if self._library and free < math.inf:
            statistics = self._library.memory_stats(device)
            self._slack = free - _cached(statistics)
            self._most = statistics.get("reserved_bytes.all.current", 0) + self._slack

    def make_room(self, size: int) -> None:
        """Empty torch's cache if `size` more bytes would pass the ceiling.

        Asking torch is slow, so it is asked only when the sizes announced since the last time could have filled the
        card.
        """
        if size > self._slack:
            self._slack = self._most - self._library.memory_reserved(self._device)
            if size > self._slack:
                self._library.empty_cache()
                self._slack = self._most - self._library.memory_reserved(self._device)
        self._slack -= size


def has_run_out(error: Exception, *, surely: bool = False) -> bool:
    """Return whether the error can mean a lack of memory.

    With `surely`, errors that have other causes too do not count.
    """
    is_sure = isinstance(error, MemoryError | torch.cuda.OutOfMemoryError) or _FULL.search(str(error))
    return bool(is_sure or (not surely and _MAYBE_FULL.search(str(error))))
