"""How much memory a device has left, and whether an error means that it has run out."""

import re

import psutil
import torch

from .cuda import cards

_FULL = re.compile("out of memory|can't allocate memory|not enough memory|ALLOC_FAILED|unable to find an engine", re.I)


def free(device: torch.device) -> int | None:
    """On a card, with what torch has cached. None for a device that cannot tell."""
    if device.type == "cuda":
        statistics = torch.cuda.memory_stats(device)
        cached = statistics.get("reserved_bytes.all.current", 0) - statistics.get("allocated_bytes.all.current", 0)
        return torch.cuda.mem_get_info(cards.index_of(device))[0] + cached
    if device.type != "cpu":
        return None
    return psutil.virtual_memory().available


def has_run_out(error: Exception) -> bool:
    """cuDNN finds no engine when none has room for its workspace."""
    return isinstance(error, MemoryError | torch.cuda.OutOfMemoryError) or bool(_FULL.search(str(error)))
