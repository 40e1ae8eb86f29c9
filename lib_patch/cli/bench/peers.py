"""Race FastNorm in fp16 against the runtimes that a CPU's user might pick instead, each as its users run it.

The rivals would not all fit in memory at once, so each in turn takes alternate calls with FastNorm.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ...measure.machine import version_of
from ...runtime.cpu import instructions
from ..arguments import UsageError
from . import peer
from .table import Table

OURS = "fastnorm-fp16"
RIVALS = ("diffusers-fp32", "fastnorm-fp32", "onnxruntime", "openvino-fp32", "openvino", "diffusers-bf16", "tiles-fp32")
"""The rivals, with those in float32 first, since errors are measured from the result of the first that races."""
_PACKAGES = {"diffusers": ["diffusers"], "openvino": ["openvino"], "onnxruntime": ["onnxruntime", "onnx"]}
_CONVERTED = {"openvino": "model.xml", "onnxruntime": "model.onnx"}
_QUIET = {"CI": "true", "PYTHONWARNINGS": "ignore"}  # where CI is set, OpenVINO sends no usage statistics
_TITLES = {"step": "SD 1.5 UNet step, 512 px", "decode": "VAE decode, 512 px", "upscale": "ESRGAN 4x, 376 px"}


class Answer(NamedTuple):
    """What a contender's process reports of one call."""

    seconds: float
    peak_bytes: int
    result: np.ndarray


def run(rounds: int, *, tiny: bool, works: Iterable[str] = (), chosen: Collection[str] = RIVALS) -> dict[str, Any]:
    runtimes = _installed()
    results: dict[str, Any] = {"versions": {name: version_of(name) for name in runtimes}}
    print(", ".join(f"{name} {version}" for name, version in results["versions"].items()))
    rivals = [name for name in RIVALS if name in chosen and name.partition("-")[0] in (*runtimes, "tiles", "fastnorm")]
    if "diffusers-bf16" in rivals and not any(map(instructions.has, ("avx512bf16", "bf16"))):
        print("diffusers-bf16 is left out, as this processor has no bf16 arithmetic.")
        rivals.remove("diffusers-bf16")
    for work in works or _TITLES:
        if work == "upscale" and "spandrel" not in sys.modules and not find_spec("spandrel"):
            print("ESRGAN is left out, as it needs spandrel.")
            continue
        if not (
            racing := [name for name in rivals if not name.startswith("diffusers" if work == "upscale" else "tiles")]
        ):
            continue
        title = f"{_TITLES[work].partition(',')[0]}, shrunk" if tiny else _TITLES[work]
        headings = ["", "seconds", OURS, "ratio", "a round's ratio", "peak GB", "error"]
        table, results[work] = Table(f"{title}. Errors are against {racing[0]}.", 14, headings), {}
        for name, found in _race("tiny " * tiny + work, racing, rounds):
            results[work][name] = found
            theirs, ours = (statistics.median(found[key]) for key in ("seconds", "fastnorm_seconds"))
            ratios = np.divide(found["seconds"], found["fastnorm_seconds"])
            times = f"{theirs:.2f}", f"{ours:.2f}", f"{theirs / ours:.2f}x", f"{min(ratios):.2f} to {max(ratios):.2f}"
            table.row(name, *times, f"{found['peak_bytes'] / 1e9:.2f}", f"{found['error']:.1e}")
    return results


def sdxl_memory(*, tiny: bool) -> dict[str, Any]:
    """Measure each contender's peak in one SDXL step. They run in turn, as two copies fit in few machines."""
    _installed()
    table, peaks = Table("SDXL UNet step, 1024 px", 14, ["", "peak GB"]), {}
    for name in ("diffusers-fp32", "fastnorm-fp32", OURS):
        with tempfile.TemporaryDirectory() as folder, _contender(name, "tiny " * tiny + "sdxl", Path(folder)) as call:
            peaks[name] = call().peak_bytes
        table.row(name, f"{peaks[name] / 1e9:.2f}")
    return {"peak_bytes": peaks}


def _installed() -> list[str]:
    found = [name for name, packages in _PACKAGES.items() if all(map(find_spec, packages))]
    advice = 'pip install ".[peers]" in FastNorm\'s folder'
    if "diffusers" not in found:
        raise UsageError(f"this needs diffusers: run {advice}")
    for name in _PACKAGES.keys() - found:
        print(f"{name} is left out. To race it too, run {advice}.")
    return found


def _race(work: str, rivals: list[str], rounds: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each contender's figures. The first calls are not timed."""
    expected: np.ndarray | None = None
    all_ours: list[Answer] = []
    with tempfile.TemporaryDirectory() as folder, _contender(OURS, work, Path(folder)) as ours:
        ours()
        for name in rivals:
            with _contender(name, work, Path(folder)) as theirs:
                first = theirs()
                their_answers, our_answers = _take_turns(theirs, ours, rounds)
            expected, all_ours = first.result if expected is None else expected, all_ours + our_answers
            yield name, _figures(their_answers, our_answers, expected)
    yield OURS, _figures(all_ours, all_ours, expected)


def _take_turns(
    theirs: Callable[[], Answer], ours: Callable[[], Answer], rounds: int
) -> tuple[list[Answer], list[Answer]]:
    answers = [call() for _ in range(rounds) for call in (theirs, ours)]
    return answers[::2], answers[1::2]


def _figures(answers: list[Answer], ours: list[Answer], expected: Any) -> dict[str, Any]:
    return {
        "seconds": [answer.seconds for answer in answers],
        "fastnorm_seconds": [answer.seconds for answer in ours],
        "peak_bytes": answers[-1].peak_bytes,
        "error": float(np.linalg.norm(answers[-1].result - expected) / np.linalg.norm(expected)),
    }


@contextlib.contextmanager
def _contender(name: str, work: str, folder: Path) -> Iterator[Callable[[], Answer]]:
    """Start a contender's process, and yield a function that has it call the model.

    A converted model stays in the folder.
    """
    environment, converted = os.environ | _QUIET, _CONVERTED.get(name.partition("-")[0])
    program, rest = [sys.executable, peer.__file__], [name, work, str(folder), str(torch.get_num_threads())]
    if (
        converted
        and not (folder / converted).exists()
        and subprocess.call([*program, "convert", *rest], env=environment)
    ):
        raise UsageError(f"the model could not be converted for {name}")
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process: Any = subprocess.Popen([*program, "serve", *rest], env=environment, **pipes)

    def call() -> Answer:
        print(file=process.stdin, flush=True)
        if not (line := process.stdout.readline()):
            raise UsageError(f"{name}'s process ended with status {process.wait()}, perhaps for lack of memory")
        seconds, peak = json.loads(line)
        return Answer(seconds, peak, np.load(folder / "result.npy"))

    with process:
        yield call
