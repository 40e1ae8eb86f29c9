"""A VAE that overflows fp16, and one that lacks memory, in a real WebUI on the simulated GPU."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from support import models

from .webui import IS_NEO, KIND, PICTURE, decode, has_card, only_on, running, without_a_card

pytestmark = only_on("a1111", "forge")
IN_FP32, IN_FP16 = {"a1111": (["--no-half-vae"], []), "forge": (["--vae-in-fp32"], ["--vae-in-fp16"])}.get(
    KIND, ((), ())
)
REQUESTS = {"txt2img": {"steps": 2}, "img2img": {"init_images": [PICTURE], "denoising_strength": 0.6, "steps": 4}}
_TALL = {"width": 64, "height": 256, "steps": 2}  # Hypertile cuts no tile under 128 pixels
_HYPERTILE = {"hypertile_enable_vae": True, "hypertile_swap_size_vae": 0, "hypertile_max_tile_vae": 128}
_DOGGETTX = {"cross_attention_optimization": "Doggettx", "fastnorm_attention": False}
UNDER_OTHERS = {  # in this order, as Hypertile leaves its wrappers behind
    "Hypertile": _TALL | {"override_settings": _HYPERTILE},
    "Hypertile, img2img": REQUESTS["img2img"] | _TALL | {"override_settings": _HYPERTILE, "steps": 4},
    "after Hypertile": _TALL,
    "lora_functional": {
        "steps": 2,
        "prompt": "a fox<lora:sd1-conv:0.5>",
        "override_settings": {"lora_functional": True},
    },
    "Doggettx": REQUESTS["img2img"] | {"override_settings": _DOGGETTX},
    "sub-quadratic": REQUESTS["img2img"] | {"override_settings": {"cross_attention_optimization": "sub-quadratic"}},
}
if KIND != "a1111":  # Forge has no Hypertile, and Neo has no lora_functional either
    UNDER_OTHERS = {} if IS_NEO else {"lora_functional": {"steps": 1, "override_settings": {"lora_functional": True}}}
SIGNS_OF_A_RETRY = ("NaNs was produced", "retrying with tiled")


@pytest.fixture(scope="module")
def start(request):
    data = request.getfixturevalue("data" if KIND == "a1111" else "full_data")
    usual, file = (
        data / f"models/VAE/{'other' if KIND == 'a1111' else 'full-size'}.safetensors",
        "overflowing.safetensors",
    )
    save_file(models.overflowing(load_file(usual)), usual.with_name(file))
    options = {"sd_vae": file} if KIND == "a1111" else {"forge_additional_modules": [str(usual.with_name(file))]}
    choices = {"options": options, "checkpoint": "sd1" if KIND == "a1111" else "sd15"}
    return lambda flags: running(data, *flags, card=None if has_card() else ("RTX 3060", 12), **choices)


@pytest.fixture(scope="module")
def in_fp32(start):
    with start(IN_FP32) as host, host.options(fastnorm_enabled=False):
        if KIND == "a1111":  # whose autocast would round even this VAE's encoder to fp16
            host.set(fastnorm_half_mode=True)
        return {name: host.generate(**request) for name, request in (REQUESTS | UNDER_OTHERS).items()}


@pytest.fixture(scope="module")
def host(start, in_fp32):
    with start(IN_FP16) as webui:
        yield webui


@pytest.mark.parametrize("name", REQUESTS)
def test_an_overflowing_vae_gives_its_picture_with_no_retry(host, in_fp32, match, name):
    match(host.generate(**REQUESTS[name]), in_fp32[name], 0.5, 8)
    status = host.status()
    assert status["dtypes"]["vae"] == "float16"
    assert status["last_decode"] | {"bytes": 0} == {
        "width": 64,
        "height": 64,
        "dtype": "float16",
        "scaled": True,
        "rung": "whole",
        "strips": 0,
        "parked": 0,
        "moved": 0,
        "bytes": 0,
        "why_not": None,
    }
    assert not any(sign in host.log() for sign in SIGNS_OF_A_RETRY)


@pytest.mark.parametrize("name", UNDER_OTHERS)
def test_it_does_so_under_other_peoples_code_and_in_strips(host, in_fp32, match, name):
    for choice in ("off", "on"):
        with host.options(fastnorm_low_memory=choice):
            match(host.generate(**UNDER_OTHERS[name]), in_fp32[name], 0.5, 8)
            last = host.status()["last_decode"]
            assert (last["scaled"], bool(last["strips"]), last.get("lost")) == (True, choice == "on", None)
            assert host.panel()["headline"]["lamp"] == "on"
    assert not any(sign in host.log() for sign in SIGNS_OF_A_RETRY)
    assert ("Hypertile VAE" in host.infotext) == name.startswith("Hypertile")


@without_a_card("it fills the simulated GPU")
@pytest.mark.parametrize(("name", "share"), [("txt2img", 0.9), ("txt2img", 0.3), ("img2img", 0.3)])
def test_with_too_little_memory_for_stock_the_picture_is_the_untiled_one(host, match, name, share):
    """Strips that all stay on the card need 0.4 of the whole's memory at least. Below that, Forge makes room."""
    request = REQUESTS[name] | {"width": 64, "height": 1024, "steps": 1 if name == "txt2img" else 2}
    untiled = host.generate(**request)
    host.call("POST", "/probe/starve-vae", params={"megabytes": share * host.status()["last_decode"]["bytes"] / 2**20})
    try:
        match(host.generate(**request), untiled, 0.2 if name == "txt2img" else 0.5, 8)
        expected = ("strips", "parked") if share > 0.4 else ("whole",) if KIND == "forge" else ("parked",)
        assert host.status()["last_decode"]["rung"] in expected
        assert not any(sign in host.log() for sign in SIGNS_OF_A_RETRY)
    finally:
        host.call("POST", "/probe/starve-vae", params={"megabytes": 0})


@without_a_card("it fills the simulated GPU")
def test_stock_fails_or_tiles_there_and_too_little_even_for_strips_leaves_the_webui_working(host):
    request = {"width": 64, "height": 512, "steps": 1, "sampler_name": "Euler", "prompt": "a fox", "seed": 1}
    expected = host.generate(**request)
    needed = host.status()["last_decode"]["bytes"] / 2**20
    for is_on, share in ((False, 0.5), (True, 0.03)):
        host.call("POST", "/probe/starve-vae", params={"megabytes": share * needed})
        with host.options(fastnorm_enabled=is_on):
            reply = host.client.post("/sdapi/v1/txt2img", json=request, headers={"Connection": "close"})
        host.call("POST", "/probe/starve-vae", params={"megabytes": 0})
        if is_on and KIND == "forge":  # which makes room when asked
            assert np.abs(decode(reply.json()["images"][0]) - expected).mean() < 0.2
            continue
        assert reply.status_code == 500 or "retrying with tiled" in host.log()
        assert ("even in strips" in reply.text + host.log()) == is_on
        assert reply.status_code == 200 or "failed" in host.status()["last_decode"]["why_not"]
    assert (host.generate(**request) == expected).all()


@only_on("forge")
@without_a_card("it fills the simulated GPU")
def test_forge_keeps_its_unet_beside_a_decode_that_fits(host):
    """It unloads models until it has what the VAE asks for, and its own reserve, which is set to nothing here.

    At this size Forge's own VAE asks for 340 MB, and FastNorm for `runner.vae.LITTLE`.
    """
    request = {"width": 256, "height": 320, "steps": 1, "sampler_name": "Euler"}
    for is_on in (True, False):
        with host.options(fastnorm_enabled=is_on):
            host.generate(steps=1)
            host.call("POST", "/probe/starve-forge", params={"megabytes": 300})
            before = len(host.log())
            host.generate(**request)
            assert ("Unload model" in host.log()[before:]) != is_on
            host.call("POST", "/probe/starve-forge", params={"megabytes": 0})


def test_a_long_decode_shows_its_progress_and_stops_at_interrupt(host):
    request = {"width": 64, "height": 64, "steps": 1, "sampler_name": "Euler", "n_iter": 2, "seed": 5}
    host.call("POST", "/probe/slow-decode", params={"seconds": 0.04})
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(host.call, "POST", "/sdapi/v1/txt2img", json=request)
        while not job.done():
            progress = host.call("GET", "/sdapi/v1/progress")
            if progress["state"]["job_no"] == 1 and "Decoding" in (progress["textinfo"] or ""):
                host.call("POST", "/sdapi/v1/interrupt")
            time.sleep(0.1)
    host.call("POST", "/probe/slow-decode", params={"seconds": 0})
    assert [decode(picture).std() > 10 for picture in job.result()["images"]] == [True]
    assert host.status()["last_decode"] == {"why_not": "it was stopped", "stopped": True}
    assert host.generate(steps=1).std() > 10


def test_measuring_an_overflowing_vae_leaves_it_in_half_precision(host):
    with host.options(fastnorm_vae=False):
        host.call("PUT", "/fastnorm/panel/measurement", params={"size": 128})
        while (measurement := host.panel()["measurement"])["phase"] in ("waiting", "running"):
            time.sleep(1)
        assert "the VAE overflows" in measurement["recommendation"]
        assert (host.status()["dtypes"]["vae"], "NaNs was produced" in host.log()) == ("float16", False)


def test_stock_does_overflow(host):
    """Last, as A1111 then keeps its VAE in float32."""
    picture = host.generate(steps=1, override_settings={"fastnorm_enabled": False})
    assert picture.std() == 0 or "NaNs was produced" in host.log()
    assert host.status()["last_decode"] == {"why_not": "FastNorm was off for the VAE"}
