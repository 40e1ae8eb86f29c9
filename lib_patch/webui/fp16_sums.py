"""Let cuBLAS sum in half precision during the UNet's call. Torch's flag for that holds for the whole process."""

import torch
from torch import nn

from ..runtime.cuda import cards
from ..runtime.undo import UndoLog

TOPIC = "fp16 sums"
_FLAG = "allow_fp16_accumulation"


def obstacle(device: torch.device) -> str | None:
    """Return why the device cannot sum in half precision, or None if it can."""
    card = cards.nvidia(device)
    if card is None or not card.has_tensor_cores:
        return "they need an NVIDIA card with tensor cores"
    return None if hasattr(torch.backends.cuda.matmul, _FLAG) else "they need torch 2.7 or later"


def turn_on(unet: nn.Module, log: UndoLog) -> None:
    """Set torch's flag for the length of each call of the UNet, until the log is undone."""
    during_a_call = UndoLog()

    def enter(*_: object) -> None:
        before = getattr(torch.backends.cuda.matmul, _FLAG)
        during_a_call.record(lambda: setattr(torch.backends.cuda.matmul, _FLAG, before))
        setattr(torch.backends.cuda.matmul, _FLAG, True)

    log.record(during_a_call.undo)  # Ctrl+C skips even the hook that is always called
    log.record(unet.register_forward_pre_hook(enter).remove)
    log.record(unet.register_forward_hook(lambda *_: during_a_call.undo(), prepend=True, always_call=True).remove)
