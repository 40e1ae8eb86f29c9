"""With --force-fp16, each feature of a real WebUI gives the same picture with FastNorm on and off."""

import numpy as np
import pytest

from .webui import PICTURE, differs, encode, only_on, running

pytestmark = only_on("a1111")
MASK = encode(np.pad(np.full((48, 48), 255, np.uint8), 8))
INPAINT = {"init_images": [PICTURE], "mask": MASK, "inpainting_fill": 1, "inpaint_full_res": False}
HIRES = {"enable_hr": True, "hr_scale": 1.5, "denoising_strength": 0.6}


@pytest.fixture(scope="module")
def host(data):
    with running(data, "--force-fp16") as webui:
        yield webui
        assert "Traceback" not in webui.log()


@pytest.fixture(params=["sd1", "sdxl"])
def family(request, host):
    host.select(request.param)
    return request.param


def test_txt2img(host, family, on_and_off):
    picture = on_and_off(host)
    assert np.array_equal(picture, host.generate())
    status = host.status()
    assert status["dtypes"] == {"unet": "float16", "vae": "float16"}
    assert status["half_mode"]
    if status["device"] == "cpu":
        assert (status["backend"], status["channels_last"], status["fallback"]) == ("cpu", True, None)
        assert status["notices"] == []


def test_batch_of_an_odd_size_with_an_ancestral_sampler(host, family, on_and_off):
    on_and_off(host, width=72, height=56, batch_size=2, sampler_name="Euler a")


def test_img2img(host, family, on_and_off):
    on_and_off(host, init_images=[PICTURE], denoising_strength=0.6)


def test_inpainting(host, family, on_and_off):
    on_and_off(host, **INPAINT)


def test_inpainting_model(host, on_and_off):
    host.select("sd1-inpainting")
    on_and_off(host, **INPAINT)


@pytest.mark.parametrize("upscaler", ["Latent", "Lanczos"])
def test_hires_fix(host, family, on_and_off, upscaler):
    assert on_and_off(host, **HIRES, hr_upscaler=upscaler).shape == (96, 96, 3)


def test_tiling(host, family, on_and_off):
    assert differs(on_and_off(host, tiling=True), host.generate())


@pytest.mark.parametrize("functional", [False, True], ids=["merged", "functional"])
@pytest.mark.parametrize("kind", ["norm", "conv"])
def test_lora(host, family, on_and_off, kind, functional):
    with host.options(lora_functional=functional):
        plain = host.generate()
        assert differs(on_and_off(host, prompt=f"a red fox<lora:{family}-{kind}:1>"), plain)
        assert np.array_equal(host.generate(), plain)


def test_checkpoint_switch(host, family, on_and_off):
    first, model = host.generate(), host.inspect()["model"]
    host.select(f"{family}-other")
    assert host.inspect()["model"] == model, "the new weights should load into the patched model"
    assert differs(on_and_off(host), first)
    host.select(family)
    assert np.array_equal(host.generate(), first)


def test_ten_switches_leave_memory_flat(host):
    def cycle():
        for checkpoint in ("sd1-other", "sd1", "sdxl", "sdxl-other", "sd1"):  # in place, and by building anew
            host.select(checkpoint)
            host.generate(steps=1)
        return host.call("GET", "/probe/memory")

    first, _, last = cycle(), cycle(), cycle()
    assert last["packs"] == first["packs"]
    assert last["resident"] < 1.1 * first["resident"]


def test_packing_switched_off(host, on_and_off):
    host.select("sd1")
    host.generate()
    assert (host.status()["packed_bytes"] > 0) == (host.status()["device"] == "cpu")
    with host.options(fastnorm_pack=False):
        assert host.status()["packed_bytes"] == 0
        on_and_off(host)


def test_cached_checkpoints(host, on_and_off):
    host.select("sd1")
    with host.options(sd_checkpoints_limit=2):
        first = host.generate()
        with host.options(fastnorm_enabled=False):
            host.select("sd1-other")
        host.select("sd1")  # from the cache, with no callback
        assert np.array_equal(on_and_off(host), first)
        on_and_off(host, refiner_checkpoint="sd1-other.safetensors", refiner_switch_at=0.5)


def test_checkpoint_with_4d_norm_parameters(host):
    host.select("sd1")
    expected = host.generate()
    host.select("sd1-4d-norms")
    assert host.status()["model"] == "sd1-4d-norms.safetensors"
    assert np.array_equal(host.generate(), expected)


def test_vae_switch(host, family, on_and_off):
    first = host.generate()
    with host.options(sd_vae="other.safetensors"):
        assert differs(on_and_off(host), first)
    assert np.array_equal(host.generate(), first)


def test_reload_ui(host, family, on_and_off):
    lora = {"prompt": f"a red fox<lora:{family}-norm:1>"}
    before = host.generate(**lora)
    host.reload_ui()
    assert host.inspect()["most_hooks"] == 1
    assert np.array_equal(on_and_off(host, **lora), before)


def test_settings_apply_with_no_restart(host, on_and_off):
    host.select("sd1")
    with host.options(fastnorm_backend="naive", fastnorm_channels_last="off"):
        on_and_off(host)
        assert (host.status()["backend"], host.status()["channels_last"]) == ("naive", False)
    with host.options(fastnorm_vae=False):
        assert host.status()["norms"]["vae"] == 0 < host.status()["norms"]["unet"]


def test_override_settings_last_one_generation(host):
    with host.options(fastnorm_enabled=False):
        off = host.generate()
    assert np.array_equal(host.generate(override_settings={"fastnorm_enabled": False}), off)
    assert "FastNorm: False" in host.infotext
    assert sum(host.status()["norms"].values()) == host.inspect()["norms"]


def test_infotext_names_only_changed_settings(host):
    host.generate(override_settings={"fastnorm_vae": False})
    assert "FastNorm: True, FastNorm VAE: False" in host.infotext
    assert "FastNorm backend" not in host.infotext


def test_layers_built_later_follow_the_toggle(host):
    assert host.call("GET", "/probe/build-block") == 2
    with host.options(fastnorm_enabled=False):
        assert host.call("GET", "/probe/build-block") == 0


def test_failure_leaves_the_model_stock(host):
    with host.options(fastnorm_enabled=False):
        stock = host.generate()
        host.call("POST", "/probe/break-patching", params={"broken": True})
    try:
        assert np.array_equal(host.generate(), stock)
        assert "FastNorm: False" in host.infotext
        status = host.status()
    finally:
        host.call("POST", "/probe/break-patching", params={"broken": False})
    assert status["norms"] == {"unet": 0, "vae": 0}
    assert "planted fault" in status["fallback"]
    assert sum("planted fault" in line for line in host.lines_of_ours()) == 1
    host.generate()
    assert "planted fault" not in str(host.status())


def test_attention(host, family, on_and_off):
    on_and_off(host)
    assert host.status()["attention"] == "sdp"
    assert host.inspect()["rules"].keys() >= {"GEGLU", "spatial transformer", "VAE decoder", "UNet block", "upsampler"}
    for options in ({"fastnorm_enabled": False}, {"fastnorm_attention": False}):
        with host.options(**options):
            assert host.status()["attention"] in ("InvokeAI", "Doggettx")
    with host.options(cross_attention_optimization="sub-quadratic"):
        on_and_off(host)
        assert host.status()["attention"] == "sub-quadratic"


def test_token_merging(host, on_and_off):
    host.select("sd1")
    plain = host.generate()
    with host.options(token_merging_ratio=0.3):
        host.call("POST", "/probe/seed")
        assert not np.array_equal(host.generate(), plain)
    assert np.array_equal(on_and_off(host), plain)


def test_pasting_restores_defaults_and_leaves_the_backend(host):
    host.generate()
    infotext = f"{host.infotext}, FastNorm backend: naive"
    with host.options(fastnorm_vae=False):
        assert host.call("GET", "/probe/paste", params={"infotext": infotext}) == {"fastnorm_vae": True}
