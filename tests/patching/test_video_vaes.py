"""Run the VAE of Qwen-Image and Wan. tests/host/test_comfyui.py runs ComfyUI's version."""

import copy
import json
import pickle

import diffusers
import pytest
import torch

from lib_patch import apply, remove, runner
from lib_patch.record.nodes import norms
from support import models
from support.vaes import LEVEL

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture(params=["AutoencoderKLWan", pytest.param("AutoencoderKLQwenImage", marks=pytest.mark.full)])
def vae(request):
    if not hasattr(diffusers, request.param):
        pytest.skip("this diffusers is too old")
    model = getattr(diffusers, request.param)(base_dim=8, num_res_blocks=1).eval()
    for name, parameter in model.named_parameters():
        if "gamma" in name:
            parameter.normal_(1, 0.2)
    return model


def both_ways(vae, x, z):
    return vae.encode(x.to(vae.device, vae.dtype)).latent_dist.mode(), vae.decode(z.to(vae.device, vae.dtype)).sample


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("samples", "frames"), [(2, 1), (1, 3)], ids=["pictures", "video"])
def test_both_ways(vae, dtype, device, samples, frames, monkeypatch):
    def compute(self, *arguments, own=norms.RmsNorm.compute):
        fused.append((self.weight is not None, self.silu, self.dtype))
        return own(self, *arguments)

    x, z, fused = torch.randn(samples, 3, 4 * frames - 3, 40, 16), torch.randn(samples, 16, frames, 5, 2), []
    expected = both_ways(vae, x, z)
    monkeypatch.setattr(norms.RmsNorm, "compute", compute)
    vae.to(device, dtype)
    for low_memory in (False, True):
        apply(vae, low_memory=low_memory)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            results = both_ways(vae, x, z)
        for y, wanted in zip(results, expected, strict=True):
            assert (y.cpu() - wanted).abs().mean() < (0.2 if dtype is torch.float16 else 0.01) * LEVEL
            assert (type(y), y.dtype, y.shape) == (torch.Tensor, dtype, wanted.shape)
            assert device == "cuda" or y.stride() == wanted.stride()
        for run in map(runner.last_run, (vae.encoder, vae.decoder)):
            assert (run.why_not, bool(run.strips), bool(run.lost)) == (None, low_memory, False)
    assert {each for each in fused if each[1]} == {(True, True, dtype)}  # attention has the other, in float32


def test_a_batch_of_videos_pickling_and_removal(vae):
    x, z, stock = torch.randn(2, 3, 5, 16, 16), torch.randn(2, 16, 2, 2, 2), copy.deepcopy(vae)
    apply(vae)
    vae = pickle.loads(pickle.dumps(vae))
    models.assert_same(both_ways(vae, x, z), both_ways(stock, x, z))
    assert not runner.last_run(vae.decoder).why_not
    remove(vae)
    assert type(vae) is type(stock)


def test_a_hook_that_reads_and_edits_a_video(vae):
    def hook(layer, args, y):
        seen.append((y.std().item(), y.stride()))
        y[:, :4] *= 0.5

    z, seen = torch.randn(1, 16, 3, 5, 2), []
    vae.decoder.up_blocks[1].resnets[0].conv2.register_forward_hook(hook)
    expected = vae.decode(z).sample
    apply(vae, low_memory=True)
    models.assert_same(vae.decode(z).sample, expected)
    assert [(pytest.approx(spread, rel=1e-4), strides) for spread, strides in seen[:3]] == seen[3:]


def test_a_pipeline_that_is_built_from_a_patched_vae_loads(vae, tmp_path):
    apply(vae)
    diffusers.WanPipeline(None, None, vae=vae, scheduler=None, transformer=None).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "model_index.json").read_text())["vae"] == ["diffusers", type(vae).__name__]
