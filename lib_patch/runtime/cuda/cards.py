"""Identify the card behind a "cuda" device, which may be another maker's than NVIDIA."""

import math
import re
from dataclasses import dataclass

import torch

from . import driver, nvml
from .errors import CudaError


@dataclass(frozen=True)
class Card:
    index: int
    name: str
    arch: int
    """The compute capability, as in sm_86."""

    @property
    def has_tensor_cores(self) -> bool:
        """Return whether the card has tensor cores.

        The GTX 16 series and its twins are sm_75, like the RTX 20s, but have none.
        """
        return self.arch >= 70 and not re.search(r"GTX 16|MX ?[45]\d0|\bT([4-6]\d0|1[02]00|2000)\b", self.name)


def index_of(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index


def find(device: torch.device) -> Card:
    """Return the device's card. Raise CudaError for another maker's card that goes by the name "cuda"."""
    if torch.version.hip:
        raise CudaError("ROCm cannot run NVIDIA's kernels")
    index = index_of(device)
    properties = torch.cuda.get_device_properties(index)
    if re.search("ZLUDA|AMD|Radeon|Intel", properties.name):
        raise CudaError(f"{properties.name} is not an NVIDIA card")
    return Card(index, properties.name, 10 * properties.major + properties.minor)


def nvidia(device: torch.device) -> Card | None:
    """Return the device's card, or None if the device is not an NVIDIA card."""
    try:
        return find(device) if device.type == "cuda" else None
    except CudaError:
        return None


def free_by_nvml(device: torch.device) -> float:
    """Return the bytes that all programs together have left free on the card, or infinity if NVML cannot tell."""
    try:
        return nvml.free_memory(lambda: driver.bus_id(find(device).index))
    except CudaError:
        return math.inf
