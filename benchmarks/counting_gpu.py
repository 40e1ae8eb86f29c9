"""Count the launches and bytes of whole models, and time their Python, on the counting GPU, which computes nothing."""

import argparse
import functools
import gc
import itertools
import json
import operator
import os
import random
import statistics
import sys
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from support import counting_gpu
from support.counting_gpu import forge, host, traffic, upscaler, vae

WORKLOADS = {"sd15": "SD 1.5 UNet step, 512 px", "sdxl": "SDXL UNet step, 1024 px", "vae": "VAE decode, 512 px"}
SETTLING_STEPS = 9
"""By then `auto` has timed the usual step, captured what it can, and timed the replays."""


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


def vae_memory(card, how_many, sizes):
    gc.collect()  # or the UNets' weights would be freed in the middle of a count

    def row(name, *counts):
        cells = (
            f"{c['card'] / 1e6:>6.0f} {c['ram'] / 1e6:>6.0f} {c['moved'] / 1e9:>4.0f} {c['launches']:>6} |"
            for c in counts
        )
        print(f"{name:<28}", *cells)

    found, named = {}, ", ".join(f"{width} x {height}" for width, height in sizes)
    print(f"\nVAE in fp16: MB of card, MB of RAM, GB moved and launches, at {named}; plain torch at 1024 x 1024")
    for part in ("Decoder", "Encoder"):
        for mode in vae.MODES:
            found[f"{part} {mode}"] = [vae.count(card, part, mode, *size) for size in sizes]
            row(f"{part} {mode}", *found[f"{part} {mode}"])
        for mode in vae.MODES:
            with vae.another_make():
                found[name := f"{part} {mode}, plain torch"] = vae.count(card, part, mode, 1024, 1024)
            row(name, found[name])
        vae.count(card, part, "strips", 1024, 1024, shapes := vae.Shapes())
        one, pick = len(shapes.convolutions), functools.partial(random.Random(0).randrange, 256, 2560, 8)
        for _ in range(how_many):
            vae.count(card, part, "strips", pick(), pick(), shapes)
        found[f"{part} shapes"] = {"one": one, "all": len(shapes.convolutions)}
        print(f"Convolution shapes: {one} at 1024 x 1024, and {len(shapes.convolutions)} with {how_many} more sizes")
        vae.count(card, part, "auto", 5120, 3328, shapes)
        found[f"{part} largest"] = {"elements": shapes.elements, "bytes": shapes.bytes}
    return found


def wan(card, _):
    sizes = (2048, 2048), (1280, 720, 81), (1280, 720, 801)
    modes = ("stock", "whole", "small card")
    return {f"{mode} {size}": vae.count_wan(card, mode, *size) for size in sizes for mode in modes}


def esrgan(card, blocks):
    cases = ("tiles", 1024), ("whole", 1024), ("small card", 1024), ("small card", 4096)
    return {f"{mode} {side}": upscaler.count(card, mode, side, blocks, side == 1024) for mode, side in cases}


def upscalers(card, _):
    cases = itertools.product(upscaler.WITH_BARRIERS, (False, True))
    return {name + ", seamless" * wraps: upscaler.count_with_barriers(card, name, wraps) for name, wraps in cases}


OTHERS = {"wan": wan, "esrgan": esrgan, "upscalers": upscalers}


def listed(title, found):
    print(f"\n{title}, in fp16: launches, and MB")
    for name, counts in found.items():
        print(f"{name:<32}", *(f"{key} {n if key == 'launches' else n // 10**6}" for key, n in counts.items() if n))
    return found


def races(arguments):
    """Each race's key, title, baseline, a function that builds a contender, and the contenders' names."""
    webui = not arguments.unknown_wrappers and os.environ.get("SD_WEBUI_DIR")
    if webui and Path(webui, "backend").is_dir():
        print("The UNet, its layers and its attention are Forge's.")
        for name, storage in itertools.product(filter(forge.MODELS.__contains__, arguments.only), forge.STORAGES):
            title, build = (
                f"{WORKLOADS[name]}, weights in {storage}",
                functools.partial(forge.build, webui, name, storage),
            )
            yield f"forge {name} {storage}", title, "stock", build, forge.MODES
        return
    attention = host.wrap_as_a1111(webui, not arguments.unknown_wrappers)
    whose = "A1111's" if webui else "unknown to FastNorm" if arguments.unknown_wrappers else "stand-ins for A1111's"
    print(f"The attention and each layer's LoRA wrapper are {whose}.")
    for name in filter(WORKLOADS.__contains__, arguments.only):
        yield (
            name,
            WORKLOADS[name],
            "stock half",
            functools.partial(host.build, WORKLOADS[name], attention=attention),
            host.VAE_MODES if name == "vae" else host.MODES,
        )


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[*WORKLOADS, *OTHERS], nargs="+", default=list(WORKLOADS))
    parser.add_argument("--blocks", type=int, default=23, help="of ESRGAN")
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--sizes", type=int, default=100, help="of pictures, to count the VAE's convolution shapes")
    parser.add_argument("--large", type=int, default=3, help="how many of the three sizes, to count its memory")
    parser.add_argument(
        "--unknown-wrappers", action="store_true", help="wrap the layers in code that FastNorm does not know"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    card, report = counting_gpu.install(), {}
    print(f"Counts, not speed: no GPU runs anything. torch {torch.__version__}, SDP attention.")
    for key, title, baseline, build, modes in races(arguments):
        try:
            calls = {mode: build(mode) for mode in modes}
        except ImportError as error:
            print(f"\n{title} is skipped: {error}")
            continue
        for call in [*calls.values()] * (1 if key == "vae" else SETTLING_STEPS):
            call()
        seconds = host_seconds(calls, baseline, arguments.rounds)
        report[key] = {mode: traffic.count(call, card.launches) | seconds[mode] for mode, call in calls.items()}
        show(title, report[key])
    if "vae" in report and not arguments.unknown_wrappers:
        report["vae memory"] = vae_memory(card, arguments.sizes, vae.SIZES[: arguments.large])
        report["vae memory"] |= {"beside a host": vae.count_beside_a_host(card), "in fp32": vae.count_in_float32(card)}
        print("With 256 MB free and 6 GB that a host can evict:", report["vae memory"]["beside a host"])
        print(f"In fp32 at 1024 x 1024, with cuDNN's workspace: {report['vae memory']['in fp32'] / 1e6:.0f} MB")
    for name in filter(OTHERS.__contains__, arguments.only):
        report[name] = listed(name, OTHERS[name](card, arguments.blocks))
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
