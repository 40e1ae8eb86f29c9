"""ComfyUI's own VAEs, and SeedVR2's, give stock's result on every rung. Both need an install, and skip without one."""

import importlib
import os
import subprocess

import pytest
import torch

from support import rungs

from . import comfyui
from .webui import PROJECT


@pytest.mark.skipif("COMFYUI_DIR" not in os.environ, reason="needs COMFYUI_DIR")
def test_comfyuis_vaes():
    subprocess.run([comfyui.PYTHON, PROJECT / "benchmarks/comfy_vaes.py", "check"], check=True)


@pytest.mark.skipif("SEEDVR2_DIR" not in os.environ, reason="needs SEEDVR2_DIR, a folder with numz's node")
@pytest.mark.parametrize("is_sliced", [False, True])
def test_seedvr2(is_sliced, monkeypatch, no_grad):
    monkeypatch.syspath_prepend(os.environ["SEEDVR2_DIR"])
    module = importlib.import_module("src.models.video_vae_v3.modules.attn_video_vae")
    vae = module.VideoAutoencoderKLWrapper(
        **{"down_block_types": ["DownEncoderBlock3D"] * 4, "up_block_types": ["UpDecoderBlock3D"] * 4},
        **{"block_out_channels": [32, 32, 64, 64], "layers_per_block": 1, "latent_channels": 16},
        **{"spatial_downsample_factor": 8, "temporal_downsample_factor": 4, "temporal_scale_num": 2},
        **{"use_quant_conv": False, "use_post_quant_conv": False, "freeze_encoder": True, "inflation_mode": "pad"},
    )
    if is_sliced:
        vae.set_causal_slicing(split_size=4, memory_device="same")
    rungs.seeded(vae)
    z, x = torch.randn(1, 16, 3, 3, 5), torch.randn(1, 3, 9, 24, 40)
    for call in (lambda: vae.decode(z).sample, lambda: vae.encode(x).latent):
        levels, outcome = rungs.compare(call)
        assert (levels < 0.01, outcome.breaks) == (True, 0)
