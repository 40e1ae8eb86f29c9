"""Untiled and seamless upscaling, in a stand-in for the host. tests/host/test_upscalers.py has the real ones."""

import copy
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from lib_patch import runner

KEY, SEAMLESS, MARGIN = "FastNorm untiled", "FastNorm seamless", "FastNorm tile margin"
REFUSE = mock.Mock(side_effect=runner.Refusal("it has a softmax"))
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
    architecture, scale = SimpleNamespace(name="Compact"), 2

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
        def upscale(self, image, info, upscaler, scale, crop=None):
            if (key := (upscaler.name, scale, image.tobytes())) not in cache:
                cache[key] = upscaler.scaler.upscale(image, scale)
            return cache[key].crop((0, 0, *crop)) if crop else cache[key]

    def with_model(image, scale):
        size = [int(side * scale // 8 * 8) for side in image.size]
        for _ in range(3):
            if image.width < size[0] and not host.shared.state.interrupted:
                image = esrgan.upscale_with_model(host.descriptor, image, tile_size=192)
        return image.resize(size, Image.Resampling.LANCZOS)

    def listed(name, upscale):
        return SimpleNamespace(name=name, scaler=SimpleNamespace(upscale=upscale), run=upscale)

    cache, host.tiles, host.descriptor = {}, mock.Mock(side_effect=whole), Descriptor()
    esrgan = SimpleNamespace(upscale_with_model=lambda *args, **options: host.tiles(*args, **options))
    utilities = SimpleNamespace(pil_image_to_torch_bgr=to_tensor, torch_bgr_to_pil_image=to_picture)
    monkeypatch.setitem(sys.modules, "modules.esrgan_model", esrgan)
    monkeypatch.setitem(sys.modules, "modules.upscaler_utils", utilities)
    script = SimpleNamespace(script_class=Extras, path="scripts/postprocessing_upscale.py")
    host.modules.scripts.postprocessing_scripts_data = [script]
    host.load_scripts()
    host.extras, host.model = Extras(), listed("model", with_model)
    host.fir = listed("FIR", sys.modules["lib_patch.webui.upscalers"].UpscalerFIR().upscale)
    host.lanczos = listed("Lanczos", lambda image, scale: image.resize([int(n * scale // 8 * 8) for n in image.size]))
    host.unknown = listed("an extension's", lambda image, scale: host.lanczos.run(image.copy(), scale))
    return host


def generate(host, upscaler, image=TEXTURE, scale=2, tiling=False, **overrides):
    """Return what hires fix would get from the upscaler, and the infotext."""
    request, results = host.request(**overrides), []
    request.tiling = tiling
    with host.job():
        infotext = host.process_images(request, meanwhile=lambda: results.append(upscaler.run(image, scale)))
    return np.asarray(results[0], int), infotext


def test_untiled_in_chunks_with_the_hosts_colours(host, monkeypatch):
    monkeypatch.setattr("lib_patch.webui.upscaling.models.CHUNK_PIXELS", 64 * 5)
    picture, infotext = generate(host, host.model)
    assert abs(picture - whole(host.descriptor, TEXTURE)).max() <= 1
    assert (infotext, host.tiles.called) == ({"FastNorm": True, KEY: True}, False)
    assert host.status()["last_upscale"] == {
        "architecture": "Compact",
        "why_not": None,
        "wraps": False,
        "stopped": False,
    }
    assert (KEY in generate(host, host.fir)[1], host.status()["last_upscale"]) == (False, None)


@pytest.mark.skipif(torch.__version__ < "2.3", reason="this torch lacks half operations on the CPU")
@pytest.mark.parametrize("case", ["half mode", "no half mode", "not supported", "overflow"])
def test_a_model_follows_half_mode_on_a_cpu(host, monkeypatch, case):
    monkeypatch.setattr("lib_patch.ops.convolution.engines.half_is_faster", lambda: True)
    monkeypatch.setattr(runner, "upscale", spy := mock.Mock(wraps=runner.upscale))
    host.descriptor.supports_half, model = case != "not supported", host.descriptor.model
    host.options["fastnorm_half_mode"] = case != "no half mode"
    if case == "overflow":
        model[0].weight.data *= 1e6
        model[2].weight.data /= 1e6
    weights = copy.deepcopy(model.state_dict())
    assert abs(generate(host, host.model)[0] - whole(host.descriptor, TEXTURE)).max() <= 1
    expected = {"half mode": [torch.float16], "overflow": [torch.float16, torch.float32]}.get(case, [torch.float32])
    assert [call.args[2].dtype for call in spy.call_args_list] == expected
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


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
    assert (KEY in generate(host, host.model)[1], host.status()["last_upscale"]["stopped"]) == (False, True)
    assert (texts, state.textinfo, host.tiles.called) == (["Upscaling 25%"], "fox.png", False)


@pytest.mark.parametrize("scale", [1.5, 2])
@pytest.mark.parametrize("way", ["fir", "model", "refused"])
def test_under_tiling_rolling_commutes_with_upscaling(host, monkeypatch, way, scale):
    if way == "refused":
        monkeypatch.setattr(runner, "upscale", REFUSE)
    upscaler, rolled = host.fir if way == "fir" else host.model, Image.fromarray(np.roll(TEXTURE, 6, (0, 1)))
    for tiling in (True, False):
        (one, infotext), (other, _) = (generate(host, upscaler, each, scale, tiling) for each in (TEXTURE, rolled))
        assert (abs(np.roll(one, int(6 * scale), (0, 1)) - other).max() <= 1) == tiling
        assert (KEY in infotext, MARGIN in infotext) == (way == "model", way == "refused" and tiling)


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
    seamless = np.asarray(run(**{SEAMLESS: None})[0], int)
    assert abs(seamless - first).max() > 5
    host.options["fastnorm_untiled"] = False
    assert (run()[1], host.tiles.call_count) == (False, 1)
    assert abs(seamless - run(**{SEAMLESS: None})[0]).max() <= 1


def in_extras(host, upscaler, scale=2, *, image=TEXTURE, crop=None, seamless=False):
    """Return the picture, or None if Extras would drop it, and its info."""
    info, state = {SEAMLESS: None} if seamless else {}, host.shared.state
    with host.job():
        state.job_no = 1
        picture = host.extras.upscale(image, info, upscaler, scale, crop)
        assert (state.job_no, state.sampling_step, state.sampling_steps) == (1, 0, 0)
    return None if state.skipped else np.asarray(picture, int), info


@pytest.mark.parametrize("side", [30, 33, 60, 100])
@pytest.mark.parametrize("name", ["model", "lanczos", "fir"])
def test_a_texture_gets_its_exact_size_and_tiles(host, name, side):
    upscaler, four = getattr(host, name), Image.fromarray(np.tile(TEXTURE, (2, 2, 1)))
    picture, info = in_extras(host, upscaler, side / 32, crop=(side, side), seamless=True)
    assert (info[SEAMLESS], picture.min() > 0) == (True, True)
    repeated = in_extras(host, upscaler, side / 32, image=four, seamless=True)[0]
    assert abs(np.tile(picture, (2, 2, 1)) - repeated).max() <= 2


def test_what_cannot_tile_is_not_called_seamless(host):
    for _ in range(2):  # the second comes from the cache
        assert "A crop cannot tile" in in_extras(host, host.model, crop=(64, 50), seamless=True)[1][SEAMLESS]
    assert "cannot wrap" in in_extras(host, host.unknown, seamless=True)[1][SEAMLESS]
    host.extras.upscale(TEXTURE, info := {SEAMLESS: None}, host.unknown, 2)
    info["Postprocess upscaler"] = "the first of a blend"
    host.extras.upscale(TEXTURE, info, host.model, 2)
    assert "cannot wrap" in info[SEAMLESS]


@pytest.mark.parametrize("button", ["interrupted", "skipped"])
def test_a_stopped_upscale_in_extras_is_neither_shown_nor_cached(host, button):
    def press(*args, progress, **options):
        setattr(host.shared.state, button, True)
        progress(0.5)
        pytest.fail("it ran on")

    with mock.patch.object(runner, "upscale", press):
        assert in_extras(host, host.model)[0] is None
    assert host.status()["last_upscale"]["stopped"]
    picture, info = in_extras(host, host.model)
    assert (abs(picture - whole(host.descriptor, TEXTURE)).max() <= 1, info) == (True, {KEY: True})


def test_extras_bar_rises_once_over_a_model_that_runs_twice(host, monkeypatch):
    def upscale(module, model, x, *, progress, wraps):
        for done in (0, 0.5, 1):
            progress(done)
            shares.append(state.job_no + state.sampling_step / state.sampling_steps)
        return model(x)

    shares, state = [], host.shared.state
    monkeypatch.setattr(runner, "upscale", upscale)
    in_extras(host, host.model, 4)
    assert shares == [0, 0.1, 0.2, 0.2, 0.6, 1]


def test_extras_info_and_the_panel_belong_to_the_picture(host):
    def shown(*args, **options):
        return in_extras(host, *args, **options)[1], (host.status()["last_upscale"] or {}).get("why_not", "no model")

    assert shown(host.model) == ({KEY: True}, None)
    assert shown(host.model, 0.5) == ({}, "no model")
    with mock.patch.object(runner, "upscale", REFUSE):
        assert shown(host.model, seamless=True) == ({SEAMLESS: True, MARGIN: 32}, "it has a softmax")
        assert shown(host.model) == ({KEY: True}, None), "from the cache"
    assert shown(host.lanczos) == ({}, "no model")


def test_a_requests_label_does_not_outlast_its_picture(host):
    """The cells of a plot share one dictionary of entries, and so do the batches of a request."""
    request, contexts = host.request(), sys.modules["lib_patch.webui.extension"].SESSION.upscaling.contexts

    def label(upscaler=None):
        return host.process_images(request, meanwhile=lambda: upscaler and upscaler.run(TEXTURE, 2)).get(KEY)

    with host.job():
        assert [label(host.model), label(host.lanczos), label(host.model)] == [True, None, True]
        host.script.process(copy.copy(request))  # as ADetailer does, before the infotext is written
        assert request.extra_generation_params[KEY]
        host.script.process_batch(request)
        assert not request.extra_generation_params[KEY]

        host.script.process(request)
        host.model.run(TEXTURE, 2)  # img2img prepares one input for all its batches
        for _ in range(2):
            host.script.process_batch(request)
            assert request.extra_generation_params[KEY]

        contexts.begin_script(request)
        host.model.run(TEXTURE, 2)  # SD upscale prepares one picture for all its tiles
        assert [label(), label(), host.status()["last_upscale"]["why_not"]] == [True, True, None]


@pytest.mark.parametrize("is_ticked", [True, False])
def test_the_box_seamless_in_txt2img(host, is_ticked):
    box = SimpleNamespace(script=SimpleNamespace(name=SEAMLESS), args_from=1, args_to=2)
    request, pictures, info = host.request(), [], {}
    request.scripts, request.script_args = SimpleNamespace(alwayson_scripts=[host.script, box]), (1, is_ticked)

    def upscale_twice():
        pictures.extend((host.model.run(TEXTURE, 2), host.extras.upscale(TEXTURE, info, host.model, 2)))

    with host.job():
        infotext = host.process_images(request, meanwhile=upscale_twice)
    expected = in_extras(host, host.model, seamless=is_ticked)[0]
    assert [np.array_equal(picture, expected) for picture in pictures] == [True, True]
    assert (SEAMLESS in infotext, SEAMLESS in info) == (is_ticked, is_ticked)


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
        ({"FastNorm": "True", "Hires upscaler": "SwinIR_4x", MARGIN: "32"}, None, "True"),
        ({"FastNorm": "False", "Hires upscaler": "ESRGAN_4x", "Y Type": "FastNorm"}, None, "True"),
        ({"FastNorm": "False", "Hires upscaler": "ESRGAN_4x", "Y Type": "FastNorm", KEY: "False"}, None, "False"),
        ({"FastNorm": "True", "Hires upscaler": "ESRGAN_4x", "X Type": "FastNorm"}, None, "False"),
    ],
)
def test_an_infotext_without_the_key_gives_tiles_where_it_has_a_model_upscaler(host, pasted, for_img2img, restored):
    host.options["upscaler_for_img2img"] = for_img2img
    host.fire("infotext_pasted", "", pasted := dict(pasted))
    assert pasted.get(KEY) == restored
