"""Find the name and the maker of this machine's CPU."""

import functools
import platform
from pathlib import Path


@functools.cache
def cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), None)
    return name or platform.processor()


def is_amd() -> bool:
    """Return whether the CPU is AMD's. Linux begins its name with "AMD", and Windows ends it with "AuthenticAMD"."""
    return "AMD" in cpu_name()
