"""Time a whole txt2img in the A1111 in SD_WEBUI_DIR, on a seeded SD 1.5 of full size, with FastNorm off and on.

On a CPU a second WebUI runs beside the first, under --force-fp16 in place of --no-half.
"""

import argparse
import contextlib
import os
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from host import full_size, webui

ON, HALF = "FastNorm on", "FastNorm, --force-fp16"
CONTENDERS = {
    "FastNorm off": {"fastnorm_enabled": False},
    "FastNorm off, SDP": {"fastnorm_enabled": False, "cross_attention_optimization": "sdp - scaled dot product"},
    ON: {"fastnorm_enabled": True},
    HALF: {"fastnorm_enabled": True},
}


def measured(host, **request):
    """The picture, its seconds, and the most that the WebUI's process held in RAM meanwhile."""
    process, peak, start = psutil.Process(host.process.pid), 0, time.perf_counter()
    with ThreadPoolExecutor(1) as pool:
        picture = pool.submit(host.generate, **request)
        while wait([picture], 0.02).not_done:
            peak = max(peak, process.memory_info().rss)
    return picture.result(), time.perf_counter() - start, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only-on", action="store_true", help="leave out the slow rows with FastNorm off")
    arguments = parser.parse_args()
    if webui.KIND != "a1111":
        parser.error("set SD_WEBUI_DIR to an A1111")
    webui.ENVIRONMENT["FULL_SIZE_PICTURES"] = "1"
    names = [name for name in CONTENDERS if name in (ON, HALF) or not arguments.only_on]
    seconds, peaks, pictures = {}, {}, {}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        (data := Path(folder, "usual")).mkdir()
        webui.make_small_models(data)
        full_size.write(data)
        second = None if webui.has_card() else shutil.copytree(data, Path(folder, "half"), copy_function=os.link)
        usual = running.enter_context(webui.running(data, *["--no-half"] if second else [], checkpoint="sd15"))
        hosts = {name: usual for name in names if name != HALF}
        if second:
            hosts[HALF] = running.enter_context(webui.running(second, "--force-fp16", checkpoint="sd15"))
        size = {"width": arguments.size, "height": arguments.size}
        for name, host in [*hosts.items()] * arguments.rounds:
            with host.options(**CONTENDERS[name]):
                host.generate(steps=1, **size if name in (ON, HALF) else {})  # builds the kernels and the packs
                pictures[name], taken, peaks[name] = measured(host, steps=arguments.steps, **size)
                seconds.setdefault(name, []).append(taken)
    for name, times in seconds.items():
        ratio = statistics.median(times) / statistics.median(seconds[ON])
        difference = np.abs(pictures[name] - pictures[ON])
        levels = f"{difference.mean():.3f} levels from on, {difference.max():.0f} at most"
        print(f"{name:<22} {statistics.median(times):7.1f} s  {ratio:.2f}x  {peaks[name] / 1e9:.2f} GB  {levels}")


if __name__ == "__main__":
    main()
