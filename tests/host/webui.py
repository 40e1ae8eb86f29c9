"""Start the WebUI in SD_WEBUI_DIR on a data folder of its own, and drive it through its API."""

import base64
import contextlib
import functools
import io
import json
import os
import re
import shutil
import socket
import subprocess
import time
from pathlib import Path

import httpx
import numpy as np
import pytest
from PIL import Image

HERE = Path(__file__).parent
PROJECT = HERE.parent.parent
INSTALL = os.environ.get("SD_WEBUI_DIR") and Path(os.environ["SD_WEBUI_DIR"]).absolute()
KIND = INSTALL and next(
    (kind for kind, folder in {"forge": "backend", "reforge": "ldm_patched"}.items() if (INSTALL / folder).is_dir()),
    "a1111",
)
_UNSET = ("PYTHONPATH", "COMMANDLINE_ARGS", "PYTHONDONTWRITEBYTECODE")  # a user's WebUI caches its bytecode
ENVIRONMENT = {
    **{name: value for name, value in os.environ.items() if name not in _UNSET},
    "HF_HUB_OFFLINE": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "PYTHONUNBUFFERED": "1",
}


def only_on(*kinds):
    return pytest.mark.skipif(KIND not in kinds, reason=f"needs SD_WEBUI_DIR to be a WebUI: {' or '.join(kinds)}")


def python():
    default = INSTALL / "venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    return os.environ.get("SD_WEBUI_PYTHON", str(default))


@functools.cache
def has_card():
    return subprocess.run([python(), "-c", "import torch; exit(torch.cuda.is_available())"]).returncode == 1


def encode(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def decode(text):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(text))), dtype=float)


PICTURE = encode(np.random.default_rng(0).integers(0, 256, (8, 8, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1))


def differs(a, b):
    """By far more than the tolerance, so a feature that FastNorm dropped could not pass."""
    return np.abs(a - b).mean() > 3


class WebUI:
    def __init__(self, process, client, log_file):
        self.process, self.client, self.log_file = process, client, log_file

    def log(self):
        return self.log_file.read_text(errors="replace")

    def lines_of_ours(self):
        return [line for line in self.log().splitlines() if "FastNorm: " in line and "FastNorm: building" not in line]

    def call(self, method, path, **kwargs):
        response = self.client.request(method, path, **kwargs)
        assert response.status_code == 200, f"{response.text}\n{self.log()[-4000:]}"
        return response.json()

    def status(self):
        return self.call("GET", "/fastnorm/v1/status")

    def panel(self):
        return self.call("GET", "/fastnorm/panel/state")

    def inspect(self):
        return self.call("GET", "/probe/inspect")

    def set(self, **options):
        self.call("POST", "/sdapi/v1/options", json=options)

    def select(self, checkpoint):
        self.set(sd_model_checkpoint=f"{checkpoint}.safetensors")

    @contextlib.contextmanager
    def options(self, **options):
        before = self.call("GET", "/probe/options")  # Forge's own route leaves out extensions' settings
        self.set(**options)
        try:
            yield
        finally:
            self.set(**{key: before[key] for key in options})

    def generate(self, **request):
        """Return the picture, and keep its infotext."""
        defaults = {"prompt": "a red fox", "seed": 1, "steps": 4, "width": 64, "height": 64, "sampler_name": "Euler"}
        route = "img2img" if "init_images" in request else "txt2img"
        reply = self.call("POST", f"/sdapi/v1/{route}", json=defaults | request)
        self.infotext = json.loads(reply["info"])["infotexts"][0]
        return decode(reply["images"][0])

    def wait_until_started(self, starts=1):
        """By its log: a request that arrives too early stops the host from adding its API."""
        deadline = time.monotonic() + 300
        while time.monotonic() < deadline and self.process.poll() is None and "failed to load" not in self.log():
            has_model = KIND == "forge" or re.search("Model.* loaded in", self.log())  # Forge waits for a request
            if self.log().count("Startup time") >= starts and has_model:
                with contextlib.suppress(httpx.TransportError):
                    return self.inspect()
            time.sleep(0.3)
        raise AssertionError(f"the WebUI did not start:\n{self.log()[-4000:]}")

    def reload_ui(self):
        starts = self.log().count("Startup time")
        with contextlib.suppress(httpx.TransportError):  # it may close before it answers
            self.client.post("/probe/reload-ui")
        self.wait_until_started(starts + 1)


def make_small_models(data):
    subprocess.run([python(), HERE / "make_models.py", data], cwd=INSTALL, env=ENVIRONMENT, check=True)


def install(data, checkpoint="sd1", neighbours=(), options=()):
    """The extension is installed as a copy, as a user's would be. `neighbours` come from the WebUI's extensions."""
    shutil.rmtree(data / "extensions", ignore_errors=True)
    shutil.copytree(HERE / "probe", data / "extensions/probe")
    skipped = shutil.ignore_patterns(".*", "tests", "__pycache__", "build", "node_modules")
    for name, source in {"fastnorm": PROJECT, **{name: INSTALL / "extensions" / name for name in neighbours}}.items():
        shutil.copytree(source, data / "extensions" / name, ignore=skipped)
    usual = {"live_previews_enable": False, "auto_launch_browser": "Disable"}
    usual["sd_model_checkpoint"] = f"{checkpoint}.safetensors"
    (data / "config.json").write_text(json.dumps(usual | dict(options)))


def running(data, *flags, **choices):
    install(data, **choices)
    return started(data, *flags)


@contextlib.contextmanager
def started(data, *flags):
    if KIND != "a1111" and not has_card():
        flags += ("--always-cpu",)
    if KIND == "forge":  # with --data-dir, it would not serve its own JavaScript
        flags += ("--gradio-allowed-path", INSTALL)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]

    command = [python(), "launch.py", "--skip-prepare-environment", "--api", "--data-dir", data, "--port", str(port)]
    with open(data / "log.txt", "w") as log:
        process = subprocess.Popen([*command, *flags], cwd=INSTALL, env=ENVIRONMENT, stdout=log, stderr=log)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client:
            webui = WebUI(process, client, data / "log.txt")
            webui.wait_until_started()
            yield webui
    finally:
        process.kill()
        process.wait()
