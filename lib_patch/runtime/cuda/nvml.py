"""Ask NVIDIA's management library, NVML, what CUDA cannot tell. install.py imports this, so it must not import torch.

The package `pynvml` is missing under `--skip-install`, so each question has an answer for when NVML cannot be asked.
"""

import math
import os
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

T = TypeVar("T")


def driver_release() -> str:
    """Return the driver's release, such as "551.23"."""
    return _ask(lambda nvml: os.fsdecode(nvml.nvmlSystemGetDriverVersion()), "unknown")  # bytes, in an old pynvml


def free_memory(bus_id: Callable[[], bytes]) -> float:
    """Return the bytes that all programs together have left free on the card whose address `bus_id` gives."""
    return _ask(lambda nvml: nvml.nvmlDeviceGetMemoryInfo(nvml.nvmlDeviceGetHandleByPciBusId(bus_id())).free, math.inf)


def _ask(question: Callable[[ModuleType], T], default: T) -> T:
    try:
        import pynvml
    except ImportError:
        return default
    try:
        pynvml.nvmlInit()  # after the first time, this only raises a count
        return question(pynvml)
    except pynvml.NVMLError:
        return default
