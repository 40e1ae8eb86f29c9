"""Show where FastNorm's time goes in one CPU step of diffusers' SD 1.5, which is the step that peers.py races."""

import math
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch.autograd import profiler

from ...ops.attention import ATTENTION
from ...ops.convolution import engines
from ...patching.walk import apply
from ...runtime.cpu.identity import cpu_name
from ...runtime.undo import UndoLog
from ..arguments import UsageError
from . import peer
from .table import Table


class Work(NamedTuple):
    part: str
    shape: str
    multiplications: int


def run(dtype: torch.dtype, rounds: int, *, tiny: bool) -> dict[str, Any]:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or torch's profiler reports an error where there is no card
    step = _build("tiny " * tiny + "step", dtype)
    step()  # which builds the kernels and the packs
    totals, calls = zip(*(_profile(step) for _ in range(rounds)), strict=True)
    whole, parts, shapes = statistics.median(totals), _summed(calls, "part"), _summed(calls, "shape")
    parts["all else"] = {"seconds": whole - sum(part["seconds"] for part in parts.values()), "gflop": 0}
    processor = f"{cpu_name()} ({torch.backends.cpu.get_cpu_capability()})"
    title = f"SD 1.5 UNet step, {'shrunk' if tiny else '512 px'}: {whole:.2f} seconds on {processor}"
    for heading, rows in ((title, [*parts.items()]), ("Its costliest shapes", [*shapes.items()][:16])):
        table = Table(heading, max(len(name) for name, _ in rows), ["", "seconds", "share", "GFLOP/s"])
        for name, row in rows:
            seconds, gflop = row["seconds"], row["gflop"]
            table.row(name, f"{seconds:.3f}", f"{seconds / whole:.0%}", f"{gflop / seconds:.0f}" if gflop else "")
    print("\nLinear layers include 1 x 1 convolutions. GFLOP/s count a Winograd convolution as a direct one.")
    return {"processor": processor, "seconds": whole, "parts": parts, "shapes": shapes}


def _build(work: str, dtype: torch.dtype) -> Callable[[], Any]:
    if not find_spec("diffusers"):
        raise UsageError("this needs diffusers: run pip install diffusers")
    apply(model := peer.build(work, dtype))
    inputs = [torch.from_numpy(x).to(dtype) for x in peer.draw_inputs(work, peer.WORKS[work][1]).values()]
    return lambda: model(*inputs)


def _profile(step: Callable[[], Any]) -> tuple[float, list[tuple[Work, float]]]:
    """Return the step's seconds, and each product's. Torch's profiler sees the calls that our engines leave."""
    calls, log = [], UndoLog()

    def timed(describe: Callable[..., Work]) -> Callable[..., Any]:
        def call(function: Callable[..., Any], *args: object) -> Any:
            with profiler.record_function("ours"):  # so that the calls of torch inside it do not count again
                start, y = time.perf_counter(), function(*args)
                if y is not None:
                    calls.append((describe(*args), time.perf_counter() - start))
            return y

        return call

    log.wrap(engines, "run", timed(lambda call, *_: _layer(call.weight.shape, call.reuse())))
    log.wrap(ATTENTION, "run", timed(lambda _, qkv: _attention(qkv[0].shape, qkv[1].shape)))
    try:
        with profiler.profile(record_shapes=True, with_flops=True) as profile:
            start, _ = time.perf_counter(), step()
            seconds = time.perf_counter() - start
    finally:
        log.undo()
    return seconds, [*calls, *_torchs(profile.function_events)]


def _torchs(events: Sequence[Any]) -> Iterator[tuple[Work, float]]:
    for event in (event for event in events if event.cpu_parent is None):
        shapes, seconds = event.input_shapes, event.cpu_time_total / 1e6
        if event.name == "aten::linear":
            yield _layer(shapes[1], math.prod(shapes[0][:-1])), seconds
        elif event.name == "aten::conv2d":
            yield _layer(shapes[1], int(event.flops) // (2 * math.prod(shapes[1]))), seconds
        elif event.name == "aten::scaled_dot_product_attention":
            yield _attention(*shapes[:2]), seconds


def _layer(weight: Sequence[int], rows: int) -> Work:
    part = "linear layers" if math.prod(weight[2:]) == 1 else "3 x 3 convolutions"
    return Work(part, f"{part}, {rows} rows, {weight[1]} to {weight[0]}", rows * math.prod(weight))


def _attention(q: Sequence[int], k: Sequence[int]) -> Work:
    return Work("attention", f"attention, {q[2]} queries, {k[2]} keys, heads of {q[3]}", 2 * math.prod(q) * k[2])


def _summed(rounds: Sequence[list[tuple[Work, float]]], field: str) -> dict[str, dict[str, float]]:
    """Return the median seconds in a step, and the arithmetic, of each part or each shape. The costliest is first."""
    seconds: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(rounds))
    gflop: dict[str, float] = defaultdict(float)
    for index, calls in enumerate(rounds):
        for work, taken in calls:
            seconds[getattr(work, field)][index] += taken
            gflop[getattr(work, field)] += 2e-9 * work.multiplications / len(rounds)
    rows = {name: {"seconds": statistics.median(times), "gflop": gflop[name]} for name, times in seconds.items()}
    return dict(sorted(rows.items(), key=lambda row: -row[1]["seconds"]))
