"""What the runner needs from ComfyUI: a progress bar that obeys Interrupt, and a count of the memory it can evict."""

import torch
from comfy import model_management, utils

from .protocols import Patcher

_STEPS = 100


class Progress:
    """The progress bar of the running node, which never falls, even when a part of the work starts again."""

    def __init__(self) -> None:
        self._bar = utils.ProgressBar(_STEPS)

    def __call__(self, done: float) -> None:
        model_management.throw_exception_if_processing_interrupted()
        if int(done * _STEPS) > self._bar.current:
            self._bar.update_absolute(int(done * _STEPS))


def reclaimable(patcher: Patcher, device: torch.device) -> float:
    """Return the bytes of weights that dynamic VRAM holds outside torch, and evicts as soon as torch needs the room."""
    if device.type == "cpu":
        return 0
    return max(0, patcher.get_free_memory(device) - model_management.get_free_memory(device))
