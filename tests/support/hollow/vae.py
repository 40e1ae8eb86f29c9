"""The peak memory of Stable Diffusion's VAE in fp16, on the hollow card."""

import contextlib
import io

import torch

import lib_patch
from lib_patch.cli.bench import libraries, workloads
from lib_patch.runtime import torch_compat
from lib_patch.runtime.undo import UndoLog

MODES = ("stock", "whole", "strips", "strips, scores built")
"""The last is for a card with no fused attention. Stock's attention is taken to build no scores at all."""


def count(card, part, mode, width, height):
    """The most bytes a pixel that one call takes beyond its weights and input, and its launches."""
    workloads.speed_up_ldm(log := UndoLog())
    sizes = {**workloads._VAE, "ch": 128, "num_res_blocks": 2, "z_channels": 4}
    with torch.device("meta"), contextlib.redirect_stdout(io.StringIO()):
        model = getattr(libraries.load("ldm", "diffusionmodules.model"), part)(**sizes)
    model = model.eval().half().to_empty(device="cuda")
    if mode != "stock":
        lib_patch.apply(model, low_memory=mode != "whole")
    if mode == MODES[-1]:
        log.replace(torch.backends.cuda, "mem_efficient_sdp_enabled", lambda: False)
        log.replace(torch_compat, "ATTENTION", _with_scores)
    shape = (1, 3, height, width) if part == "Encoder" else (1, 4, height // 8, width // 8)
    x = torch.empty(shape, dtype=torch.float16, device="cuda")
    card.peak.value, before, launches = card.used.value, card.used.value, card.launches.value
    model(x)
    log.undo()
    return {"bytes_a_pixel": (card.peak.value - before) / (width * height), "launches": card.launches.value - launches}


def _with_scores(q, k, v, scale):
    """As torch's plain form does, in float32."""
    return ((q.float() @ k.float().mT).softmax(-1) @ v.float()).to(q.dtype)
