"""Time what FastNorm adds to the start of the A1111 in SD_WEBUI_DIR, with warm caches. This is a benchmark."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from host import webui

STEPS = ("load scripts/fastnorm.py", "app_started_callback/extension.py")


def start(data, enabled):
    """Seconds by the WebUI's own clock: in all, and in the steps that it books under FastNorm's files."""
    config = json.loads((data / "config.json").read_text())
    (data / "config.json").write_text(json.dumps(config | {"disabled_extensions": [] if enabled else ["fastnorm"]}))
    with webui.started(data, "--force-fp16" if enabled else "--precision=half") as host:
        profile = host.call("GET", "/internal/profile-startup")
    if not enabled:
        return {"start without FastNorm": profile["total"]}
    ours = sum(profile["records"][step] for step in STEPS)
    installer = run_installer(data)
    return {"start with FastNorm": profile["total"], "script": ours, "install.py": installer, "added": ours + installer}


def run_installer(data):
    """As the launcher does at each start. The starts above skip that stage, as it goes to the network."""
    variables = webui.ENVIRONMENT | {"PYTHONPATH": str(webui.INSTALL)}
    began = time.perf_counter()
    subprocess.run([webui.python(), data / "extensions/fastnorm/install.py"], env=variables, check=True)
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds, samples = parser.parse_args().rounds, defaultdict(list)
    if webui.KIND != "a1111":
        sys.exit("set SD_WEBUI_DIR to an A1111")
    with tempfile.TemporaryDirectory() as folder:
        webui.make_small_models(data := Path(folder))
        webui.install(data)
        start(data, True)
        for number in range(rounds):
            for enabled in (number % 2 == 0, number % 2 == 1):
                for name, seconds in start(data, enabled).items():
                    samples[name].append(seconds)
    for name, times in samples.items():
        print(f"{name:<24} {statistics.median(times):6.2f} s   ({min(times):.2f} to {max(times):.2f})")


if __name__ == "__main__":
    main()
