"""Record what a release stores in a real A1111: its entries in config.json, and its pictures' infotexts.

SD_WEBUI_DIR=... PYTHONPATH=tests python tests/webui/releases/make.py RELEASE CHECKOUT DATA_FOLDER
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from host import webui

CHANGED = {"backend": "cpu", "vae": False, "channels_last": "off", "pack": False, "attention": False}
CHOICES = {
    "defaults": {},
    "changed": CHANGED | {"low_memory": "on"},
    "for a card": {"backend": "cuda", "channels_last": "on", "fp16_sums": True, "half_mode": True, "low_memory": "off"},
    "naive": {"backend": "naive"},
    "off": {"enabled": False},
    "upscaled": {},
    "upscaled in tiles": {"untiled": False},
}
HIRES = {"enable_hr": True, "hr_upscaler": "compact", "denoising_strength": 0.5}

release, webui.PROJECT, data = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
webui.ENVIRONMENT["FULL_SIZE_PICTURES"] = "1"  # or the probe would look for today's modules
webui.WebUI.inspect = webui.WebUI.status
if not data.exists():
    data.mkdir()
    webui.make_small_models(data)
    np.save(data / "odd.npy", webui.decode(webui.PICTURE))
    subprocess.run([webui.python(), webui.HERE / "probe/make_upscalers.py", data], env=webui.ENVIRONMENT, check=True)

made = {}
with webui.running(data, "--no-half") as host:
    keys = [key for key in host.call("GET", "/probe/options") if key.startswith("fastnorm_")]
    for name, choice in CHOICES.items():
        with host.options(**{key: value for field, value in choice.items() if (key := f"fastnorm_{field}") in keys}):
            host.generate(steps=1, **HIRES if name.startswith("upscaled") else {})
            config = json.loads((data / "config.json").read_text())
            made[name] = {"config": {key: config[key] for key in keys if key in config}, "infotext": host.infotext}
Path(__file__).with_name(f"{release}.json").write_text(json.dumps(made, indent=1) + "\n")
