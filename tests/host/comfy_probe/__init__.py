"""A custom node for the tests, which prepares a VAE as ComfyUI may, and leaves only so much of the solid card free."""

import functools
import sys

import torch
from comfy import model_management
from server import PromptServer


def _leave(megabytes):
    if solid := sys.modules.get("support.solid"):
        solid.card.cap.value = solid.card.used.value + int((megabytes or 8000) * 1e6)


class Probe:
    CATEGORY, FUNCTION, RETURN_TYPES = "testing", "run", ("VAE",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"vae": ("VAE",), "weights": ("STRING",), "megabytes": ("FLOAT",)}}

    @classmethod
    def IS_CHANGED(cls, **_):
        return torch.nan

    def run(self, vae, weights, megabytes):
        _leave(0)
        model_management.unload_all_models()
        if weights:
            model_management.load_models_gpu([vae.patcher], force_full_load=True)
        for layer in vae.first_stage_model.modules() if weights else ():
            if isinstance(layer, torch.nn.Conv2d | torch.nn.Conv3d):
                layer.comfy_cast_weights = True
                layer.weight_function = [functools.partial(torch.mul, other=1.1)] * (weights == "patched")
                place = {"offloaded": "cpu", "FP8": torch.float8_e4m3fn}.get(weights, layer.weight.device)
                layer.weight.data = layer.weight.data.to(place)
        _leave(megabytes)
        return (vae,)


class Video:
    CATEGORY, FUNCTION, RETURN_TYPES = "testing", "run", ("IMAGE",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"picture": ("IMAGE",), "frames": ("INT",)}}

    def run(self, picture, frames):
        return (torch.cat([picture.roll(3 * i, 2) for i in range(frames)]),)


class Whole:
    CATEGORY, FUNCTION, RETURN_TYPES = "testing", "run", ("IMAGE",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"upscale_model": ("UPSCALE_MODEL",), "image": ("IMAGE",)}}

    def run(self, upscale_model, image):
        return (upscale_model(image.movedim(-1, 1)).movedim(1, -1),)


def _log_too(text, node, send=PromptServer.instance.send_progress_text):
    print("On the node:", text, flush=True)
    send(text, node)


PromptServer.instance.send_progress_text = _log_too
model_management.debug_memory_summary = str  # the solid card lacks the figures for that
NODE_CLASS_MAPPINGS = {"Probe": Probe, "Video": Video, "Whole": Whole}
