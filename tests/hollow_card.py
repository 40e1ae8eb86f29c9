"""Count the launches and bytes of whole models, and time their Python, on a card that computes nothing."""

import argparse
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
from support.hollow import host, traffic

WORKLOADS = {"sd15": "SD 1.5 UNet step, 512 px", "sdxl": "SDXL UNet step, 1024 px", "vae": "VAE decode, 512 px"}


def host_seconds(calls, rounds):
    """This thread's processor time, taken by turns. The ratio is the median of each round's, as a machine drifts."""
    samples = {mode: [] for mode in calls}
    for _ in range(rounds):
        for mode, call in calls.items():
            call()
            start = time.thread_time()
            call()
            samples[mode].append(time.thread_time() - start)
    ratios = {mode: map(operator.truediv, times, samples["stock half"]) for mode, times in samples.items()}
    return {
        mode: {"seconds": statistics.median(samples[mode]), "ratio": statistics.median(ratios[mode])} for mode in calls
    }


def show(title, results):
    print(f"\n{title}\n{'':<14} launches      GB  convolution TFLOP  host ms  of stock half's")
    for mode, counts in results.items():
        print(
            f"{mode:<14} {counts['launches']:>8} {counts['bytes'] / 1e9:>7.2f}",
            f"{counts['convolution_flops'] / 1e12:>18.2f}",
            f"{counts['seconds'] * 1e3:>8.1f} {counts['ratio']:>15.2f}x",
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
    host.wrap_for_loras(webui := not arguments.unknown_wrappers and os.environ.get("SD_WEBUI_DIR"))
    print(f"Counts, not speed: no GPU runs anything. torch {torch.__version__}, SDP attention.")
    print("The attention and each layer's LoRA wrapper are", "A1111's." if webui else "unknown to FastNorm.")
    for name in arguments.only:
        try:
            calls = {mode: host.build(WORKLOADS[name], mode, webui) for mode in host.MODES}
        except ImportError as error:
            print(f"\n{WORKLOADS[name]} is skipped: {error}")
            continue
        seconds = host_seconds(calls, arguments.rounds)
        report[name] = {mode: traffic.count(call, launches) | seconds[mode] for mode, call in calls.items()}
        show(WORKLOADS[name], report[name])
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
