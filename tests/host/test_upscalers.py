"""The FIR upscalers, model upscalers and the StyleGAN2 adapters, in a real WebUI."""

import json
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from skimage import data as photos

from support import browser

from . import webui

pytestmark = webui.only_on("a1111", "forge", "reforge")
NAMES = ["FIR Kaiser", "FIR Lanczos", "FIR Mitchell"]
PHOTO = photos.astronaut()[30:130, 170:280]
ODD, TEXTURE = photos.astronaut()[20:61, 100:371], PHOTO[:48, :64]  # the first is wider than any host's tile
MODELS = {"esrgan": "esrgan", "real-esrgan-2x": "real-esrgan-2x", "compact": "compact", "span": "span"}
MODELS |= {} if webui.IS_NEO else {"R-ESRGAN 4x+": "RealESRGAN_x4plus"}
HIRES = {"enable_hr": True, "hr_scale": 1.5, "denoising_strength": 0.5, "steps": 2}
HIRES |= {"hr_additional_modules": []} if webui.KIND == "forge" else {}
KEY = "FastNorm untiled: True"


@pytest.fixture(scope="module")
def host(data, request):
    np.save(data / "odd.npy", ODD)
    subprocess.run([webui.python(), webui.HERE / "probe/make_upscalers.py", data], env=webui.ENVIRONMENT, check=True)
    checkpoint = "sd1" if webui.KIND == "a1111" else request.getfixturevalue("full_data") and "sd15"
    with webui.running(data, *["--no-half"] * (not webui.IS_NEO), checkpoint=checkpoint) as started:
        yield started
        assert started.lines_of_ours() == []


def extras(host, pixels, upscaler, scale=2, **more):
    """Return the picture, and keep its info."""
    request = {"image": webui.encode(pixels), "upscaler_1": upscaler, "upscaling_resize": scale}
    reply = host.call("POST", "/sdapi/v1/extra-single-image", json=request | more)
    host.infotext = reply["html_info"]
    return webui.decode(reply["image"])


def resized_for(host, **request):
    """What the upscaler hands to the VAE. After that, the seeded UNet would bury a seam in noise."""
    host.generate(**request)
    return np.array(host.call("GET", "/probe/last-resized"), float)


def test_listed_once_also_after_reload_ui(host):
    for _ in range(2):
        names = [item["name"] for item in host.call("GET", "/sdapi/v1/upscalers")]
        assert sorted(name for name in names if "FIR" in name) == NAMES
        host.reload_ui()


@pytest.mark.parametrize("scale", [0.5, 1.5, 4])
def test_extras(host, scale):
    results = {name: extras(host, PHOTO, name, scale) for name in NAMES}
    size = int(110 * scale), int(100 * scale)
    in_one_pass = np.asarray(Image.fromarray(PHOTO).resize(size, Image.Resampling.LANCZOS))
    assert abs(results["FIR Lanczos"] - in_one_pass).max() <= 1
    assert all(0 < abs(results[name] - results["FIR Lanczos"]).mean() < 3 for name in ("FIR Kaiser", "FIR Mitchell"))


@pytest.mark.parametrize("crops", [True, False])
@pytest.mark.parametrize(("old", "new"), [((101, 75), (303, 225)), ((392, 392), (512, 512))])
def test_extras_gives_the_size_that_it_is_asked_for(host, old, new, crops):
    size = {"resize_mode": 1, "upscaling_resize_w": new[0], "upscaling_resize_h": new[1], "upscaling_crop": crops}
    result = extras(host, np.full((*old[::-1], 3), 200, np.uint8), "FIR Lanczos", **size)
    assert (result.shape[1::-1], result.min(), result.max()) == (new, 200, 200)


@pytest.mark.parametrize("names", [("FIR Lanczos", "compact"), ("compact", "FIR Lanczos")])
def test_extras_blends_upscalers_of_different_sizes(host, names):
    blend = extras(host, PHOTO, names[0], upscaler_2=names[1], extras_upscaler_2_visibility=0.5)
    assert (blend.shape, KEY in host.infotext) == (extras(host, PHOTO, names[0]).shape, True)


def test_extras_keeps_transparency(host):
    sticker = np.zeros((32, 32, 4), np.uint8) + np.uint8([0, 255, 0, 0])
    sticker[8:24, 8:24] = (200, 10, 50, 255)
    result = extras(host, sticker, "FIR Lanczos", 2)
    assert result.shape == (64, 64, 4)
    assert (result[result[..., 3] > 0, :3] == (200, 10, 50)).all()


def test_hires_fix(host):
    ours, stock = (host.generate(**HIRES, hr_upscaler=name) for name in ("FIR Lanczos", "Lanczos"))
    assert ours.shape == (96, 96, 3)
    assert abs(ours - stock).mean() < 1
    assert "untiled" not in host.infotext


def upscale_once(host, data, name, pixels):
    np.save(file := data / "picture.npy", pixels)
    host.call("POST", "/probe/upscale-once", params={"name": name, "file": str(file)})
    return np.load(file).astype(float)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_its_result_on_the_whole_picture(host, data, name):
    whole = np.load(data / f"{MODELS[name]}.npy") - 0.5 * webui.IS_NEO  # which truncates, where the others round
    assert whole.std() > 10
    ours = upscale_once(host, data, name, ODD)
    assert host.status()["last_upscale"]["why_not"] is None
    print(f"{name}: {abs(ours - whole).max() - 0.5:.5f} level beyond rounding")
    assert abs(ours - whole).max() < 0.5 + 0.01
    with host.options(fastnorm_untiled=False):
        assert abs(upscale_once(host, data, name, ODD) - whole).max() > 1


@webui.only_on("a1111")
@webui.without_a_card("on a card, the WebUI chooses an upscaler's precision")
def test_a_model_follows_half_mode_on_a_cpu(host, data, tmp_path):
    shutil.copytree(data / "models", tmp_path / "models")
    with webui.running(tmp_path, "--force-fp16") as in_half:
        for name, file in MODELS.items():
            ours, whole = upscale_once(in_half, tmp_path, name, ODD), np.load(data / f"{file}.npy")
            print(f"{name}: {abs(ours - whole).mean():.3f} level on average, {abs(ours - whole).max():.2f} at most")
            assert in_half.status()["last_upscale"]["why_not"] is None
            assert abs(ours - whole).max() < 2
            assert (ours != upscale_once(host, data, name, ODD)).any() or name == "span"


@pytest.mark.skipif(not webui.IS_NEO, reason="a setting of Neo's")
def test_neo_rounds_where_it_composites_on_the_card(host, data):
    with host.options(composite_tiles_on_gpu=True):
        assert abs(upscale_once(host, data, "compact", ODD) - np.load(data / "compact.npy")).max() < 0.5 + 0.01


@pytest.mark.parametrize("name", ["dat", "swinir"])
def test_a_model_with_attention_keeps_the_tiles(host, name):
    with host.options(ESRGAN_tile=48):
        ours = extras(host, TEXTURE, name)
        assert host.status()["last_upscale"]["why_not"]
        print(host.status()["last_upscale"])
        assert "untiled" not in host.infotext
        with host.options(fastnorm_untiled=False):
            assert np.array_equal(extras(host, TEXTURE, name), ours)
        with host.options(tiling=True):
            assert (extras(host, TEXTURE, name).shape, host.status()["last_upscale"]["wraps"]) == (ours.shape, True)


def test_extras_follows_the_settings_in_spite_of_its_cache(host):
    def run():
        return extras(host, PHOTO, "esrgan", 4), KEY in host.infotext

    (whole, has_key), (cached, cached_has_key) = run(), run()
    assert (has_key, cached_has_key, np.array_equal(whole, cached)) == (True, True, True)
    assert host.call("GET", "/probe/esrgan-is-patched")
    with host.options(fastnorm_untiled=False):
        tiled, has_key = run()
    with host.options(fastnorm_enabled=False):
        stock, stock_has_key = run()
        assert not host.call("GET", "/probe/esrgan-is-patched")
    assert (has_key, stock_has_key) == (False, False)
    assert abs(tiled - stock).max() <= 1 < abs(tiled - whole).max()


def test_pasting_gives_the_picture_again(host):
    made = {}
    for untiled in (True, False):
        picture = resized_for(host, **HIRES, hr_upscaler="esrgan", override_settings={"fastnorm_untiled": untiled})
        made[host.infotext.replace(", FastNorm untiled: False", "")] = picture  # as an earlier release wrote it
    assert [KEY in text for text in made] == [True, False]
    assert abs(np.subtract(*made.values())).max() > 2
    for text, picture in made.items():
        pasted = host.call("GET", "/probe/paste", params={"infotext": text})
        assert abs(resized_for(host, **HIRES, hr_upscaler="esrgan", override_settings=pasted) - picture).max() <= 1


@pytest.mark.parametrize("untiled", [True, False])
def test_sd_upscale(host, untiled):
    arguments = [0, "compact", 2, False] if webui.IS_NEO else ["", 0, "compact", 2]
    picture = webui.encode(PHOTO[:40, :40])  # reForge's tiles fail on a picture that is no larger than their overlap
    script = {"script_name": "sd upscale", "script_args": arguments, "steps": 1, "tiling": True}
    host.generate(init_images=[picture], override_settings={"fastnorm_untiled": untiled}, **script)
    assert (KEY in host.infotext, host.status()["last_upscale"]["wraps"]) == (untiled, untiled)
    assert "seamless" not in host.infotext


@pytest.mark.parametrize("scale", [1.5, 4])
@pytest.mark.parametrize("name", ["FIR Lanczos", "Lanczos", "esrgan", "real-esrgan-2x", "compact", "span"])
def test_rolling_and_then_upscaling_is_upscaling_and_then_rolling(host, name, scale):
    with host.options(tiling=True):
        plain, rolled = (extras(host, np.roll(TEXTURE, shift, (0, 1)), name, scale) for shift in (0, 14))
    assert "FastNorm seamless: True" in host.infotext
    difference = abs(np.roll(plain, int(14 * scale), (0, 1)) - rolled)
    assert (difference.max() <= 2, difference.mean() < 0.01) == (True, True), (difference.max(), difference.mean())
    assert abs(extras(host, TEXTURE, name, scale) - plain).max() > 5


@pytest.mark.parametrize("name", ["FIR Lanczos", "compact"])
def test_hires_fix_wraps_under_tiling(host, name):
    first = host.generate(steps=2, tiling=True).astype(np.uint8)
    resized = resized_for(host, **HIRES, hr_upscaler=name, tiling=True)
    with host.options(tiling=True):
        assert abs(resized - extras(host, first, name, 1.5)).max() <= 1
    assert abs(resized - extras(host, first, name, 1.5)).max() > 5


def test_a_texture_still_tiles_in_img2img(host):
    wave = 128 + 100 * np.sin(np.arange(16) * np.pi / 8)
    request = {"init_images": [webui.encode(np.tile(wave[:, None, None], (1, 16, 3)).astype(np.uint8))], "steps": 1}
    with host.options(upscaler_for_img2img="FIR Lanczos"):
        wrapped, cut = (resized_for(host, **request, tiling=tiling)[:, 0, 0] for tiling in (True, False))
    usual = abs(np.diff(wrapped)).max()
    assert abs(wrapped[0] - wrapped[-1]) <= usual + 1 < abs(cut[0] - cut[-1]) / 2


def scale_to(host, name, width, height, pixels=PHOTO[:64, :64]):
    size = {"resize_mode": 1, "upscaling_resize_w": width, "upscaling_resize_h": height, "upscaling_crop": True}
    with host.options(tiling=True):
        return extras(host, pixels, name, **size)


@pytest.mark.parametrize("name", ["compact", "Lanczos", "dat"])
def test_a_texture_gets_a_size_that_is_no_multiple_of_8(host, name):
    plain, rolled = (scale_to(host, name, 300, 300, np.roll(PHOTO[:64, :64], shift, (0, 1))) for shift in (0, 16))
    assert (plain.shape, "FastNorm seamless: True" in host.infotext) == ((300, 300, 3), True)
    assert abs(np.roll(plain, 75, (0, 1)) - rolled).max() <= (5 if name == "dat" else 2)  # tiles wrap nearly
    assert (KEY in host.infotext, "tile margin: 32" in host.infotext) == (name == "compact", name == "dat")


def test_a_crop_cannot_tile(host):
    assert scale_to(host, "compact", 303, 225).shape == (225, 303, 3)
    assert "FastNorm seamless: No. A crop cannot tile." in host.infotext


def test_extras_info_and_the_panel_belong_to_the_picture(host):
    def shown(name, scale=2):
        extras(host, TEXTURE, name, scale)
        return KEY in host.infotext, (host.status()["last_upscale"] or {}).get("architecture")

    assert [shown(name) for name in ("esrgan", "swinir", "esrgan")] == [
        *((True, "ESRGAN"), (False, "SwinIR"), (True, "ESRGAN"))
    ]
    if not webui.IS_NEO:  # which runs the model for any scale
        assert shown("esrgan", 0.5) == (False, None)
    assert shown("Lanczos") == (False, None)


@pytest.mark.parametrize("button", ["interrupt", "skip"])
def test_extras_bar_and_a_stopped_upscale(host, button):
    picture = np.tile(PHOTO, (2, 2, 1)) // (1 + (button == "skip"))
    request = {"imageList": [{"data": webui.encode(picture), "name": "a.png"}], "upscaler_1": "compact"}
    host.call("POST", "/probe/slow-decode", params={"seconds": 0.2})
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(host.call, "POST", "/sdapi/v1/extra-batch-images", json=request | {"upscaling_resize": 4})
        while not 0.1 < host.call("GET", "/sdapi/v1/progress")["progress"] < 0.9:
            assert not reply.done()
            time.sleep(0.02)
        host.call("POST", f"/sdapi/v1/{button}")
        assert reply.result()["images"] == []
    host.call("POST", "/probe/slow-decode", params={"seconds": 0})
    assert host.status()["last_upscale"]["stopped"]
    assert abs(extras(host, picture, "compact", 4) - extras(host, picture, "Lanczos", 4)).mean() > 5
    extras(host, picture, "compact", 4)
    assert KEY in host.infotext


def plot(host, name, values, **request):
    """Return the cells, and the infotexts of the grid and of each cell."""
    request = {"seed": 1, "sampler_name": "Euler"} | HIRES | webui.plot_of(host, name, values) | request
    reply = host.call("POST", "/sdapi/v1/txt2img", json=request)
    cells = [webui.decode(cell)[..., :3] for cell in reply["images"][1:]]  # reForge hides its infotext in an alpha
    return np.array(cells), json.loads(reply["info"])["infotexts"]


def test_each_cell_of_a_plot_has_its_own_label(host):
    texts = plot(host, "Hires upscaler", "compact, Lanczos, dat")[1]
    assert [KEY in text for text in texts] == [True, True, False, False]


@pytest.mark.parametrize("untiled", [True, False])
def test_a_pasted_grid_that_begins_with_off_is_the_same_grid(host, untiled):
    with host.options(fastnorm_untiled=untiled):
        cells, (grid, *texts) = plot(host, "FastNorm", "off, on,", hr_upscaler="compact")
    with host.options(fastnorm_untiled=not untiled):
        pasted = host.call("GET", "/probe/paste", params={"infotext": grid})
        again, (_, *texts_again) = plot(host, "FastNorm", "off, on,", hr_upscaler="compact", override_settings=pasted)
    assert ([KEY in text for text in texts], texts_again) == ([False, untiled], texts)
    assert np.array_equal(again, cells)


def test_a_plot_of_untiled_needs_a_model(host):
    request = HIRES | webui.plot_of(host, "FastNorm untiled", "on, off") | {"hr_upscaler": "Lanczos"}
    reply = host.client.post("/sdapi/v1/txt2img", json=request, headers={"Connection": "close"})
    assert "no upscaler with a model" in reply.text
    texts = plot(host, "FastNorm untiled", "on, off", hr_upscaler="compact")[1]
    assert [KEY in text for text in texts[1:]] == [True, False]


def test_seamless_in_txt2img(host):
    first = host.generate(steps=1).astype(np.uint8)
    with host.options(tiling=True):
        expected = extras(host, first, "compact")
    with host.options(postprocessing_enable_in_main_ui=["Upscale", "FastNorm seamless"]):
        host.reload_ui()
        for is_ticked in (True, False):
            colour_correction = [False] * webui.IS_NEO
            upscale = [True, *colour_correction, 0, 2, 0, 512, 512, True, "compact", "None", 0]
            scripts = {"Upscale": {"args": upscale}, "FastNorm seamless": {"args": [is_ticked]}}
            picture = host.generate(steps=1, alwayson_scripts=scripts)
            assert (abs(picture - expected).max() <= 1, "seamless: True" in host.infotext) == (is_ticked, is_ticked)
            assert KEY in host.infotext
    host.reload_ui()


def test_the_checkbox_in_extras_and_the_panels_line(host, tmp_path):
    Image.fromarray(TEXTURE).save(file := tmp_path / "texture.png")
    with browser.page_at(str(host.client.base_url)) as page:
        page.wait_for_function("typeof opts === 'object' && Object.keys(opts).length > 0")
        page.locator("#tabs > .tab-nav button", has_text="Extras").click()
        page.locator("#extras_image input[type=file]").set_input_files(file)
        page.locator("#extras_upscaler_1 input").click()
        page.locator("#extras_upscaler_1 li", has_text="compact").click()
        page.locator("#fastnorm_seamless input").check()
        page.locator("#extras_generate").click()
        expect(page.locator("#tab_extras")).to_contain_text("FastNorm seamless: True")
        page.screenshot(path=tmp_path / "extras.png")
        page.locator("#tabs > .tab-nav button", has_text="Settings").click()
        page.locator("#settings .tab-nav button", has_text="FastNorm").click()
        expect(page.locator("#fastnorm-panel")).to_contain_text("Compact, seamless, without tiles")
        assert browser.errors_of_ours(page) == []


@webui.only_on("a1111")
def test_spandrels_stylegan2_follows_the_toggle(host):
    assert host.call("GET", "/probe/stylegan2") == [1, 3, 16, 16]
    with host.options(fastnorm_enabled=False):
        host.status()
        assert "fused_bias_act" in host.call("GET", "/probe/stylegan2")
