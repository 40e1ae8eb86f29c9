"""Qwen-Image's and Wan's VAE on single pictures. tests/host/test_comfyui.py has ComfyUI's spelling of it."""

import copy
import pickle

import diffusers
import pytest
import torch
from torch.nn import functional

from lib_patch import apply, record, remove
from lib_patch.patching.rules import runner
from lib_patch.record import norm, products
from support import models
from support.vaes import LEVEL

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture(params=["AutoencoderKLQwenImage", "AutoencoderKLWan"])
def vae(request):
    if not hasattr(diffusers, request.param):
        pytest.skip("this diffusers is too old")
    model = getattr(diffusers, request.param)(base_dim=16, num_res_blocks=1).eval()
    for name, parameter in model.named_parameters():
        if "gamma" in name:
            parameter.normal_(1, 0.2)
    return model


def both_ways(vae, x, z):
    return vae.encode(x.to(vae.device, vae.dtype)).latent_dist.mode(), vae.decode(z.to(vae.device, vae.dtype)).sample


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_picture(vae, dtype, device, monkeypatch):
    def compute(self, *arguments, own=norm.RmsNorm.compute):
        fused.append((self.weight is not None, self.silu, self.dtype))
        return own(self, *arguments)

    x, z, fused = torch.randn(2, 3, 1, 88, 24), torch.randn(2, 16, 1, 11, 3), []
    expected = both_ways(vae, x, z)
    monkeypatch.setattr(norm.RmsNorm, "compute", compute)
    vae.to(device, dtype)
    for low_memory in (False, True):
        apply(vae, low_memory=low_memory)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            results = both_ways(vae, x, z)
        for y, wanted in zip(results, expected, strict=True):
            assert (y.cpu() - wanted).abs().mean() < (0.2 if dtype is torch.float16 else 0.01) * LEVEL
            assert (type(y), y.dtype, y.shape) == (torch.Tensor, dtype, wanted.shape)
        for run in map(runner.LAST_RUNS.get, (vae.encoder, vae.decoder)):
            assert (run["why_not"], bool(run["strips"]), "lost" in run) == (None, low_memory, False)
    assert {each for each in fused if each[1]} == {(True, True, dtype)}  # attention has the other, in float32


def test_a_video_is_stocks_and_so_is_the_model_afterwards(vae):
    x, z, stock = torch.randn(1, 3, 5, 16, 16), torch.randn(1, 16, 2, 2, 2), copy.deepcopy(vae)
    apply(vae)
    vae = pickle.loads(pickle.dumps(vae))
    models.assert_same(both_ways(vae, x, z), both_ways(stock, x, z))
    assert "video" in runner.LAST_RUNS[vae.decoder]["why_not"]
    remove(vae)
    assert type(vae) is type(stock)


SPELLINGS = {  # and whether it becomes a convolution of the picture
    "zeros before": (lambda x, w: functional.conv3d(functional.pad(x, (1, 1, 2, 2, 2, 0)), w), True),
    "zeros around": (lambda x, w: functional.conv3d(x, w, None, (1, 2, 1), 1), True),
    "the last tap": (
        lambda x, w: functional.conv3d(x, w[:, :, -1:], padding=(0, 1, 1)).add_(
            w[:, :1, :1, :1, :1].flatten()[:, None, None, None]
        ),
        True,
    ),
    "lopsided": (lambda x, w: functional.conv3d(functional.pad(x, (0, 1, 0, 1, 1, 1)), w), False),
    "more frames": (
        lambda x, w: functional.conv3d(functional.pad(x, (0, 0, 0, 0, 3, 0)), w).tanh() * x[..., 2:, 2:],
        False,
    ),
}


@pytest.mark.parametrize(("spelling", "is_taken"), SPELLINGS.values(), ids=SPELLINGS)
def test_a_causal_convolution(spelling, is_taken, monkeypatch):
    def forward():
        return spelling(functional.conv2d(x, first)[:, :, None], weight)

    x, first, weight = torch.randn(2, 3, 9, 7), torch.randn(4, 3, 1, 1), torch.randn(4, 4, 3, 3, 3) / 6
    expected, taps, own = forward(), set(), products.Conv.compute
    monkeypatch.setattr(products.Conv, "compute", lambda conv, *a: taps.add(conv.weight.shape[2]) or own(conv, *a))
    for rung in (record.Rung(), record.Rung(2, True)):
        y = record.run(forward, record.Options(rung=rung), record.Outcome())
        models.assert_same(y, expected)
        assert (y.is_contiguous(), 3 in taps) == (True, is_taken)
