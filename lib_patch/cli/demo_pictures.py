"""Load and lay out the demo's pictures, which are (1, 3, H, W) tensors in [-1, 1]."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from skimage import data
from torch import Tensor

_CAPTION_HEIGHT = 20


def load(file: Path | None, size: int) -> Tensor:
    """Return a centred square of the file, or of scikit-image's public-domain NASA portrait of Eileen Collins."""
    if file is None:
        image = Image.fromarray(data.astronaut())
    else:
        with Image.open(file) as opened:
            image = ImageOps.exif_transpose(opened)
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    square = ImageOps.fit(on_white.convert("RGB"), (size, size), Image.Resampling.LANCZOS)
    return torch.from_numpy(np.array(square)).permute(2, 0, 1)[None].contiguous() / 127.5 - 1


def side_by_side(panels: dict[str, Tensor]) -> Image.Image:
    """Lay equal pictures out in a row, each under its caption. A NaN is black, as in the WebUI."""
    row = torch.cat(list(panels.values()), dim=3)[0].permute(1, 2, 0)
    pixels = ((row.nan_to_num(-1).clamp(-1, 1) + 1) * 127.5).round().byte().numpy()
    sheet = ImageOps.expand(Image.fromarray(pixels), (0, _CAPTION_HEIGHT, 0, 0), "white")
    for index, caption in enumerate(panels):
        ImageDraw.Draw(sheet).text((index * sheet.width // len(panels) + 4, 4), caption, "black")
    return sheet
