"""Race FastNorm against torch: group norm + SiLU, and whole models."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch

from ..ops import backends
from . import bench_models, bench_norm, machine
from .arguments import UsageError, blaming, positive

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=backends.KERNELS, default="cpu")
    parser.add_argument("--shape", type=_shape, action="append", metavar="N,C,H,W", help="repeatable (default: SD's)")
    parser.add_argument("--dtype", choices=DTYPES, default="fp16")
    parser.add_argument("--rounds", type=positive, default=21, help="turns for each contender (default: 21)")
    parser.add_argument("--models", choices=("none", "tiny", "full"), help="(default: full on cuda, none on cpu)")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which is slow to start")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")


@torch.no_grad()
def run(arguments: argparse.Namespace) -> None:
    device, dtype, rounds = torch.device(arguments.device), DTYPES[arguments.dtype], arguments.rounds
    if device.type == "cuda" and not torch.cuda.is_available():
        raise UsageError("--device: torch sees no CUDA card")
    if reason := backends.obstacle(device, dtype):
        raise UsageError(reason)
    if arguments.json:
        with blaming("--json"):  # now, not after the race
            arguments.json.touch()

    report: dict[str, Any] = {"machine": machine.describe(device), "dtype": arguments.dtype}
    print(f"{arguments.dtype}; " + ", ".join(f"{key} {value}" for key, value in report["machine"].items()))
    print("A ratio is a rival's median time over FastNorm's: above 1, FastNorm is faster.")
    models = arguments.models or ("full" if device.type == "cuda" else "none")
    try:
        report |= bench_norm.run(arguments.shape or bench_norm.SHAPES, device, dtype, rounds, not arguments.no_compile)
        if models != "none":
            report["models"] = bench_models.run(device, dtype, min(rounds, 7), tiny=models == "tiny")
    finally:  # what was measured survives a failure further on
        if arguments.json:
            arguments.json.write_text(json.dumps(report, indent=2) + "\n")


def _shape(text: str) -> tuple[int, ...]:
    shape, groups = tuple(positive(size.strip()) for size in text.split(",")), bench_norm.GROUPS
    if len(shape) != 4 or shape[1] % groups or torch.Size(shape).numel() == groups:
        raise argparse.ArgumentTypeError(f"{text!r} is not N,C,H,W with {groups} groups of more than one value")
    return shape
