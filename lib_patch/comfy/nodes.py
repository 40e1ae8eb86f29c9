"""The node that a workflow sees."""

from typing import Any

from server import PromptServer

from . import vae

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
        def show(text: str) -> None:
            if node is not None:
                PromptServer.instance.send_progress_text(text, node)

        return (vae.with_runner(inputs["vae"], _CHOICES[strips], show),)


NODE_CLASS_MAPPINGS = {"FastNormVAE": FastNormVae}
NODE_DISPLAY_NAME_MAPPINGS = {"FastNormVAE": "FastNorm VAE"}
