"""Untiled and seamless upscaling, in a stand-in for the host. tests/host/test_upscalers.py has the real ones."""

import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from lib_patch import runner

KEY, SEAMLESS = "FastNorm untiled", "FastNorm seamless"
ANGLES = np.arange(32) * np.pi / 16
WAVES = 128 + 50 * np.sin(ANGLES)[:, None, None] + 50 * np.sin(ANGLES[:, None] + np.array([0, 0.3, -0.3]))
TEXTURE = Image.fromarray(WAVES.round().astype(np.uint8))


def to_tensor(image):
    return torch.from_numpy(np.asarray(image) / 255).permute(2, 0, 1).flip(0)


def to_picture(y):
    return Image.fromarray((255 * y[0].flip(0).permute(1, 2, 0).clamp(0, 1)).round().byte().numpy())


@torch.no_grad()
def whole(model, img, **options):
    return to_picture(model(to_tensor(img)[None].float()))


class Descriptor:
    architecture = SimpleNamespace(name="Compact")

    def __init__(self):
        self.model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 12, 3, padding=1))
        self.model.append(nn.PixelShuffle(2))
        nn.init.constant_(self.model[2].bias, 0.5)

    def __call__(self, x):
        return self.model(x)


@pytest.fixture
def host(host, monkeypatch):
    """With `tiles` for the host's own way, and with `model` and `fir` as its upscalers."""

    class Extras:
        def upscale(self, image, info, upscaler, scale):
            if (key := (upscaler.name, scale)) not in cache:
                cache[key] = upscaler.run(image, scale)
            return cache[key]

    def upscale(image, scale):
        result = esrgan.upscale_with_model(host.descriptor, image, tile_size=192)
        return result.resize([int(side * scale // 8 * 8) for side in image.size], Image.Resampling.LANCZOS)

    cache, host.tiles, host.descriptor = {}, mock.Mock(side_effect=whole), Descriptor()
    esrgan = SimpleNamespace(upscale_with_model=lambda *args, **options: host.tiles(*args, **options))
    utilities = SimpleNamespace(pil_image_to_torch_bgr=to_tensor, torch_bgr_to_pil_image=to_picture)
    monkeypatch.setitem(sys.modules, "modules.esrgan_model", esrgan)
    monkeypatch.setitem(sys.modules, "modules.upscaler_utils", utilities)
    script = SimpleNamespace(script_class=Extras, path="scripts/postprocessing_upscale.py")
    host.modules.scripts.postprocessing_scripts_data = [script]
    host.load_scripts()
    host.extras, host.model = Extras(), SimpleNamespace(name="model", run=upscale)
    host.fir = SimpleNamespace(name="FIR", run=sys.modules["lib_patch.webui.upscalers"].UpscalerFIR().upscale)
    return host


def generate(host, upscaler, image=TEXTURE, scale=2, tiling=False, **overrides):
    """Return what hires fix would get from the upscaler, and the infotext."""
    request, results = host.request(**overrides), []
    request.tiling = tiling
    with host.job():
        infotext = host.process_images(request, meanwhile=lambda: results.append(upscaler.run(image, scale)))
    return np.asarray(results[0], int), infotext


def test_untiled_in_chunks_with_the_hosts_colours(host, monkeypatch):
    monkeypatch.setattr("lib_patch.webui.upscaling.CHUNK_PIXELS", 64 * 5)
    picture, infotext = generate(host, host.model)
    assert abs(picture - whole(host.descriptor, TEXTURE)).max() <= 1
    assert (infotext, host.tiles.called) == ({"FastNorm": True, KEY: True}, False)
    assert host.status()["last_upscale"] == {"architecture": "Compact", "why_not": None, "wraps": False}
    assert KEY not in generate(host, host.fir)[1]


@pytest.mark.parametrize("key", ["fastnorm_untiled", "fastnorm_enabled"])
def test_off_is_the_hosts_picture_also_under_tiling(host, key):
    infotext = generate(host, host.model, tiling=True, **{key: False})[1]
    host.tiles.assert_called_once_with(host.descriptor, TEXTURE, tile_size=192)
    assert not infotext.get(KEY)
    assert host.status()["last_upscale"]["why_not"].endswith("was off")


def test_unloading_gives_the_host_its_function_back(host):
    host.load_scripts()
    host.fire("script_unloaded")
    host.model.run(TEXTURE, 2)
    assert host.tiles.called


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (runner.Refusal("it has a softmax"), "it has a softmax"),
        (torch.cuda.OutOfMemoryError(), "memory ran out"),
        (KeyError("planted"), "of KeyError: 'planted'"),
    ],
)
def test_a_failure_steps_aside_and_the_panel_says_why(host, monkeypatch, error, reason):
    monkeypatch.setattr(runner, "upscale", mock.Mock(side_effect=error))
    picture, infotext = generate(host, host.model)
    assert np.array_equal(picture, whole(host.descriptor, TEXTURE))
    assert (infotext, host.status()["last_upscale"]["why_not"]) == ({"FastNorm": True}, reason)


def test_progress_and_interrupt(host, monkeypatch):
    def upscale(*args, wraps, progress):
        progress(0.25)
        texts.append(state.textinfo)
        state.interrupted = True
        progress(0.5)

    texts, state = [], host.shared.state
    state.textinfo = "fox.png"
    monkeypatch.setattr(runner, "upscale", upscale)
    assert np.array_equal(generate(host, host.model, scale=1)[0], TEXTURE)
    assert (texts, state.textinfo, host.tiles.called) == (["Upscaling 25%"], "fox.png", False)


@pytest.mark.parametrize("scale", [1.5, 2])
@pytest.mark.parametrize("way", ["fir", "model", "refused"])
def test_under_tiling_rolling_commutes_with_upscaling(host, monkeypatch, way, scale):
    if way == "refused":
        monkeypatch.setattr(runner, "upscale", mock.Mock(side_effect=runner.Refusal("it has a softmax")))
    upscaler, rolled = host.fir if way == "fir" else host.model, Image.fromarray(np.roll(TEXTURE, 6, (0, 1)))
    for tiling in (True, False):
        (one, infotext), (other, _) = (generate(host, upscaler, each, scale, tiling) for each in (TEXTURE, rolled))
        assert (abs(np.roll(one, int(6 * scale), (0, 1)) - other).max() <= 1) == tiling
        assert (KEY in infotext) == (way == "model" or (way == "refused" and tiling))


def test_a_texture_still_tiles_after_a_fir_upscaler_and_only_in_that_job(host):
    def seam(picture):
        steps = abs(np.roll(picture, 1, 0) - picture).mean((1, 2))
        return steps[0] / steps[1:].max()

    assert seam(generate(host, host.fir, scale=4, tiling=True)[0]) < 1.2
    assert seam(np.asarray(host.fir.run(TEXTURE, 4), int)) > 2


@pytest.mark.parametrize(("old", "new"), [((101, 75), (303, 225)), ((392, 392), (512, 512))])
def test_extras_gets_its_exact_size_from_a_fir_upscaler(host, old, new):
    assert host.extras.upscale(Image.new("RGB", old), {}, host.fir, new[0] / old[0]).size == new


def test_extras_can_blend_that_with_a_multiple_of_8(host):
    first = host.extras.upscale(TEXTURE, info := {}, host.fir, 1.1)
    info["Postprocess upscaler"] = "FIR"
    assert host.extras.upscale(TEXTURE, info, host.model, 1.1).size == first.size == (35, 35)


def test_extras_cache_keeps_the_ways_apart_and_their_info(host):
    def run(**info):
        return host.extras.upscale(TEXTURE, info, host.model, 2), KEY in info

    (first, has_key), (again, still_has_key) = run(), run()
    assert (first is again, has_key, still_has_key) == (True, True, True)
    seamless = np.asarray(run(**{SEAMLESS: True})[0], int)
    assert abs(seamless - first).max() > 5
    host.options["fastnorm_untiled"] = False
    assert (run()[1], host.tiles.call_count) == (False, 1)
    assert abs(seamless - run(**{SEAMLESS: True})[0]).max() <= 1


@pytest.mark.parametrize(
    ("pasted", "for_img2img", "restored"),
    [
        ({"Hires upscaler": "ESRGAN_4x"}, None, "False"),
        ({"FastNorm": "True", "SD upscale upscaler": "R-ESRGAN 4x+"}, None, "False"),
        ({"FastNorm": "True", "Hires upscaler": "ESRGAN_4x", KEY: "True"}, None, "True"),
        ({"FastNorm": "True", "Denoising strength": "0.5"}, "ESRGAN_4x", "False"),
        ({"FastNorm": "True", "Denoising strength": "0.5"}, None, None),
        ({"FastNorm": "True", "Denoising strength": "0.5", "Hires upscaler": "Latent (bicubic)"}, "ESRGAN_4x", None),
        ({"FastNorm": "True"}, "ESRGAN_4x", None),
    ],
)
def test_an_infotext_without_the_key_gives_tiles_where_it_has_a_model_upscaler(host, pasted, for_img2img, restored):
    host.options["upscaler_for_img2img"] = for_img2img
    host.fire("infotext_pasted", "", pasted := dict(pasted))
    assert pasted.get(KEY) == restored
