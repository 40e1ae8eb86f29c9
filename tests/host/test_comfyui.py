"""The custom node in the real ComfyUI in COMFYUI_DIR, on the solid card, with seeded VAEs of full size."""

import contextlib
import functools
import json
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import httpx
import numpy as np
import pytest
from PIL import Image

from support import browser

from .webui import ENVIRONMENT, HERE, PICTURE, PROJECT, decode

INSTALL = os.environ.get("COMFYUI_DIR")
pytestmark = pytest.mark.skipif(not INSTALL, reason="set COMFYUI_DIR to a ComfyUI to run these")
PYTHON = os.environ.get("COMFYUI_PYTHON", f"{INSTALL}/venv/bin/python")
TILES = "retrying with tiled"


class ComfyUI:
    def __init__(self, client, base):
        self.client, self.base = client, base

    def log(self):
        return (self.base / "log.txt").read_text(errors="replace")

    def post(self, vae, strips=None, picture="small.png", weights="", megabytes=0, frames=0):
        """A picture through the VAE and back. With no `strips`, the workflow lacks our node."""
        source = ["ours" if strips else "probe", 0]
        nodes = {
            "picture": ("LoadImage", {"image": picture}),
            "load": ("VAELoader", {"vae_name": f"{vae}.safetensors"}),
            "probe": ("Probe", {"vae": ["load", 0], "weights": weights, "megabytes": megabytes}),
            "ours": ("FastNormVAE", {"vae": ["probe", 0], "strips": strips or "auto"}),
            "encode": ("VAEEncode", {"pixels": ["picture", 0], "vae": source}),
            "decode": ("VAEDecode", {"samples": ["encode", 0], "vae": source}),
            "save": ("SaveImage", {"images": ["decode", 0], "filename_prefix": "test"}),
        }
        if frames:
            nodes["video"] = "Video", {"picture": ["picture", 0], "frames": frames}
            nodes["encode"][1]["pixels"] = ["video", 0]
        return self.queue(nodes)

    def upscale(self, model, node="FastNormUpscale", **inputs):
        nodes = {
            "picture": ("LoadImage", {"image": "odd.png"}),
            "load": ("UpscaleModelLoader", {"model_name": f"{model}.safetensors"}),
            "upscale": (node, {"upscale_model": ["load", 0], "image": ["picture", 0], **inputs}),
            "save": ("SaveImage", {"images": ["upscale", 0], "filename_prefix": "test"}),
        }
        return self.pictures(functools.partial(self.queue, nodes))

    def queue(self, nodes):
        prompt = {name: {"class_type": kind, "inputs": inputs} for name, (kind, inputs) in nodes.items()}
        reply = self.client.post("/prompt", json={"prompt": prompt})
        assert reply.status_code == 200, reply.text
        return reply.json()["prompt_id"]

    def result(self, job):
        while not (history := self.client.get(f"/history/{job}").json()):
            time.sleep(0.1)
        return history[job]

    def run(self, *args, **kwargs):
        return self.pictures(functools.partial(self.post, *args, **kwargs))

    def pictures(self, post):
        """One below the other."""
        before = len(self.log())
        result = self.result(post())
        self.news = self.log()[before:]
        assert result["status"]["status_str"] == "success", self.news[-3000:]
        files = (self.base / "output" / each["filename"] for each in result["outputs"]["save"]["images"])
        return np.vstack([np.asarray(Image.open(file), float) for file in files])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("comfyui")
    for name in ("models/vae", "models/upscale_models", "input"):
        (folder / name).mkdir(parents=True)
    subprocess.run([PYTHON, HERE / "make_comfy_models.py", folder / "models"], cwd=INSTALL, check=True)
    ours = folder / "custom_nodes/fastnorm"
    shutil.copytree(PROJECT, ours, ignore=shutil.ignore_patterns(".*", "tests", "__pycache__", "build", "node_modules"))
    shutil.copytree(HERE / "comfy_probe", folder / "custom_nodes/probe")
    picture = Image.fromarray(decode(PICTURE).astype(np.uint8))
    picture.save(folder / "input/small.png")
    picture.resize((64, 768)).save(folder / "input/tall.png")
    picture.resize((523, 37)).save(folder / "input/odd.png")  # wider than a tile
    return folder


@contextlib.contextmanager
def started(base, *flags):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    card = [] if "--cpu" in flags else [HERE.parent / "solid_card.py", "--unchecked"]
    usual = ["--base-directory", base, "--port", str(port), "--disable-api-nodes", "--disable-cuda-malloc"]
    usual += ["--disable-async-offload", "--disable-pinned-memory", "--disable-dynamic-vram"]  # the solid card has none
    environment = ENVIRONMENT | {"FASTNORM_CACHE_DIR": str(base / "cache")}
    with open(base / "log.txt", "w") as log:
        command = [PYTHON, *card, "main.py", *usual, "--database-url", "sqlite:///:memory:", *flags]
        process = subprocess.Popen(command, cwd=INSTALL, env=environment, stdout=log, stderr=log)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client:
            comfy = ComfyUI(client, base)
            while "To see the GUI" not in comfy.log():
                assert process.poll() is None, comfy.log()[-3000:]
                time.sleep(0.3)
            yield comfy
    finally:
        process.kill()
        process.wait()


VAES = ("sd", "flux", "flux2", "wan", "overflowing")


@pytest.fixture(scope="module")
def in_fp32(base):
    with started(base, "--fp32-vae") as comfy:
        return {name: comfy.run(name) for name in VAES} | {"video": comfy.run("wan", frames=9)}


@pytest.fixture(scope="class")
def on_a_card(base, in_fp32):
    with started(base, "--fp16-vae") as comfy:
        yield comfy
        assert "FastNorm: " not in comfy.log()
        assert "not by FastNorm" not in comfy.log()


class TestOnACard:
    @pytest.mark.parametrize("strips", ["off", "on"])
    @pytest.mark.parametrize("name", VAES)
    def test_in_fp16(self, on_a_card, in_fp32, match, name, strips):
        match(on_a_card.run(name, strips), in_fp32[name], 0.5, 8)

    @pytest.mark.parametrize("strips", ["off", "on"])
    def test_a_video(self, on_a_card, in_fp32, match, strips):
        match(on_a_card.run("wan", strips, frames=9), in_fp32["video"], 0.5, 8)
        assert "Last decode: 64 x 64" in on_a_card.news

    @pytest.mark.parametrize("model", ["ESRGAN", "Real-ESRGAN", "Compact", "SPAN"])
    def test_an_upscaler_is_untiled(self, on_a_card, match, model):
        match(on_a_card.upscale(model, "Whole"), on_a_card.upscale(model, seamless=False), 0.01, 1)
        assert "with no tiles" in on_a_card.news

    def test_another_upscaler_keeps_the_tiles(self, on_a_card, match):
        match(on_a_card.upscale("RCAN", seamless=False), on_a_card.upscale("RCAN", "ImageUpscaleWithModel"), 1e-9, 0)

    def test_the_vae_that_came_in_is_unchanged_and_overflows(self, on_a_card):
        assert on_a_card.run("overflowing").std() == 0

    def test_where_comfyui_tiles_we_give_the_untiled_picture(self, on_a_card, match):
        run = functools.partial(on_a_card.run, "sd", picture="tall.png")
        untiled = run()
        match(run("auto", megabytes=45), untiled, 0.5, 8)
        assert TILES not in on_a_card.news
        on_a_card.result(on_a_card.post("sd", picture="tall.png", megabytes=45))
        assert TILES in on_a_card.log()

    @pytest.mark.parametrize("weights", ["cast", "offloaded", "patched", "FP8"])
    @pytest.mark.parametrize(("name", "frames"), [("flux", 0), ("wan", 5)])
    def test_weights_as_comfyui_serves_them(self, on_a_card, match, weights, name, frames):
        match(*(on_a_card.run(name, strips, weights=weights, frames=frames) for strips in ("on", None)), 0.5, 8)


def test_on_the_cpu_in_a_browser(base, in_fp32, match, tmp_path):
    """It runs the example workflow, and leaves a screenshot."""
    example = json.loads(Path(PROJECT, "example_workflows/FastNorm VAE.json").read_text())
    with started(base, "--cpu") as comfy:
        match(comfy.run("sd", "auto"), in_fp32["sd"], 0.05, 1)
        job = comfy.post("sd", "on", picture="tall.png")
        time.sleep(1)
        comfy.client.post("/interrupt")
        assert "execution_interrupted" in str(comfy.result(job)["status"]["messages"])

        comfy.client.post("/settings", json={"Comfy.TutorialCompleted": True})
        shutil.copy(base / "input/small.png", base / "input/example.png")
        shutil.copy(base / "models/vae/sd.safetensors", base / "models/vae/sdxl_vae.safetensors")
        with browser.page_at(str(comfy.client.base_url), viewport={"width": 1400, "height": 620}) as page:
            page.wait_for_function("window.app?.graph && window.app.vueAppReady")
            page.evaluate("example => app.loadGraphData(example)", example)
            page.evaluate("app.queuePrompt(0)")
            page.get_by_text("Last decode: 64 x 64, whole, float32").wait_for()
            page.wait_for_timeout(1500)
            page.screenshot(path=tmp_path / "comfyui.png")
            assert browser.errors_of_ours(page) == []
