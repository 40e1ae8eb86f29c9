"""In a real Forge, Neo or reForge, on a seeded SD 1.5 and SDXL of full size."""

import numpy as np
import pytest

from . import full_size
from .webui import IS_NEO, KIND, PICTURE, decode, differs, has_card, only_on, running

pytestmark = only_on("forge", "reforge")
QUICK = {"steps": 2}
LORA = {"prompt": "a red fox<lora:sd15-lora:1>", **QUICK}


@pytest.fixture(scope="class")
def host(request, full_data):
    with running(full_data, *request.cls.flags, checkpoint="sd15") as webui:
        yield webui
        assert webui.lines_of_ours() == []
        # On a CPU, some of Neo's own scripts fail to load, also after Reload UI.
        assert ("lib_patch" if IS_NEO else "Traceback") not in webui.log().partition("Startup time")[2]


@pytest.fixture(scope="class")
def plain(host):
    return host.generate(**QUICK)


class TestWithNoFlag:
    flags = ()

    def test_txt2img(self, host, plain, on_and_off):
        assert np.array_equal(on_and_off(host, **QUICK), plain)
        status = host.status()
        assert (status["model"], status["norms"]) == ("sd15.safetensors", {"unet": 61, "vae": 52})
        assert (status["fallback"], status["half_mode"]) == (None, False)
        assert host.inspect()["fused_blocks"] == 22
        assert host.inspect()["rules"]["before layer"] > 282  # the UNet's convolutions and linear layers, and the VAE's

    def test_every_counted_norm_runs_on_our_operation(self, host, plain):
        host.call("GET", "/probe/counts")
        host.generate(steps=1)
        assert host.call("GET", "/probe/counts")["norms"] == 61 + 30  # the encoder has the VAE's other 22

    def test_img2img(self, host, on_and_off):
        on_and_off(host, init_images=[PICTURE], denoising_strength=0.6, width=72, **QUICK)

    def test_lora(self, host, plain, on_and_off):
        assert differs(on_and_off(host, **LORA), plain)
        assert np.array_equal(host.generate(**QUICK), plain)

    def test_a_lora_taken_out_after_the_toggle_gives_stock_bits(self, host):
        with host.options(fastnorm_enabled=False):
            stock = host.generate(**QUICK)
        host.generate(**LORA)
        with host.options(fastnorm_enabled=False):
            assert np.array_equal(host.generate(**QUICK), stock)
            assert host.inspect()["channels_last"] == host.inspect()["ours"] == 0

    def test_override_settings_last_one_generation(self, host):
        host.generate(override_settings={"fastnorm_enabled": False}, steps=1)
        assert "FastNorm: False" in host.infotext
        assert host.status()["norms"]["unet"] == 61

    def test_built_in_freeu(self, host, on_and_off):
        freeu = {"FreeU Integrated" + " (SD 1.x, SD 2.x, SDXL)" * (KIND == "forge"): {"args": [True, 2, 2, 0.2, 0.2]}}
        wide = {"width": 128, **QUICK}  # it divides by zero on a map of one pixel
        assert differs(on_and_off(host, alwayson_scripts=freeu, **wide), host.generate(**wide))

    def test_built_in_controlnet(self, host, plain, on_and_off):
        if IS_NEO and not has_card():
            pytest.skip("Neo's ControlNet does not load without a card")
        model = host.call("GET", "/controlnet/model_list")["model_list"][-1]
        unit = {"enabled": True, "model": model, "module": "None", "image": PICTURE}
        control = {"alwayson_scripts": {"ControlNet": {"args": [unit]}}, **QUICK}
        host.call("GET", "/probe/counts")
        assert differs(on_and_off(host, **control), plain)
        assert host.call("GET", "/probe/counts")["norms"] == 2 * (61 + 27) + 30

    def test_our_upscalers(self, host):
        request = {"image": PICTURE, "upscaler_1": "FIR Kaiser", "upscaling_resize": 2}
        assert decode(host.call("POST", "/sdapi/v1/extra-single-image", json=request)["image"]).shape == (128, 128, 3)

    def test_reload_ui(self, host, plain):
        host.reload_ui()
        assert sum("FIR" in upscaler["name"] for upscaler in host.call("GET", "/sdapi/v1/upscalers")) == 3
        assert np.array_equal(host.generate(**QUICK), plain)
        assert host.inspect()["most_hooks"] == 1

    def test_vae_switch(self, host, plain, on_and_off, full_data):
        file = full_data / "models/VAE/full-size.safetensors"
        with host.options(**{"forge_additional_modules": [str(file)]} if KIND == "forge" else {"sd_vae": file.name}):
            assert differs(on_and_off(host, **QUICK), plain)


class TestWithForceFp16:
    """On a CPU, both hosts then store the UNet in fp16, and cast each weight to fp32 as it is used."""

    flags = ("--force-fp16", "--unet-in-fp16") if KIND == "reforge" else ("--force-fp16",)

    def test_cast_weights(self, host, plain, on_and_off):
        assert differs(on_and_off(host, **LORA), plain)
        assert (host.status()["dtypes"]["unet"], host.status()["half_mode"]) == ("float16", True)

    @only_on("forge")
    def test_online_lora_on_fp8_weights(self, host, plain, on_and_off):
        host.call("POST", "/probe/storage", params={"choice": "float8-e4m3fn (fp16 LoRA)"})
        assert differs(on_and_off(host, **LORA), host.generate(**QUICK))
        assert "Using online LoRAs in FP16: True" in host.log()
        assert any("FP8" in advice["text"] for advice in host.panel()["advice"])


@only_on("forge")
def test_sdxl(data, on_and_off):
    full_size.write_sdxl(data)
    with running(data, "--force-fp16", checkpoint="sdxl") as host:  # in float32 it would take 20 GB
        on_and_off(host, width=128, **QUICK)
        assert (host.status()["model"], host.status()["norms"]) == ("sdxl.safetensors", {"unet": 46, "vae": 52})
        assert host.inspect()["fused_blocks"] == 17
        assert host.lines_of_ours() == []
    (data / "models/Stable-diffusion/sdxl.safetensors").unlink()


def test_the_panel_needs_the_uis_login(full_data):
    with running(full_data, "--gradio-auth", "ann:se", checkpoint="sd15") as host:
        assert host.client.get("/fastnorm/panel/state").status_code == 401
        host.client.post("/login", data={"username": "ann", "password": "se"})
        assert host.panel()["status"]["enabled"]
