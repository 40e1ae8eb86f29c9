"""ComfyUI. Its node changes no model, so it needs no rows."""

from .. import known


class ComfyUI(known.Family):
    hosts, packages, video_vaes = "ComfyUI@34d7a5da", ("comfy",), "comfy.ldm.wan.vae:WanVAE"
