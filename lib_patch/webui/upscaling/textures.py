"""Resize textures, which are pictures that tile and whose opposite edges are therefore neighbours."""

import math
from typing import Any

import numpy as np
from PIL import Image


class Texture(Image.Image):
    """A picture that tiles. The host fits an upscaler's result to its size with `resize`, so that must wrap too."""

    @staticmethod
    def of(image: Image.Image) -> Image.Image:
        image.__class__ = Texture
        return image

    def resize(self, size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None) -> Image.Image:
        if box or min(size) < 1 or self.mode not in ("L", "RGB", "RGBA"):
            return super().resize(size, resample, box, reducing_gap)
        margin = math.ceil(3 * max(1, self.width / size[0], self.height / size[1]))  # Lanczos reaches furthest
        box = (margin, margin, margin + self.width, margin + self.height)
        return Texture.of(with_margin(self, margin).resize(size, resample, box))


def with_margin(image: Image.Image, margin: int) -> Image.Image:
    """Return the picture with so many pixels from the opposite edge added on each side."""
    pixels = np.asarray(image)
    return Image.fromarray(np.pad(pixels, [(margin, margin), (margin, margin), (0, 0)][: pixels.ndim], "wrap"))


def exact_size(image: Image.Image, scale: float) -> tuple[int, int]:
    """Return the size that Extras asks for, which the host's own upscalers round down to a multiple of 8."""
    width, height = (max(1, int(side * scale + 1e-6)) for side in image.size)  # 392 * (512 / 392) is just under 512
    return width, height
