"""The nodes that a workflow sees."""

import functools
from typing import Any

from server import PromptServer

from . import upscaler, vae

_CHOICES = {"auto": None, "on": True, "off": False}


class FastNormVae:
    CATEGORY, FUNCTION, RETURN_TYPES = "latent", "patch", ("VAE",)
    DESCRIPTION = "Gives the same pictures in less memory, and in fp16 with no black pictures."

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        hint = "Strips give the same picture in less memory. auto takes them when memory is short."
        return {
            "required": {"vae": ("VAE",), "strips": ([*_CHOICES], {"default": "auto", "tooltip": hint})},
            "hidden": {"node": "UNIQUE_ID"},
        }

    def patch(self, strips: str, node: Any = None, **inputs: Any) -> tuple[Any]:
        return (vae.with_runner(inputs["vae"], _CHOICES[strips], functools.partial(_show, node)),)


class FastNormUpscale:
    CATEGORY, FUNCTION, RETURN_TYPES = "image/upscaling", "upscale", ("IMAGE",)
    DESCRIPTION = "Upscales the whole picture with no tiles, and so with no seams, in little memory."

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        seamless = "BOOLEAN", {"default": False, "tooltip": "For a texture that tiles: it still does afterwards."}
        return {
            "required": {"upscale_model": ("UPSCALE_MODEL",), "image": ("IMAGE",), "seamless": seamless},
            "hidden": {"node": "UNIQUE_ID"},
        }

    def upscale(self, upscale_model: Any, image: Any, seamless: bool, node: Any = None) -> tuple[Any]:
        return (upscaler.upscale(upscale_model, image, seamless, functools.partial(_show, node)),)


def _show(node: Any, text: str) -> None:
    if node is not None:
        PromptServer.instance.send_progress_text(text, node)


NODE_CLASS_MAPPINGS = {"FastNormVAE": FastNormVae, "FastNormUpscale": FastNormUpscale}
NODE_DISPLAY_NAME_MAPPINGS = {"FastNormVAE": "FastNorm VAE", "FastNormUpscale": "FastNorm Upscale"}
