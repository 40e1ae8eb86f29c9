"""An upscale with no tiles, or where that cannot be had, ComfyUI's own."""

from collections.abc import Callable
from typing import Any

import torch
from comfy import model_management
from comfy_extras.nodes_upscale_model import ImageUpscaleWithModel
from torch import Tensor

from .. import runner
from .progress import bar

_ROOM = 1e9
"""Other models are unloaded until so much is free. With less, the strips get thin."""


def upscale(upscaler: Any, pictures: Tensor, wraps: bool, show: Callable[[str], None]) -> Tensor:
    """ComfyUI's pictures have their channels last."""
    device = model_management.get_torch_device()
    model_management.free_memory(model_management.module_size(upscaler.model) + _ROOM, device)
    try:
        x = pictures.movedim(-1, 1).to(device, torch.float32)
        y = runner.upscale(upscaler.to(device).model, upscaler, x, wraps=wraps, progress=bar())
    except (runner.Refusal, torch.cuda.OutOfMemoryError) as error:
        show(f"In ComfyUI's tiles, as {error}" if type(error) is runner.Refusal else "In ComfyUI's tiles, to fit")
    else:
        show(f"{y.shape[3]} x {y.shape[2]}, with no tiles")
        return y.movedim(1, -1)
    finally:
        upscaler.to("cpu")
    return ImageUpscaleWithModel().upscale(upscaler, pictures)[0]
