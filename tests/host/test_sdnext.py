"""In a real SD.Next, on a small seeded diffusers pipeline."""

import subprocess
import time

import numpy as np
import pytest

from . import webui
from .webui import PICTURE, differs, only_on, running

pytestmark = only_on("sdnext")


@pytest.fixture(scope="module")
def host(data):
    with running(data, "--auth", "ann:se") as started:
        yield started
        assert "lib_patch" not in started.log(), "a traceback passed through FastNorm"


def on_and_off(host, **request):
    request = {"width": 256, "height": 256, **request}  # large enough for every rewrite
    on = host.generate(**request)
    assert host.status()["norms"] == {"unet": 21, "vae": 36}
    assert host.status()["packed_bytes"] > 0
    with host.options(fastnorm_enabled=False):
        off = host.generate(**request)
        assert host.status()["norms"] == {"unet": 0, "vae": 0}
    assert off.std() > 10, "a flat picture proves nothing"
    assert np.abs(on - off).max() <= 1
    return on


def test_the_installer_runs_as_sdnext_runs_it(host, data):
    folder, variables = data / "extensions/fastnorm", webui.ENVIRONMENT | {"PYTHONPATH": str(webui.INSTALL)}
    subprocess.run([webui.python(), "install.py"], cwd=folder, env=variables, check=True)


def test_txt2img_and_a_lora(host):
    plain = on_and_off(host)
    assert differs(on_and_off(host, prompt="a red fox<lora:sd1-lora:1>"), plain)
    assert np.abs(on_and_off(host) - plain).max() <= 1
    assert "FastNorm: False" in host.infotext
    assert host.lines_of_ours() == []


def test_img2img(host):
    on_and_off(host, init_images=[PICTURE], denoising_strength=0.6)


def test_hires_fix_with_our_upscaler(host):
    assert [upscaler["name"] for upscaler in host.call("GET", "/sdapi/v1/upscalers")].count("FIR Lanczos") == 1
    hires = {"enable_hr": True, "hr_resize_mode": 1, "hr_scale": 2, "hr_force": True, "hr_second_pass_steps": 2}
    assert on_and_off(host, width=128, height=128, hr_upscaler="FIR Lanczos", **hires).shape == (256, 256, 3)


def test_a_notice_reaches_the_log(host):
    with host.options(fastnorm_half_mode=True):
        host.generate(steps=2)
    assert "FastNorm: half mode is ignored" in host.log()


def test_the_panel_measures_behind_the_login(host):
    assert host.client.get("/fastnorm/v1/status", auth=None).status_code == 401
    assert host.client.get("/fastnorm/panel/state").status_code == 401
    host.client.post("/login", data={"username": "ann", "password": "se"})
    host.call("PUT", "/fastnorm/panel/measurement", params={"size": 128})
    while (measurement := host.panel()["measurement"])["phase"] in ("waiting", "running"):
        time.sleep(1)
    assert measurement["phase"] == "done", measurement["message"]
    assert [len(result["rows"]) for result in measurement["results"]] == [3, 3]
    assert "WebUI:** SD.Next" in host.call("GET", "/fastnorm/panel/report")
