"""Count the launches and bytes of whole models, and time their Python, on a card that computes nothing."""

import argparse
import functools
import json
import operator
import os
import statistics
import sys
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from support import hollow
from support.hollow import forge, host, traffic

WORKLOADS = {"sd15": "SD 1.5 UNet step, 512 px", "sdxl": "SDXL UNet step, 1024 px", "vae": "VAE decode, 512 px"}


def host_seconds(calls, baseline, rounds):
    """This thread's processor time, taken by turns. The ratio is the median of each round's, as a machine drifts."""
    samples = {mode: [] for mode in calls}
    for _ in range(rounds):
        for mode, call in calls.items():
            call()
            start = time.thread_time()
            call()
            samples[mode].append(time.thread_time() - start)
    ratios = {mode: map(operator.truediv, times, samples[baseline]) for mode, times in samples.items()}
    return {
        mode: {"seconds": statistics.median(samples[mode]), "ratio": statistics.median(ratios[mode])} for mode in calls
    }


def show(title, results):
    print(f"\n{title}\n{'':<14} launches      GB  convolution TFLOP  host ms  of the baseline's")
    for mode, counts in results.items():
        print(
            f"{mode:<14} {counts['launches']:>8} {counts['bytes'] / 1e9:>7.2f}",
            f"{counts['convolution_flops'] / 1e12:>18.2f}",
            f"{counts['seconds'] * 1e3:>8.1f} {counts['ratio']:>17.2f}x",
        )


def races(arguments):
    """Each race's key, title, baseline, a function that builds a contender, and the contenders' names."""
    webui = not arguments.unknown_wrappers and os.environ.get("SD_WEBUI_DIR")
    if webui and Path(webui, "backend").is_dir():
        print("The UNet, its layers and its attention are Forge's.")
        for storage in forge.STORAGES:
            title = f"{WORKLOADS['sd15']}, weights in {storage}"
            yield (
                f"forge {storage}",
                title,
                "stock",
                functools.partial(forge.build, webui, storage),
                ("stock", "FastNorm"),
            )
        return
    host.wrap_for_loras(webui)
    print("The attention and each layer's LoRA wrapper are", "A1111's." if webui else "unknown to FastNorm.")
    for name in arguments.only:
        yield (
            name,
            WORKLOADS[name],
            "stock half",
            functools.partial(host.build, WORKLOADS[name], webui=webui),
            host.MODES,
        )


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=WORKLOADS, nargs="+", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--unknown-wrappers", action="store_true", help="not the code of the A1111 in SD_WEBUI_DIR")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    launches, report = hollow.install(), {}
    print(f"Counts, not speed: no GPU runs anything. torch {torch.__version__}, SDP attention.")
    for key, title, baseline, build, modes in races(arguments):
        try:
            calls = {mode: build(mode) for mode in modes}
        except ImportError as error:
            print(f"\n{title} is skipped: {error}")
            continue
        seconds = host_seconds(calls, baseline, arguments.rounds)
        report[key] = {mode: traffic.count(call, launches) | seconds[mode] for mode, call in calls.items()}
        show(title, report[key])
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
