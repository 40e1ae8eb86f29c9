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
_MARKS = {"forge": "backend", "reforge": "ldm_patched", "sdnext": "installer.py"}
KIND = INSTALL and next((kind for kind, mark in _MARKS.items() if (INSTALL / mark).exists()), "a1111")
IS_NEO = KIND == "forge" and '"neo"' in (INSTALL / "modules_forge/forge_version.py").read_text()
"""Forge Neo counts as a Forge, but for a few differences."""
_SDNEXT_OPTIONS = {  # the last needs a newer Triton than torch 2.7's
    **{"sd_model_checkpoint": "Diffusers/sd1", "theme_type": "Standard", "offline_mode": True},
    "samples_format": "png",
    "show_progress_type": "Simple",  # the usual preview downloads a model
    "sdnq_dequantize_compile": False,
}
_UNSET = ("PYTHONPATH", "COMMANDLINE_ARGS", "PYTHONDONTWRITEBYTECODE")  # a user's WebUI caches its bytecode
ENVIRONMENT = {
    **{name: value for name, value in os.environ.items() if name not in _UNSET},
    "HF_HUB_OFFLINE": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "PYTHONUNBUFFERED": "1",
    "COLUMNS": "250",  # SD.Next wraps its log
}


def only_on(*kinds):
    return pytest.mark.skipif(KIND not in kinds, reason=f"needs SD_WEBUI_DIR to be a WebUI: {' or '.join(kinds)}")


def python():
    default = INSTALL / "venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    return os.environ.get("SD_WEBUI_PYTHON", str(default))


@functools.cache
def has_card():
    return subprocess.run([python(), "-c", "import torch; exit(torch.cuda.is_available())"]).returncode == 1


def without_a_card(reason):
    return pytest.mark.skipif(bool(INSTALL) and has_card(), reason=reason)


def encode(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def decode(text):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(text))), dtype=float)


PICTURE = encode(np.random.default_rng(0).integers(0, 256, (8, 8, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1))
SMALL = {"steps": 1, "width": 64, "height": 64}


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
        before = self.call("GET", f"/{'sdapi/v1' if KIND == 'sdnext' else 'probe'}/options")  # Forge's leaves out ours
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

    def wait_until_started(self, starts=1, loads_model=True):
        """By its log: a request that arrives too early stops the host from adding its API."""
        deadline = time.monotonic() + 300
        while time.monotonic() < deadline and self.process.poll() is None:
            has_failed = "failed to load" in self.log()
            if has_failed and loads_model:
                break
            is_lazy = KIND in ("forge", "sdnext")  # Forge waits for a request
            has_model = is_lazy or has_failed or re.search("Model.* loaded in", self.log())
            if self.log().count("Startup time") >= starts and has_model:
                with contextlib.suppress(httpx.TransportError):
                    return self.status() if KIND == "sdnext" or has_failed else self.inspect()
            time.sleep(0.3)
        raise AssertionError(f"the WebUI did not start:\n{self.log()[-4000:]}")

    def reload_ui(self):
        starts = self.log().count("Startup time")
        with contextlib.suppress(httpx.TransportError):  # it may close before it answers
            self.client.post("/probe/reload-ui")
        self.wait_until_started(starts + 1)


def plot_of(host, name, values):
    """Return a request for an X/Y/Z plot with one axis, whose reply has the grid and then its cells."""
    axes = [host.call("GET", "/probe/axes").index(name), values, [], *[0, "", []] * 2]
    legend = [False, False, False, 0] if KIND == "reforge" else [False]
    return SMALL | {"script_name": "x/y/z plot", "script_args": [*axes, *legend, True, *[False] * 5, 0, True]}


def make_small_models(data):
    script = "make_pipeline.py" if KIND == "sdnext" else "make_models.py"
    subprocess.run([python(), HERE / script, data], cwd=INSTALL, env=ENVIRONMENT, check=True)


def install(data, checkpoint="sd1", neighbours=(), options=()):
    """The extension is installed as a copy, as a user's would be. `neighbours` come from the WebUI's extensions."""
    shutil.rmtree(data / "extensions", ignore_errors=True)
    if KIND != "sdnext":
        shutil.copytree(HERE / "probe", data / "extensions/probe")
    skipped = shutil.ignore_patterns(".*", "tests", "__pycache__", "build", "node_modules")
    for name, source in {"fastnorm": PROJECT, **{name: INSTALL / "extensions" / name for name in neighbours}}.items():
        shutil.copytree(source, data / "extensions" / name, ignore=skipped)
    usual = {"live_previews_enable": False, "auto_launch_browser": "Disable"}
    usual["sd_model_checkpoint"] = f"{checkpoint}.safetensors"
    usual |= _SDNEXT_OPTIONS if KIND == "sdnext" else {}
    (data / "config.json").write_text(json.dumps(usual | dict(options)))


def running(data, *flags, card=None, **choices):
    install(data, **choices)
    return started(data, *flags, card=card)


@contextlib.contextmanager
def started(data, *flags, card=None, loads_model=True):
    """`card` is the simulated GPU's name and gigabytes, to run on that."""
    launcher = [PROJECT / "tools/simulated_gpu.py", "--card", card[0], "--gigabytes", str(card[1])] if card else []
    if KIND in ("forge", "reforge") and not (card or has_card()):
        flags += ("--always-cpu",)
    if KIND == "forge":  # with --data-dir, it would not serve its own JavaScript
        flags += ("--gradio-allowed-path", INSTALL)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]

    usual = (
        ["--skip-all", "--log", data / "sdnext.log"] if KIND == "sdnext" else ["--skip-prepare-environment", "--api"]
    )
    login = tuple(flags[flags.index("--auth") + 1].split(":")) if "--auth" in flags else None
    command = [python(), *launcher, "launch.py", *usual, "--data-dir", data, "--port", str(port)]
    environment = ({"FASTNORM_CACHE_DIR": str(data / "cache")} if card else {}) | ENVIRONMENT  # not the user's own
    environment.setdefault("NUMBA_CACHE_DIR", str(data / "numba"))  # which outlasts each fresh copy of the extension
    with open(data / "log.txt", "w") as log:
        process = subprocess.Popen([*command, *flags], cwd=INSTALL, env=environment, stdout=log, stderr=log)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", auth=login, timeout=600, trust_env=False) as client:
            webui = WebUI(process, client, data / "log.txt")
            webui.wait_until_started(loads_model=loads_model)
            yield webui
    finally:
        process.kill()
        process.wait()
