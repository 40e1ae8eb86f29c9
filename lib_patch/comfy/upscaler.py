"""Run an upscaling model in ComfyUI with no tiles, or in ComfyUI's own tiles where that is not possible.

As everywhere in ComfyUI, a batch of pictures has the shape (count, height, width, channels).
"""

import contextlib
import functools
from collections.abc import Iterator

import torch
from comfy import model_management
from comfy_extras.nodes_upscale_model import ImageUpscaleWithModel
from torch import Tensor
from torch.nn import functional

from .. import runner
from ..runtime import shortage
from . import host
from .lines import Line
from .protocols import Patcher, Upscaler

_ROOM = 1e9
"""Other models are unloaded until this many bytes are free. With less, the strips get thin."""
_MARGIN = 32
"""A texture that must go through tiles first gets this many pixels from the opposite edge on each side."""
_stock_upscale = ImageUpscaleWithModel.execute  # as it is before the switch replaces it


def upscale(upscaler: Upscaler, pictures: Tensor, *, wraps: bool, show: Line) -> Tensor:
    """Return the pictures through spandrel's `upscaler`, in the form that ComfyUI's own node gives them."""
    with show.noting_errors("Last upscale"):
        y, way = _upscale(upscaler, pictures, wraps=wraps)
    show(f"{y.shape[2]} x {y.shape[1]}, {way}")
    return y.to(model_management.intermediate_device(), model_management.intermediate_dtype())


def _upscale(upscaler: Upscaler, pictures: Tensor, *, wraps: bool) -> tuple[Tensor, str]:
    """Return the result, and words for the way that it took."""
    count, height, width, channels = pictures.shape
    if (channels, upscaler.input_channels) == (4, 3):
        y, way = _upscale(upscaler, pictures[..., :3], wraps=wraps)
        alpha = _enlarged(pictures[..., 3:].to(y), upscaler.scale, wraps=wraps)
        return torch.cat([y, alpha], -1), f"{way}. The model takes 3 channels, so the 4th, alpha, was only resized"
    if channels != upscaler.input_channels:
        raise ValueError(f"The model takes pictures with {upscaler.input_channels} channels, but got {channels}")
    if not count:
        return pictures.new_empty(0, height * upscaler.scale, width * upscaler.scale, 3), "an empty batch"
    try:
        return _without_tiles(upscaler, pictures, wraps=wraps), "with no tiles" + ", seamless" * wraps
    except runner.Refusal as refusal:
        reason = str(refusal)
    except (RuntimeError, MemoryError) as error:
        if not shortage.has_run_out(error):
            raise
        reason = "memory ran out"
    return _in_tiles(upscaler, pictures, wraps=wraps), f"in ComfyUI's tiles{', nearly seamless' * wraps}, as {reason}"


def _without_tiles(upscaler: Upscaler, pictures: Tensor, *, wraps: bool) -> Tensor:
    patcher = getattr(upscaler, "patcher", None)
    with _loaded(upscaler, patcher) as device:
        x = pictures.movedim(-1, 1).to(device, torch.float32)
        reclaimable = patcher and functools.partial(host.reclaimable, patcher)
        y = runner.upscale(upscaler.model, upscaler, x, wraps=wraps, progress=host.Progress(), reclaimable=reclaimable)
    return (y.repeat(1, 3, 1, 1) if y.shape[1] == 1 else y).movedim(1, -1)


@contextlib.contextmanager
def _loaded(upscaler: Upscaler, patcher: Patcher | None) -> Iterator[torch.device]:
    """Load the upscaler and yield its device. In newer versions it has a patcher, which alone may move the weights."""
    if patcher is not None:
        model_management.load_models_gpu([patcher], memory_required=_ROOM, force_full_load=True)
        yield patcher.load_device
        return
    device = model_management.get_torch_device()
    model_management.free_memory(model_management.module_size(upscaler.model) + _ROOM, device)
    try:
        upscaler.to(device)
        yield device
    finally:
        upscaler.to("cpu")


def _in_tiles(upscaler: Upscaler, pictures: Tensor, *, wraps: bool) -> Tensor:
    """Upscale with ComfyUI's own node. The model gets a copy, as some models edit the input that ComfyUI has cached."""
    margin = _MARGIN * wraps
    return _without_margin(_stock_upscale(upscaler, _with_margin(pictures, margin))[0], margin * upscaler.scale)


def _enlarged(pictures: Tensor, scale: int, *, wraps: bool) -> Tensor:
    margin = int(wraps)
    x = _with_margin(pictures, margin).movedim(-1, 1)
    y = functional.interpolate(x, scale_factor=scale, mode="bilinear")
    return _without_margin(y.movedim(1, -1), margin * scale)


def _with_margin(pictures: Tensor, margin: int) -> Tensor:
    """Return a copy that goes on beyond each edge as a repeated texture does."""
    rows, columns = (torch.arange(-margin, size + margin) % size for size in pictures.shape[1:3])
    return pictures[:, rows[:, None], columns]


def _without_margin(pictures: Tensor, margin: int) -> Tensor:
    return pictures[:, margin:-margin, margin:-margin] if margin else pictures
