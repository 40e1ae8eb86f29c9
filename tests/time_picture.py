"""Time a whole txt2img in the A1111 in SD_WEBUI_DIR, on a seeded SD 1.5 of full size, with FastNorm off and on."""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from host import full_size, webui

CONTENDERS = {
    "FastNorm off": {"fastnorm_enabled": False},
    "FastNorm off, SDP": {"fastnorm_enabled": False, "cross_attention_optimization": "sdp - scaled dot product"},
    "FastNorm on": {"fastnorm_enabled": True},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if webui.KIND != "a1111":
        parser.error("set SD_WEBUI_DIR to an A1111")
    webui.ENVIRONMENT["FULL_SIZE_PICTURES"] = "1"
    seconds, pictures = {name: [] for name in CONTENDERS}, {}
    with tempfile.TemporaryDirectory() as folder:
        webui.make_small_models(data := Path(folder))
        full_size.write(data)
        with webui.running(data, *[] if webui.has_card() else ["--no-half"], checkpoint="sd15") as host:
            size = {"width": arguments.size, "height": arguments.size}
            for name in list(CONTENDERS) * arguments.rounds:
                with host.options(**CONTENDERS[name]):
                    host.generate(steps=1, **size if name == "FastNorm on" else {})  # builds the kernels and the packs
                    start = time.perf_counter()
                    pictures[name] = host.generate(steps=arguments.steps, **size)
                    seconds[name].append(time.perf_counter() - start)
    for name, times in seconds.items():
        ratio = statistics.median(times) / statistics.median(seconds["FastNorm on"])
        difference = np.abs(pictures[name] - pictures["FastNorm on"])
        levels = f"{difference.mean():.3f} levels from on, {difference.max():.0f} at most"
        print(f"{name:<18} {statistics.median(times):7.1f} s  {ratio:.2f}x  {levels}")


if __name__ == "__main__":
    main()
