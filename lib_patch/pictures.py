"""Resize Pillow pictures with the FIR filters, a strip at a time."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from .ops import checks
from .ops._resample import FILTERS, Resizer, check_size, resizer

STRIP_ELEMENTS = {"cpu": 1 << 21, "other": 1 << 24}  # a CPU's cache should hold a strip; a GPU wants fewer launches
_PEAKS = {"L": 255, "LA": 255, "RGB": 255, "RGBA": 255, "I;16": 65535, "I": None, "F": None}  # the modes that we keep


@torch.no_grad()
def resize(image: Image.Image, size: tuple[int, int], filter_name: str, device: torch.device) -> Image.Image:
    """Palette and other unusual modes come back as grey, RGB or RGBA."""
    checks.choice("filter", filter_name, tuple(FILTERS))
    if min(*size, *image.size) < 1:
        raise ValueError(f"size must be at least one pixel each way, not {image.size} to {size}")
    check_size("size", *size)
    mode = _working_mode(image)
    across, down = (resizer(old, new, filter_name) for old, new in zip(image.size, size, strict=True))
    result = Image.new(mode, size, None)
    result.info = {key: value for key, value in image.info.items() if key != "transparency"}

    row_elements = max(image.width, size[0]) * Image.getmodebands(mode) * max(1, image.height // size[1])
    rows = max(16, STRIP_ELEMENTS.get(device.type, STRIP_ELEMENTS["other"]) // row_elements)
    for top in range(0, size[1], rows):
        outputs = range(top, min(top + rows, size[1]))
        inputs = down.inputs(outputs)
        strip = image.crop((0, inputs.start, image.width, inputs.stop))
        pixels = np.array(strip if strip.mode == mode else _converted(strip, mode))
        x = torch.from_numpy(np.atleast_3d(pixels).astype(np.float32)).to(device)
        y = _resize_strip(x, mode, across, down, outputs)
        if pixels.dtype == np.uint8:
            y = y.to(torch.int16).to(torch.uint8)  # on a CPU, three times as fast as in one step
        finished = Image.new(mode, (size[0], len(outputs)), None)
        finished.frombytes(y.cpu().numpy().astype(pixels.dtype, order="C", copy=False).data)
        result.paste(finished, (0, top))
    return result


def _working_mode(image: Image.Image) -> str:
    if image.mode in ("PA", "RGBa") or ("transparency" in image.info and image.mode in ("1", "L", "P", "RGB")):
        return "RGBA"
    if image.mode == "P" and image.palette and image.palette.mode == "RGBA":
        return "RGBA"
    if image.mode.startswith("I;16"):
        return "I;16"
    return image.mode if image.mode in _PEAKS else {"1": "L", "La": "LA"}.get(image.mode, "RGB")


def _converted(strip: Image.Image, mode: str) -> Image.Image | np.ndarray:
    return np.array(strip).astype("<u2") if mode == "I;16" else strip.convert(mode)  # Pillow would clip 16 bits to 8


def _resize_strip(x: Tensor, mode: str, across: Resizer, down: Resizer, outputs: range) -> Tensor:
    """From (H, W, C) levels to the same, rounded."""
    peak, has_alpha = _PEAKS[mode], mode.endswith("A")
    h = x.permute(2, 0, 1)[None]
    if has_alpha:  # weighted by its alpha, a hidden colour cannot bleed into its neighbours
        h[:, :-1] *= h[:, -1:]
    h = across.apply(h, 3)
    if peak and not has_alpha:  # as Pillow does, so that the two agree at hard edges too
        h.clamp_(0, peak)
    h = down.apply(h, 2, outputs)
    if has_alpha:
        h[:, :-1] *= torch.where(h[:, -1:] > 0.5, 1 / h[:, -1:], 0)
    if peak:
        h.clamp_(0, peak)
    return (h if mode == "F" else h.round_())[0].permute(1, 2, 0)
