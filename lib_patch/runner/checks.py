"""Say why a model may not run from a record on a device, whatever its input is."""

import torch
from torch import nn

from ..runtime import torch_compat
from ..runtime.cuda import self_check

CHECK, WIDE_CHECK, STREAM_CHECK = "vae", "vae in float32", "parking"
"""The runner's parts of the self-check. The second runs only on a card that fails the first, as a GTX 16 may."""


def obstacle(model: nn.Module, device: torch.device, dtype: torch.dtype) -> str | None:
    """Return the reason, in words that can follow "as", or None if there is none."""
    if any(map(torch_compat.is_compiled, model.modules())):
        return "some of its layers are compiled"
    reason = self_check.obstacle(device, CHECK)
    return self_check.obstacle(device, WIDE_CHECK) if reason and dtype is torch.float32 else reason


def may_stream(device: torch.device) -> bool:
    """Return whether parking may use pinned RAM and a second stream on this device."""
    return not self_check.obstacle(device, STREAM_CHECK)
