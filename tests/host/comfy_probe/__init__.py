"""A custom node for the tests, which prepares a VAE as ComfyUI may, and leaves only so much of the solid card free."""

import functools
import sys

import torch
from comfy import model_management


class Probe:
    CATEGORY, FUNCTION, RETURN_TYPES = "testing", "run", ("VAE",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"vae": ("VAE",), "weights": ("STRING",), "megabytes": ("FLOAT",)}}

    @classmethod
    def IS_CHANGED(cls, **_):
        return torch.nan

    def run(self, vae, weights, megabytes):
        model_management.unload_all_models()
        if weights:
            model_management.load_models_gpu([vae.patcher], force_full_load=True)
        for layer in vae.first_stage_model.modules() if weights else ():
            if isinstance(layer, torch.nn.Conv2d):
                layer.comfy_cast_weights = True
                layer.weight_function = [functools.partial(torch.mul, other=1.1)] * (weights == "patched")
                place = {"offloaded": "cpu", "FP8": torch.float8_e4m3fn}.get(weights, layer.weight.device)
                layer.weight.data = layer.weight.data.to(place)
        if solid := sys.modules.get("support.solid"):
            solid.card.cap.value = solid.card.used.value + int((megabytes or 8000) * 1e6)
        return (vae,)


NODE_CLASS_MAPPINGS = {"Probe": Probe}
