"""Upscale with no tiles, or where that cannot be had, in ComfyUI's own. Pictures have their channels last here."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from comfy import model_management
from comfy_extras.nodes_upscale_model import ImageUpscaleWithModel
from torch import Tensor
from torch.nn import functional

from .. import runner
from ..runtime import shortage
from . import host
from .lines import Line

_ROOM = 1e9
"""Other models are unloaded until so much is free. With less, the strips get thin."""
_MARGIN = 32
"""The pixels from the opposite edge that a texture gets, if it must go through tiles."""
_stock_upscale = ImageUpscaleWithModel.execute  # as it is before the switch replaces it


def upscale(upscaler: Any, pictures: Tensor, *, wraps: bool, show: Line) -> Tensor:
    """Return the pictures through spandrel's `upscaler`, in the form that ComfyUI's own node gives them."""
    with show.noting_errors("Last upscale"):
        y, way = _upscale(upscaler, pictures, wraps)
    show(f"{y.shape[2]} x {y.shape[1]}, {way}")
    return y.to(model_management.intermediate_device(), model_management.intermediate_dtype())


def _upscale(upscaler: Any, pictures: Tensor, wraps: bool) -> tuple[Tensor, str]:
    """Return the result, and words for the way that it took."""
    count, height, width, channels = pictures.shape
    if (channels, upscaler.input_channels) == (4, 3):
        y, way = _upscale(upscaler, pictures[..., :3], wraps)
        alpha = _enlarged(pictures[..., 3:].to(y), upscaler.scale, wraps)
        return torch.cat([y, alpha], -1), f"{way}. The model takes 3 channels, so the 4th, alpha, was only resized"
    if channels != upscaler.input_channels:
        raise ValueError(f"The model takes pictures with {upscaler.input_channels} channels, but got {channels}")
    if not count:
        return pictures.new_empty(0, height * upscaler.scale, width * upscaler.scale, 3), "an empty batch"
    try:
        return _without_tiles(upscaler, pictures, wraps), "with no tiles" + ", seamless" * wraps
    except runner.Refusal as refusal:
        reason = str(refusal)
    except (RuntimeError, MemoryError) as error:
        if not shortage.has_run_out(error):
            raise
        reason = "memory ran out"
    return _in_tiles(upscaler, pictures, wraps), f"in ComfyUI's tiles{', nearly seamless' * wraps}, as {reason}"


def _without_tiles(upscaler: Any, pictures: Tensor, wraps: bool) -> Tensor:
    patcher = getattr(upscaler, "patcher", None)
    with _loaded(upscaler, patcher) as device:
        x = pictures.movedim(-1, 1).to(device, torch.float32)
        reclaimable = patcher and functools.partial(host.reclaimable, patcher)
        y = runner.upscale(upscaler.model, upscaler, x, wraps=wraps, progress=host.Progress(), reclaimable=reclaimable)
    return (y.repeat(1, 3, 1, 1) if y.shape[1] == 1 else y).movedim(1, -1)


@contextlib.contextmanager
def _loaded(upscaler: Any, patcher: Any) -> Iterator[torch.device]:
    """Newer versions give an upscaler a patcher. It remembers where the weights are, so only it may move them."""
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


def _in_tiles(upscaler: Any, pictures: Tensor, wraps: bool) -> Tensor:
    """The model gets a copy, as some edit their input, which ComfyUI's cache holds for later runs."""
    margin = _MARGIN * wraps
    return _without_margin(_stock_upscale(upscaler, _with_margin(pictures, margin))[0], margin * upscaler.scale)


def _enlarged(pictures: Tensor, scale: int, wraps: bool) -> Tensor:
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
