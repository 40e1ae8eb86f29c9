"""Define FastNorm's three ComfyUI nodes. Importing this module also starts their status lines and the switch."""

from typing import Any

from torch import Tensor

from . import lines, switch, upscaler
from .lines import Line
from .model import with_wrapper
from .protocols import Patcher, Upscaler
from .vae import Choice, marked

_STRIPS = {"auto": None, "on": True, "off": False}
_HIDDEN = {"node": "UNIQUE_ID"}


class FastNormModel:
    TITLE, CATEGORY, FUNCTION, RETURN_TYPES = "FastNorm Model", "model_patches", "patch", ("MODEL",)
    DESCRIPTION = "Samples SD 1.5, SD 2 and SDXL sooner, with the same picture. Put it anywhere before the sampler."
    SEARCH_ALIASES = ("speed up", "faster", "optimize", "accelerate", "unet", "cuda graph", "cpu")

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",)}, "hidden": _HIDDEN}

    def patch(self, model: Patcher, node: str | None = None) -> tuple[Patcher]:
        return (with_wrapper(model, Line(self.TITLE, node)),)


class FastNormVae:
    TITLE, CATEGORY, FUNCTION, RETURN_TYPES = "FastNorm VAE", "latent", "patch", ("VAE",)
    DESCRIPTION = "Gives the same pictures in less memory, with no tiles, and in fp16 with no black pictures."
    SEARCH_ALIASES = ("black image", "nan", "out of memory", "low vram", "no tiles", "tiled vae", "fp16 vae")

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        hint = "Strips give the same picture in less memory. auto takes them when memory is short."
        strips = [*_STRIPS], {"default": "auto", "tooltip": hint}
        return {"required": {"vae": ("VAE",), "strips": strips}, "hidden": _HIDDEN}

    def patch(self, vae: object, strips: str, node: str | None = None) -> tuple[object]:
        return (marked(vae, Choice(show=Line(self.TITLE, node), low_memory=_STRIPS[strips])),)


class FastNormUpscale:
    TITLE, CATEGORY, FUNCTION, RETURN_TYPES = "FastNorm Upscale", "image/upscaling", "upscale", ("IMAGE",)
    DESCRIPTION = "Upscales the whole picture with no tiles, and so with no seams, in little memory."
    SEARCH_ALIASES = ("seamless", "tileable texture", "no tiles", "no seams", "esrgan", "upscaler")

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        seamless = "BOOLEAN", {"default": False, "tooltip": "For a texture that tiles: it still does afterwards."}
        required = {"upscale_model": ("UPSCALE_MODEL",), "image": ("IMAGE",), "seamless": seamless}
        return {"required": required, "hidden": _HIDDEN}

    def upscale(self, upscale_model: Upscaler, image: Tensor, seamless: bool, node: str | None = None) -> tuple[Tensor]:
        return (upscaler.upscale(upscale_model, image, wraps=seamless, show=Line(self.TITLE, node)),)


NODE_CLASS_MAPPINGS: dict[str, Any] = {
    "FastNormModel": FastNormModel,
    "FastNormVAE": FastNormVae,
    "FastNormUpscale": FastNormUpscale,
}
NODE_DISPLAY_NAME_MAPPINGS = {name: node.TITLE for name, node in NODE_CLASS_MAPPINGS.items()}

lines.start()
switch.start()
