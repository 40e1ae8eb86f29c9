"""Check and time the CUDA kernels on a real card, within ten minutes and with no network."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SUITES = ("group_norm", "elementwise", "upfirdn2d", "gpu")
TRIAL = "from lib_patch.self_checks.on_card import NAMES, main; main(0, *(name for name in NAMES if name != 'replay'))"
"""Replay's check breaks a capture on purpose, and needs torch's allocator."""
_EVERY_REPORT = ("--print-limit", "0", "--show-backtrace", "no")
_IN_A_KERNEL_OF_OURS = re.compile(r" at (fold|[a-z0-9]+_b?float\d\d(_[a-z]+)?)\b")
"""The sanitizer also objects to cuDNN's kernels, which the trial runs for comparison."""


def steps(device, out):
    """Each a name, a command, and its share of 585 seconds. A step may also spend what earlier ones left."""
    python = [sys.executable, "-u"]
    tests = [*python, "-m", "pytest", "-q", *(f"tests/ops/test_{name}.py" for name in SUITES)]
    tests += [
        "tests/record",
        *(f"tests/patching/test_{name}.py" for name in ("card_modes", "unknown_code", "vae", "vae_under_others")),
        *(f"tests/patching/test_{name}.py" for name in ("filters", "replay", "replay_arguments", "cudnn_attention")),
        "tests/runtime/test_graphs.py",
    ]
    bench = [*python, "-m", "lib_patch", "bench", "--device", device, "--json", out / "bench.json"]
    yield "doctor", [*python, "-m", "lib_patch", "doctor", "--recheck"], 90
    if device == "cpu":
        yield "tests", [*tests, "-k", "emulated and large_mean"], 195
        small = ["--tiny", "--rounds", "1", "--no-compile", "--only", "group_norm", "upfirdn2d", "models"]
        yield "bench", [*bench, *small], 300
        return
    yield "tests", [*tests, "-m", "gpu", "--full", "--numprocesses=auto", "--maxprocesses=8"], 150
    yield "replay", [*python, "benchmarks/time_replay.py", "--json", out / "replay.json"], 90
    yield "bench", bench, 165
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")
    for tool in ("memcheck", "racecheck", "initcheck"):
        yield tool, sanitizer and [sanitizer, "--tool", tool, *_EVERY_REPORT, *python, "-c", TRIAL], 30


def run(command, log, seconds):
    # With torch's allocator off, every tensor is an allocation whose bounds the sanitizer knows.
    environment = os.environ | ({"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if TRIAL in command else {})
    with log.open("wb") as file:
        try:
            status = subprocess.call(command, cwd=ROOT, env=environment, stdout=file, stderr=file, timeout=seconds)
        except subprocess.TimeoutExpired:
            return "FAILED: out of time"
    if TRIAL in command and (found := _IN_A_KERNEL_OF_OURS.search(log.read_text(errors="replace"))):
        return f"FAILED in {found[1]}"
    return f"FAILED with status {status}" if status else "ok"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses it at small sizes")
    parser.add_argument("--out", type=Path, default=ROOT / "build/on-gpu", help="for the logs and bench.json")
    arguments = parser.parse_args()
    out = arguments.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    sys.stdout.reconfigure(errors="replace")

    outcomes, deadline = {}, time.monotonic()
    for name, command, share in steps(arguments.device, out):
        deadline += share
        if not command:
            outcomes[name] = "not run: compute-sanitizer comes with the CUDA toolkit"
            continue
        outcomes[name] = run(command, log := out / f"{name}.txt", deadline - time.monotonic())
        print(f"== {name}", *log.read_text(errors="replace").splitlines()[-80:], sep="\n", flush=True)
    print("== summary", *(f"{name:<10} {outcome}" for name, outcome in outcomes.items()), sep="\n")
    sys.exit(any("FAILED" in outcome for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
