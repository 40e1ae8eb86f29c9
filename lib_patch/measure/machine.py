"""Find the names and versions of this machine's hardware and libraries, for reports."""

from importlib import metadata
from typing import Any

import torch

from ..runtime.cpu.identity import cpu_name
from ..runtime.cuda import cards, driver, nvrtc


def version_of(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def describe(device: torch.device) -> dict[str, Any]:
    """Return the facts that a timing on `device` depends on."""
    facts = {"cpu": cpu_name(), "threads": torch.get_num_threads(), "torch": str(torch.__version__)}
    if device.type == "cpu":
        return facts | {"numba": version_of("numba")}
    return {"card": cards.find(device).name, "driver": driver.version(), "compiler": str(nvrtc.load())} | facts
