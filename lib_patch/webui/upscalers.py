"""Offer FastNorm's FIR filters as upscalers for Extras, hires fix and img2img.

The host finds them by their base class.
"""

from collections.abc import Sequence

from modules import devices
from modules.upscaler import Upscaler, UpscalerData
from PIL import Image

from ..ops.resample import pictures
from .extension import SESSION
from .upscaling.context import Upscale
from .upscaling.textures import exact_size

_FILTERS = {"FIR Lanczos": "lanczos3", "FIR Mitchell": "mitchell", "FIR Kaiser": "kaiser"}


class UpscalerFIR(Upscaler):
    name = "FIR"

    def __init__(self, dirname: str | None = None) -> None:
        super().__init__(False)
        self.scalers = [UpscalerData(name, filter_name, self) for name, filter_name in _FILTERS.items()]

    def upscale(self, img: Image.Image, scale: float, selected_model: str | None = None) -> Image.Image:
        """Resize straight to the final size, where the host's own `upscale` would finish with Pillow.

        That size is a multiple of 8, except in Extras.
        """
        self.scale = scale
        if SESSION.upscaling.contexts.current().has_exact_size:
            return _resize(img, exact_size(img, scale), selected_model)
        return _resize(img, [side * scale // 8 * 8 or side * scale for side in img.size], selected_model)

    def do_upscale(self, img: Image.Image, selected_model: str | None = None) -> Image.Image:
        return _resize(img, [side * self.scale for side in img.size], selected_model)

    def load_model(self, path: str) -> None:
        """Do nothing, as a filter has no model."""


def _resize(image: Image.Image, sides: Sequence[float], filter_name: str | None) -> Image.Image:
    width, height = (max(1, int(side)) for side in sides)
    chosen = filter_name or "lanczos3"  # SD.Next gives the upscaler's name
    context = SESSION.upscaling.contexts.current()
    result = pictures.resize(image, (width, height), _FILTERS.get(chosen, chosen), devices.device, wraps=context.wraps)
    return context.add(Upscale(wraps=context.wraps), result)
