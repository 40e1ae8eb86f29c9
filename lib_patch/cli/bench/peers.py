"""Race FastNorm against what a CPU's user might pick instead: stock diffusers, OpenVINO and ONNX Runtime, in fp32.

All four would not fit in memory at once. So each rival in turn takes alternate calls with FastNorm.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...measure.machine import version_of
from ..arguments import UsageError
from . import peer
from .table import Table

_RIVALS = {"diffusers": ["diffusers"], "openvino": ["openvino"], "onnxruntime": ["onnxruntime", "onnx"]}
_QUIET = {"CI": "true", "PYTHONWARNINGS": "ignore"}  # where CI is set, OpenVINO sends no usage statistics
_TITLES = {"step": "SD 1.5 UNet step, 512 px", "decode": "VAE decode, 512 px", "upscale": "ESRGAN 4x, 376 px"}


def run(rounds: int, tiny: bool, works: Iterable[str] = ()) -> dict[str, Any]:
    rivals = _installed()
    results: dict[str, Any] = {"versions": {name: version_of(name) for name in rivals}}
    print(", ".join(f"{name} {version}" for name, version in results["versions"].items()))
    for work in works or _TITLES:
        if work == "upscale" and "spandrel" not in sys.modules and not find_spec("spandrel"):
            print("ESRGAN is left out, as it needs spandrel.")
            continue
        title = f"{_TITLES[work].partition(',')[0]}, shrunk" if tiny else _TITLES[work]
        table = Table(title, 11, ["", "seconds", "FastNorm's", "ratio", "a round's ratio", "peak GB", "difference"])
        results[work] = {}
        for name, found in _race(
            "tiny " * tiny + work, [*rivals[1:], "tiles"] if work == "upscale" else rivals, rounds
        ):
            results[work][name] = found
            theirs, ours = (statistics.median(found[key]) for key in ("seconds", "fastnorm_seconds"))
            ratios = np.divide(found["seconds"], found["fastnorm_seconds"])
            times = f"{theirs:.2f}", f"{ours:.2f}", f"{theirs / ours:.2f}x", f"{min(ratios):.2f} to {max(ratios):.2f}"
            table.row(name, *times, f"{found['peak_bytes'] / 1e9:.2f}", f"{found['difference']:.0e}")
    return results


def sdxl_memory(tiny: bool) -> dict[str, Any]:
    """One step each, one after the other, as two copies of SDXL fit in few machines."""
    _installed()
    table, peaks = Table("SDXL UNet step, 1024 px", 11, ["", "peak GB"]), {}
    for name in ("diffusers", "fastnorm"):
        with _contender(name, "tiny " * tiny + "sdxl") as call:
            peaks[name] = call()[1]
        table.row(name, f"{peaks[name] / 1e9:.2f}")
    return {"peak_bytes": peaks}


def _installed() -> list[str]:
    found = [name for name, packages in _RIVALS.items() if all(map(find_spec, packages))]
    advice = 'pip install ".[peers]" in FastNorm\'s folder'
    if "diffusers" not in found:
        raise UsageError(f"this needs diffusers: run {advice}")
    for name in _RIVALS.keys() - found:
        print(f"{name} is left out. To race it too, run {advice}.")
    return found


def _race(work: str, rivals: list[str], rounds: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each contender's figures. The first calls are not timed. A difference is from the first rival's result."""
    expected, all_ours = None, []
    with _contender("fastnorm", work) as ours:
        last = ours()
        for name in rivals:
            with _contender(name, work) as theirs:
                y = theirs()[2]
                turns = [(theirs(), last := ours()) for _ in range(rounds)]
            expected = y if expected is None else expected
            all_ours += (our_seconds := [our[0] for _, our in turns])
            yield name, _figures([their[0] for their, _ in turns], our_seconds, turns[-1][0], expected)
    yield "fastnorm", _figures(all_ours, all_ours, last, expected)


def _figures(seconds: list[float], ours: list[float], last: tuple[float, int, Any], expected: Any) -> dict[str, Any]:
    difference = float(np.linalg.norm(last[2] - expected) / np.linalg.norm(expected))
    return {"seconds": seconds, "fastnorm_seconds": ours, "peak_bytes": last[1], "difference": difference}


@contextlib.contextmanager
def _contender(name: str, work: str) -> Iterator[Callable[[], tuple[float, int, Any]]]:
    """A function that has the contender's process call the model, and returns the seconds, its peak and the result."""
    environment = os.environ | _QUIET
    with tempfile.TemporaryDirectory() as folder:
        program, rest = [sys.executable, peer.__file__], [name, work, folder, str(torch.get_num_threads())]
        if name in ("openvino", "onnxruntime") and subprocess.call([*program, "convert", *rest], env=environment):
            raise UsageError(f"the model could not be converted for {name}")
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process: Any = subprocess.Popen([*program, "serve", *rest], env=environment, **pipes)

        def call() -> tuple[float, int, Any]:
            print(file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                raise UsageError(f"{name}'s process ended with status {process.wait()}, perhaps for lack of memory")
            seconds, peak = json.loads(line)
            return seconds, peak, np.load(Path(folder, "result.npy"))

        with process:
            yield call
