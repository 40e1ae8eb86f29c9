"""Race FastNorm against torch: each operation, and whole models."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch

from ...measure import machine
from ...ops.group_norm import GROUP_NORM
from ...runtime.notices import one_line
from ..arguments import UsageError, blaming, positive
from . import cpu_models, filters, group_norm, models, peers, step, vae

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
_OPERATIONS = ("group_norm", *filters.SUITES)
_USUAL = {"cpu": _OPERATIONS, "cuda": (*_OPERATIONS, "models", "vae")}
SUITES = (*_OPERATIONS, "models", "cpu_models", "vae", "peers", "upscale", "sdxl_memory", "step")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suite", nargs="?", choices=SUITES, help="the same as --only with one suite")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument(
        "--only", choices=SUITES, nargs="+", help="(default: the operations, and on cuda models and vae)"
    )
    parser.add_argument("--shape", type=_shape, action="append", metavar="N,C,H,W", help="race just this group norm")
    parser.add_argument("--dtype", choices=DTYPES, help="(default: fp16, but on cpu only for group_norm and step)")
    parser.add_argument("--rounds", type=positive, default=21, help="turns for each contender (default: 21)")
    parser.add_argument("--rivals", choices=peers.RIVALS, nargs="+", default=peers.RIVALS, help="in peers and upscale")
    parser.add_argument("--tiny", action="store_true", help="shrink everything, to see that it runs")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which is slow to start")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")


@torch.no_grad()
def run(arguments: argparse.Namespace) -> None:
    device, dtype_name = torch.device(arguments.device), arguments.dtype or "fp16"
    if device.type == "cuda" and not torch.cuda.is_available():
        raise UsageError("--device: torch sees no CUDA card")
    if reason := GROUP_NORM.obstacle(device, DTYPES[dtype_name]):
        raise UsageError(reason)
    if arguments.json:
        with blaming("--json"):  # now, not after the race
            arguments.json.touch()

    report: dict[str, Any] = {"machine": machine.describe(device), "dtype": dtype_name}
    print(", ".join(f"{key} {value}" for key, value in report["machine"].items()))
    print("A ratio is a rival's median time over FastNorm's: above 1, FastNorm is faster.")
    usual = ("group_norm",) if arguments.shape else _USUAL[device.type]
    try:
        for suite in [*filter(None, [arguments.suite]), *(arguments.only or ())] or usual:
            report |= _run_suite(suite, device, arguments)
    finally:  # what was measured survives a failure further on
        if arguments.json:
            arguments.json.write_text(json.dumps(report, indent=2) + "\n")


def _run_suite(suite: str, device: torch.device, arguments: argparse.Namespace) -> dict[str, Any]:
    if suite == "cpu_models":
        print(f"\n== {suite}, fp32")
        return {
            suite: cpu_models.run(min(arguments.rounds, 7), tiny=arguments.tiny, with_compile=not arguments.no_compile)
        }
    if suite in ("peers", "upscale", "sdxl_memory"):
        print(f"\n== {suite}, on the CPU")
        rounds, tiny = min(arguments.rounds, 5), arguments.tiny
        if suite == "sdxl_memory":
            return {suite: peers.sdxl_memory(tiny=tiny)}
        works = [suite] if suite == "upscale" else []
        return {suite: peers.run(rounds, tiny=tiny, works=works, chosen=arguments.rivals)}
    if suite == "step":
        print(f"\n== {suite}, {arguments.dtype or 'fp16'}, on the CPU")
        return {suite: step.run(DTYPES[arguments.dtype or "fp16"], min(arguments.rounds, 5), tiny=arguments.tiny)}
    if suite == "vae":
        print(f"\n== {suite}")
        return {suite: vae.run(device, min(arguments.rounds, 5), tiny=arguments.tiny)}
    # Most CPUs convolve fp16 very slowly, which would flatter us.
    name = arguments.dtype or ("fp16" if suite == "group_norm" or device.type == "cuda" else "fp32")
    print(f"\n== {suite}, {name}")
    dtype, rounds, tiny = DTYPES[name], arguments.rounds, arguments.tiny
    if suite == "group_norm":
        shapes = arguments.shape or ([(2, 64, 8, 8)] if tiny else group_norm.SHAPES)
        return group_norm.run(shapes, device, dtype, rounds, compiles=not arguments.no_compile)
    if suite == "models":
        return {suite: models.run(device, dtype, min(rounds, 7), tiny=tiny)}
    try:
        return {suite: {"dtype": name, **filters.SUITES[suite](device, dtype, rounds, tiny=tiny)}}
    except (ImportError, RuntimeError) as error:  # no Pillow; no half kernel in an old torch
        print(f"It could not run: {one_line(error)}")
        return {suite: {"skipped": one_line(error)}}


def _shape(text: str) -> tuple[int, ...]:
    shape, groups = tuple(positive(size.strip()) for size in text.split(",")), group_norm.GROUPS
    if len(shape) != 4 or shape[1] % groups or torch.Size(shape).numel() == groups:
        raise argparse.ArgumentTypeError(f"{text!r} is not N,C,H,W with {groups} groups of more than one value")
    return shape
