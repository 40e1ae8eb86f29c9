"""Start the real ComfyUI in COMFYUI_DIR on a folder of seeded models, and post workflows to it."""

import contextlib
import os
import shutil
import socket
import subprocess
import time

import httpx
import numpy as np
from PIL import Image

from .webui import ENVIRONMENT, HERE, PICTURE, PROJECT, decode

INSTALL = os.environ.get("COMFYUI_DIR")
PYTHON = os.environ.get("COMFYUI_PYTHON", f"{INSTALL}/venv/bin/python")
SWITCH = "FastNorm.EveryWorkflow"


def fill(folder):
    """Write the models, the pictures and the custom nodes."""
    for kind in ("vae", "upscale_models", "diffusion_models", "controlnet", "loras", "checkpoints", "../input"):
        (folder / "models" / kind).mkdir(parents=True)
    subprocess.run([PYTHON, HERE / "make_comfy_models.py", folder / "models"], cwd=INSTALL, check=True)
    ours = folder / "custom_nodes/fastnorm"
    shutil.copytree(PROJECT, ours, ignore=shutil.ignore_patterns(".*", "tests", "__pycache__", "build", "node_modules"))
    shutil.copytree(HERE / "comfy_probe", folder / "custom_nodes/probe")
    picture = Image.fromarray(decode(PICTURE).astype(np.uint8))
    sizes = {
        "small": picture.size,
        "example": (192, 192),
        "tall": (64, 768),
        "odd": (523, 37),
    }  # the last is wider than a tile
    for name, size in sizes.items():
        picture.resize(size).save(folder / f"input/{name}.png")


def saving(source, **nodes):
    """Return a workflow with these nodes that saves the picture of `source`. Each is a class and its inputs."""
    return nodes | {"save": ("SaveImage", {"images": [source, 0], "filename_prefix": "test"})}


class ComfyUI:
    def __init__(self, client, base):
        self.client, self.base, self.news = client, base, ""

    def log(self):
        return (self.base / "log.txt").read_text(errors="replace")

    def queue(self, nodes, **request):
        prompt = {name: {"class_type": kind, "inputs": inputs} for name, (kind, inputs) in nodes.items()}
        reply = self.client.post("/prompt", json={"prompt": prompt, **request})
        assert reply.status_code == 200, reply.text
        return reply.json()["prompt_id"]

    def result(self, job):
        while not (history := self.client.get(f"/history/{job}").json()):
            assert "Exception in thread" not in self.log(), self.log()[-3000:]
            time.sleep(0.05)
        return history[job]

    def run(self, nodes):
        """Return the saved pictures, one below the other. `news` is then what the console has said meanwhile."""
        before = len(self.log())
        result = self.result(self.queue(nodes))
        self.news = self.log()[before:]
        assert result["status"]["status_str"] == "success", self.news[-3000:]
        files = (self.base / "output" / each["filename"] for each in result["outputs"]["save"]["images"])
        return np.vstack([np.asarray(Image.open(file), float) for file in files])

    @contextlib.contextmanager
    def switched_on(self):
        self.client.post(f"/settings/{SWITCH}", json=True)
        try:
            yield
        finally:
            self.client.post(f"/settings/{SWITCH}", json=False)


@contextlib.contextmanager
def started(base, *flags, pages=False):
    """It runs on the simulated GPU, unless a flag is --cpu. With `pages`, the probe stands in for dynamic VRAM."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    card = [] if "--cpu" in flags else [PROJECT / "tools/simulated_gpu.py", "--unchecked"]
    usual = ["--base-directory", base, "--port", str(port), "--disable-api-nodes", "--disable-cuda-malloc"]
    usual += [
        "--disable-async-offload",
        "--disable-pinned-memory",
        "--disable-dynamic-vram",
    ]  # the simulated GPU has none
    environment = ENVIRONMENT | {"PROBE_PAGES": "1" * pages}
    with open(base / "log.txt", "w") as log:
        command = [PYTHON, *card, "main.py", *usual, "--database-url", "sqlite:///:memory:", *flags]
        process = subprocess.Popen(command, cwd=INSTALL, env=environment | _caches(), stdout=log, stderr=log)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client:
            comfy = ComfyUI(client, base)
            while "To see the GUI" not in comfy.log():
                assert process.poll() is None, comfy.log()[-3000:]
                time.sleep(0.3)
            assert "IMPORT FAILED): " + str(base) not in comfy.log(), comfy.log()[-5000:]
            yield comfy
    finally:
        process.kill()
        process.wait()


def _caches():
    """The fixture for kernels' caches sets these after `ENVIRONMENT` was read."""
    return {name: os.environ[name] for name in ("FASTNORM_CACHE_DIR", "TEST_BUILDS")}
