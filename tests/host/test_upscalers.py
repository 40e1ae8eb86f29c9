"""The FIR upscalers, model upscalers and the StyleGAN2 adapters, in a real WebUI."""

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
    script = {"script_name": "sd upscale", "script_args": arguments, "steps": 1, "tiling": True}
    host.generate(
        init_images=[webui.encode(PHOTO[:32, :32])], override_settings={"fastnorm_untiled": untiled}, **script
    )
    assert (KEY in host.infotext, host.status()["last_upscale"]["wraps"]) == (untiled, untiled)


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


def test_progress_and_interrupt(host):
    with ThreadPoolExecutor(1) as thread:
        picture = thread.submit(extras, host, np.tile(PHOTO, (8, 8, 1)), "esrgan", 1.1)
        while "Upscaling" not in str(host.call("GET", "/sdapi/v1/progress")["textinfo"]):
            assert not picture.done()
            time.sleep(0.02)
        host.call("POST", "/sdapi/v1/interrupt")
        assert picture.result().shape == (880, 968, 3)
    assert "untiled" not in host.infotext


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
