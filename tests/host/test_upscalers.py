"""The FIR upscalers, ESRGAN and the StyleGAN2 adapters, in a real WebUI."""

import numpy as np
import pytest
from PIL import Image
from skimage import data as photos

from . import webui

pytestmark = webui.only_on("a1111")
NAMES = ["FIR Kaiser", "FIR Lanczos", "FIR Mitchell"]
PHOTO = photos.astronaut()[30:130, 170:280]


@pytest.fixture(scope="module")
def host(data):
    with webui.running(data, "--force-fp16") as started:
        yield started


def extras(host, pixels, upscaler, scale):
    request = {"image": webui.encode(pixels), "upscaler_1": upscaler, "upscaling_resize": scale}
    return webui.decode(host.call("POST", "/sdapi/v1/extra-single-image", json=request)["image"])


def test_listed_once_also_after_reload_ui(host):
    for _ in range(2):
        assert [item["name"] for item in host.call("GET", "/sdapi/v1/upscalers") if "FIR" in item["name"]] == NAMES
        host.reload_ui()


@pytest.mark.parametrize("scale", [1, 1.5, 4])
def test_extras(host, scale):
    results = {name: extras(host, PHOTO, name, scale) for name in ["Lanczos", *NAMES]}
    size = results["Lanczos"].shape[1::-1]
    in_one_pass = np.asarray(Image.fromarray(PHOTO).resize(size, Image.Resampling.LANCZOS))
    assert abs(results["FIR Lanczos"] - in_one_pass).max() <= 1
    assert all(0 < abs(results[name] - results["FIR Lanczos"]).mean() < 3 for name in ("FIR Kaiser", "FIR Mitchell"))


def test_extras_keeps_transparency(host):
    sticker = np.zeros((32, 32, 4), np.uint8) + np.uint8([0, 255, 0, 0])
    sticker[8:24, 8:24] = (200, 10, 50, 255)
    result = extras(host, sticker, "FIR Lanczos", 2)
    assert result.shape == (64, 64, 4)
    assert (result[result[..., 3] > 0, :3] == (200, 10, 50)).all()


def test_hires_fix(host):
    hires = {"enable_hr": True, "hr_scale": 1.5, "denoising_strength": 0.5}
    ours, stock = (host.generate(**hires, hr_upscaler=name) for name in ("FIR Lanczos", "Lanczos"))
    assert ours.shape == (96, 96, 3)
    assert abs(ours - stock).mean() < 1


def test_esrgan(host):
    host.set(upscaling_max_images_in_cache=0)
    on = extras(host, PHOTO, "seeded", 4)
    assert host.call("GET", "/probe/esrgan-is-patched")
    with host.options(fastnorm_enabled=False):
        off = extras(host, PHOTO, "seeded", 4)
        assert not host.call("GET", "/probe/esrgan-is-patched")
    assert off.std() > 10
    assert abs(on - off).max() <= 1
    assert host.lines_of_ours() == []


def test_spandrels_stylegan2_follows_the_toggle(host):
    assert host.call("GET", "/probe/stylegan2") == [1, 3, 16, 16]
    with host.options(fastnorm_enabled=False):
        host.status()
        assert "fused_bias_act" in host.call("GET", "/probe/stylegan2")
