"""Decide on which devices convolutions and norms gain from the channels-last layout."""

import torch

from ..runtime.cuda import cards
from .group_norm import GROUP_NORM


def pays_on(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether channels-last is faster on this device.

    A GPU needs tensor cores, half precision and our group norm, since torch's group norm copies to NCHW and back.
    """
    if device.type != "cuda":
        return device.type == "cpu"
    return (
        dtype.itemsize <= 2 and not GROUP_NORM.obstacle(device, torch.float16) and cards.find(device).has_tensor_cores
    )
