"""Resize Pillow pictures with the FIR filters, a strip at a time."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from .. import checks
from . import FILTERS, Resizer, both_ways, check_size, is_down_first, resizer

STRIP_ELEMENTS = {"cpu": 1 << 21, "other": 1 << 24}  # a CPU's cache should hold a strip; a GPU wants fewer launches
_KEPT_MODES = ("L", "LA", "RGB", "RGBA", "I;16", "I", "F")


@torch.no_grad()
def resize(
    image: Image.Image, size: tuple[int, int], filter_name: str, device: torch.device, *, wraps: bool = False
) -> Image.Image:
    """Return the picture at the new size. Palette and other unusual modes come back as grey, RGB or RGBA."""
    checks.choice("filter", filter_name, tuple(FILTERS))
    if min(*size, *image.size) < 1:
        raise ValueError(f"size must be at least one pixel each way, not {image.size} to {size}")
    check_size("size", *size)
    mode = _working_mode(image)
    across, down = (resizer(old, new, filter_name, wraps=wraps) for old, new in zip(image.size, size, strict=True))
    result = Image.new(mode, size, None)
    result.info = {key: value for key, value in image.info.items() if key != "transparency"}

    between = image.width if is_down_first(across, down) else max(image.width, size[0])
    row_elements = max(size[0], between * (image.height // size[1]), image.width) * Image.getmodebands(mode)
    rows = max(1, STRIP_ELEMENTS.get(device.type, STRIP_ELEMENTS["other"]) // row_elements)
    finished = Image.new(mode, (0, 0))
    for top in range(0, size[1], rows):
        outputs = range(top, min(top + rows, size[1]))
        pixels = _rows(image, down.inputs(outputs), mode)
        x = torch.from_numpy(np.atleast_3d(pixels).astype(np.float32)).to(device)
        y = _resize_strip(x.permute(2, 0, 1)[None], mode, across, down, outputs)[0].permute(1, 2, 0)
        if finished.height != len(outputs):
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
    return image.mode if image.mode in _KEPT_MODES else {"1": "L", "La": "LA"}.get(image.mode, "RGB")


def _rows(image: Image.Image, rows: range, mode: str) -> np.ndarray:
    """Return these rows of the picture, which repeats past its edges."""
    tops = range(rows.start - rows.start % image.height, rows.stop, image.height)
    parts = [image.crop((0, max(rows.start - top, 0), image.width, min(rows.stop - top, image.height))) for top in tops]
    return np.concatenate([np.asarray(part if part.mode == mode else _converted(part, mode)) for part in parts])


def _converted(strip: Image.Image, mode: str) -> Image.Image | np.ndarray:
    return np.array(strip).astype("<u2") if mode == "I;16" else strip.convert(mode)  # Pillow would clip 16 bits to 8


def _resize_strip(h: Tensor, mode: str, across: Resizer, down: Resizer, outputs: range) -> Tensor:
    """Resize a strip of pixel values. The results are rounded unless the mode is F."""
    if mode in ("L", "RGB"):  # the usual case, with the fewest passes over the large result
        if is_down_first(across, down):
            return both_ways(h, across, down, outputs).clamp_(0, 255).round_().to(torch.uint8)
        # Pillow also clips between its passes. The half level passes through the filter, and makes truncating round.
        h = down.apply(across.apply(h, 3).clamp_(0, 255).add_(0.5), 2, outputs)
        return h.to(torch.int16).clamp_(0, 255).to(torch.uint8)
    has_alpha = mode.endswith("A")
    if has_alpha:  # weighted by its alpha, a hidden colour cannot bleed into its neighbours
        hidden = h[:, :-1].clone()
        h[:, :-1] *= h[:, -1:]
        h = torch.cat([h, hidden], 1)
    h = both_ways(h, across, down, outputs)
    if has_alpha:  # what stays invisible keeps its colour, which shows once the host drops the alpha for a JPEG
        colours, alpha, hidden = h.split([hidden.shape[1], 1, hidden.shape[1]], 1)
        h = torch.cat([torch.where(alpha > 0.5, colours / alpha, hidden), alpha], 1)
        return h.clamp_(0, 255).round_().to(torch.uint8)
    return h if mode == "F" else h.round_().clamp_(0, 65535) if mode == "I;16" else h.round_()
