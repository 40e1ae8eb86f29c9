"""Run diffusers' newer video VAEs and Hunyuan Image's VAE. benchmarks/comfy_vaes.py runs ComfyUI's versions."""

import diffusers
import pytest
import torch

from lib_patch import apply, remove, runner
from lib_patch.measure import peak
from lib_patch.runtime import shortage
from support import models, rungs

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("ignore")]
LTX = {"latent_channels": 8, "layers_per_block": (1,) * 5}
VAES = {  # the class, its arguments, the latents' channels, and the frames and the pixels for each latent
    "Wan 2.2": (
        "AutoencoderKLWan",
        {"base_dim": 8, "z_dim": 4, "num_res_blocks": 1, "is_residual": True, "patch_size": 2}
        | {"in_channels": 12, "out_channels": 12},
        (4, 4, 16),
    ),
    "HunyuanVideo": (
        "AutoencoderKLHunyuanVideo",
        {"latent_channels": 4, "block_out_channels": (8, 8, 16, 16), "layers_per_block": 1, "norm_num_groups": 4},
        (4, 4, 8),
    ),
    "HunyuanVideo 1.5": (
        "AutoencoderKLHunyuanVideo15",
        {"latent_channels": 4, "block_out_channels": (8, 16, 16, 32, 32), "layers_per_block": 1},
        (4, 4, 16),
    ),
    "Hunyuan Image 2.1": (
        "AutoencoderKLHunyuanImage",
        {"latent_channels": 8, "block_out_channels": (32, 64, 64), "layers_per_block": 1, "sample_size": 64}
        | {"in_channels": 3, "out_channels": 3, "spatial_compression_ratio": 4},
        (8, None, 4),
    ),
    "LTX-Video": (
        "AutoencoderKLLTXVideo",
        LTX
        | {"block_out_channels": (8, 16, 16, 16), "decoder_block_out_channels": (8, 16, 16, 16)}
        | {"decoder_layers_per_block": (1,) * 5, "decoder_inject_noise": (False, False, True, True, True)},
        (8, 8, 32),
    ),
    "LTX-2": (
        "AutoencoderKLLTX2Video",
        LTX
        | {"block_out_channels": (8, 16, 32, 64), "decoder_block_out_channels": (16, 32, 64)}
        | {"decoder_layers_per_block": (1,) * 4},
        (8, 8, 32),
    ),
}


def build(name, latents=2, samples=1):
    """Return the VAE, and a function for each direction, on 3 x 2 latents."""
    cls, arguments, (channels, frames, pixels) = VAES[name]
    if not hasattr(diffusers, cls):
        pytest.skip("this diffusers is too old")
    samples = 1 if name == "HunyuanVideo 1.5" else samples  # diffusers' attention fails on a batch
    vae = rungs.seeded(getattr(diffusers, cls)(**arguments))
    x = torch.randn(samples, 3, *[(latents - 1) * frames + 1] if frames else [], 3 * pixels, 2 * pixels)
    z = torch.randn(samples, channels, *[latents] * bool(frames), 3, 2)
    return vae, {"encoder": lambda: vae.encode(x).latent_dist.mode(), "decoder": lambda: vae.decode(z).sample}


@pytest.mark.parametrize("part", ["encoder", "decoder"])
@pytest.mark.parametrize("name", VAES)
@pytest.mark.parametrize(
    ("latents", "samples", "names"),
    [
        (2, 1, ["whole video", "parked strips"]),
        pytest.param(3, 2, rungs.RUNGS, marks=pytest.mark.full),
        pytest.param(1, 2, rungs.RUNGS, marks=pytest.mark.full),
    ],
    ids=["video", "two videos", "two pictures"],
)
def test_each_rung_gives_stocks_result(name, part, latents, samples, names):
    levels, outcome = rungs.compare(build(name, latents, samples)[1][part], names)
    assert levels < 0.01
    assert outcome.breaks <= ("HunyuanVideo" in name) * 3  # their attention has a mask, and gets its small operands


@pytest.mark.parametrize("name", VAES)
def test_apply_takes_it_without_knowing_its_name(name):
    vae, calls = build(name, latents=1)
    torch.manual_seed(0)
    expected, stock = calls["decoder"](), type(vae)
    apply(vae)
    torch.manual_seed(0)
    y = calls["decoder"]()
    assert (y.shape, y.stride()[1:], runner.last_run(vae.decoder).why_not) == (
        expected.shape,
        expected.stride()[1:],
        None,
    )
    models.assert_same(y, expected)
    assert runner.state_of(vae.decoder).has_gained
    remove(vae)
    assert type(vae) is stock


@pytest.mark.parametrize("name", ["Wan 2.2", "Hunyuan Image 2.1"])
def test_it_runs_in_a_little_more_memory_than_stock_needs(name, monkeypatch):
    vae, _ = build(name)
    channels, frames, _ = VAES[name][2]
    z, results = torch.randn(1, channels, *([2, 8, 2] if frames else [32, 8])), []
    free = 1.15 * peak.in_tensors(lambda: results.append(vae.decode(z).sample))
    apply(vae, pack=False)
    monkeypatch.setattr(shortage, "room", lambda _: shortage.Room(free, free, "the cap"))
    models.assert_same(vae.decode(z).sample, *results)
    assert (runner.last_run(vae.decoder).why_not, runner.last_run(vae.decoder).bytes < free) == (None, True)
