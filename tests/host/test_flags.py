"""--force-fp16 beside the host's other flags. Each test starts a WebUI."""

import subprocess

import httpx
import numpy as np
import pytest

from . import webui
from .test_pictures import INPAINT
from .webui import differs, only_on, running

pytestmark = only_on("a1111")
STATUS, PANEL = "/fastnorm/v1/status", "/fastnorm/panel/state"


def about_the_flag(host):
    return [line for line in host.lines_of_ours() if "--force-fp16" in line]


def test_no_half_vae_and_medvram(data, on_and_off):
    with running(data, "--force-fp16", "--no-half-vae", "--medvram") as host:
        for checkpoint in ("sd1-inpainting", "sdxl", "sd1"):
            host.select(checkpoint)
            on_and_off(host, **INPAINT)
            assert host.status()["dtypes"] == {"unet": "float16", "vae": "float32"}
        assert host.status()["half_mode"]
        assert about_the_flag(host) == []
        with host.options(lora_functional=True):
            on_and_off(host, prompt="a red fox<lora:sd1-norm:1>")


def test_upcast_sampling(data, on_and_off):
    """Without half mode, the stock host cannot run this flag on a CPU."""
    with running(data, "--upcast-sampling", "--force-fp16") as host:
        on_and_off(host)
        on_and_off(host, prompt="a red fox<lora:sd1-norm:1>")


def test_lowvram(data, on_and_off):
    with running(data, "--lowvram", "--no-half") as host:
        for checkpoint in ("sd1", "sdxl"):
            host.select(checkpoint)
            on_and_off(host, prompt=f"a red fox<lora:{checkpoint}-conv:1>")


def test_no_half_wins(data, on_and_off):
    with running(data, "--force-fp16", "--no-half") as host:
        for checkpoint in ("sd1", "sdxl"):
            host.select(checkpoint)
            on_and_off(host)
        assert host.status()["dtypes"] == {"unet": "float32", "vae": "float32"}
        assert about_the_flag(host) == ["FastNorm: --force-fp16 conflicts with --no-half, and is ignored."]


def test_a_torch_without_half_operations(data, on_and_off):
    with running(data, "--force-fp16") as host:
        if not any("runs in fp32" in line for line in about_the_flag(host)):
            pytest.skip("needs a WebUI on torch 2.1.2 and a CPU")
        for checkpoint in ("sdxl", "sd1"):
            host.select(checkpoint)
            on_and_off(host, **INPAINT)
            assert host.status()["dtypes"] == {"unet": "float32", "vae": "float32"}
        host.reload_ui()
        on_and_off(host, prompt="a red fox<lora:sd1-conv:1>")
        assert len(about_the_flag(host)) == 1


def test_fp8_weights(data, on_and_off):
    with running(data, "--force-fp16") as host:
        with host.options(fp8_storage="Enable"):
            for checkpoint in ("sdxl", "sd1"):
                host.select(checkpoint)
                on_and_off(host)
            lora = {"prompt": "a red fox<lora:sd1-conv:1>"}
            host.generate(**lora)  # the host's first step with a LoRA uses its weights before they are rounded to FP8
            on_and_off(host, **lora)
            on_and_off(host, **INPAINT)
            assert host.status()["dtypes"]["unet"] == "float8_e4m3fn"
        (line,) = about_the_flag(host)
        assert "FP8" in line
        assert "casting stays on" in line
        on_and_off(host)
        assert host.status()["half_mode"]


@pytest.mark.parametrize(
    "flags",
    [("--api-auth", "x:y,ann:se"), ("--gradio-auth", "ann:se"), ("--nowebui", "--api-auth", "ann:se")],
    ids=["api", "gradio", "nowebui"],
)
def test_status_needs_a_login(data, flags):
    with (
        running(data, "--force-fp16", *flags) as host,
        httpx.Client(base_url=host.client.base_url, timeout=600, trust_env=False) as visitor,
    ):
        assert visitor.get(STATUS).status_code == 401
        assert visitor.get(STATUS, auth=("ann", "wrong")).status_code == 401
        assert visitor.get(STATUS, auth=("ann", "se")).json()["norms"]["unet"] > 0
        assert visitor.get(PANEL).status_code == {"--api-auth": 200, "--gradio-auth": 401, "--nowebui": 404}[flags[0]]
        if "--gradio-auth" in flags:
            visitor.post("/login", data={"username": "ann", "password": "se"})
            assert visitor.get(STATUS).status_code == visitor.get(PANEL).status_code == 200


def test_the_installer_builds_the_kernels_once_and_the_first_picture_builds_none(data, tmp_path, monkeypatch):
    monkeypatch.setitem(webui.ENVIRONMENT, "NUMBA_CACHE_DIR", str(tmp_path / "numba"))
    environment = webui.ENVIRONMENT | {"PYTHONPATH": str(webui.INSTALL), "FASTNORM_CACHE_DIR": str(tmp_path)}
    webui.install(data)
    command = [webui.python(), data / "extensions/fastnorm/install.py"]
    printed = [subprocess.check_output(command, cwd=webui.INSTALL, env=environment, text=True) for _ in range(2)]
    assert ("passed its self-check" if webui.has_card() else "kernels are built") in printed[0]
    assert printed[1] == ""
    with webui.started(data, "--no-half") as host:
        host.generate(width=256, height=256, steps=1)
        assert "FastNorm: building" not in host.log()


def test_transformer_blocks_as_on_a_card(data, on_and_off):
    with running(data, "--no-half") as host:
        for family in ("sd1", "sdxl"):
            host.select(family)
            with host.options(fastnorm_enabled=False):  # so that the model is patched anew afterwards
                calls = host.call("POST", "/probe/leave-out-cpu-hooks")
                assert host.status()["norms"]["unet"] == 0
            plain = host.generate()
            assert host.call("POST", "/probe/leave-out-cpu-hooks") == calls
            for extra in (f"<lora:{family}-linear:1>", "<hypernet:seeded:1>"):
                assert differs(on_and_off(host, prompt=f"a red fox{extra}"), plain)
            assert host.call("POST", "/probe/leave-out-cpu-hooks") > calls
            assert np.array_equal(host.generate(), plain)
