"""Race whole models on the CPU: stock, FastNorm, and torch.compile with freezing."""

import copy
import functools
import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...measure.timing import race
from ...ops.convolution import packs
from ...patching.walk import apply
from ...runtime import torch_compat
from ...runtime.notices import one_line
from ...runtime.undo import UndoLog
from . import workloads
from .table import Table

_CPU = torch.device("cpu")
Contenders = dict[str, Callable[[], Tensor]]


def run(rounds: int, *, tiny: bool, with_compile: bool) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for name in workloads.CPU_WORKLOADS:
        log = UndoLog()
        try:
            model, inputs = workloads.build(name, tiny, _CPU, torch.float32, log)
            results[name] = _measure(
                model, inputs, rounds, in_half=name in workloads.IN_HALF, with_compile=with_compile
            )
            _print(f"{name.partition(',')[0]}, shrunk" if tiny else name, results[name])
        except ImportError as error:
            results[name] = {"skipped": one_line(error)}
            print(f"\n{name} is skipped: {one_line(error)}")
        finally:
            log.undo()
    return results


def _measure(
    stock: nn.Module, inputs: tuple[Tensor, ...], rounds: int, *, in_half: bool, with_compile: bool
) -> dict[str, Any]:
    """Race one model. Each contender has its own copy, so that packed weights last from turn to turn."""
    apply(ours := copy.deepcopy(stock))
    contenders: Contenders = {"stock": functools.partial(stock, *inputs), "FastNorm": functools.partial(ours, *inputs)}
    if in_half:
        apply(ours_half := copy.deepcopy(stock).half())
        for name, model in (("stock fp16", copy.deepcopy(stock).half()), ("FastNorm fp16", ours_half)):
            contenders[name] = functools.partial(model, *(x.half() for x in inputs))
    elif with_compile:
        contenders["torch.compile"] = functools.partial(_frozen, torch.compile(copy.deepcopy(stock)), inputs)

    outputs, first_calls, failures = {}, {}, {}
    for name, contender in list(contenders.items()):
        start = time.perf_counter()
        try:
            outputs[name] = contender().double()
            first_calls[name] = time.perf_counter() - start
        except RuntimeError as error:  # no compiler; no half kernels in an old torch
            if name in ("stock", "FastNorm"):
                raise
            failures[name] = one_line(error)
            del contenders[name]
    slow = {name: first_calls[name] for name in ["stock fp16"] if contenders.pop(name, None)}  # once takes minutes
    return {
        "seconds": race(contenders, rounds, _CPU) | slow,
        "first_call_seconds": first_calls,
        "decibels": {name: _decibels(y, outputs["stock"]) for name, y in outputs.items() if name != "stock"},
        "packed_bytes": sum(map(packs.size, ours.modules())),
        "weight_bytes": sum(parameter.nbytes for parameter in ours.parameters()),
        "failures": failures,
    }


def _frozen(compiled: Callable[..., Tensor], inputs: tuple[Tensor, ...]) -> Tensor:
    with torch_compat.freezing():
        return compiled(*inputs)


def _decibels(y: Tensor, expected: Tensor) -> float:
    """Return the ratio of signal to noise, which is lower than a PSNR."""
    return 20 * math.log10(expected.norm() / (y - expected).norm().clamp(min=1e-30))


def _print(title: str, result: dict[str, Any]) -> None:
    table = Table(title, 14, ["", "        ms", "ratio", "first call, s", "dB"])
    for name, seconds in result["seconds"].items():
        ratio, first = seconds / result["seconds"]["FastNorm"], result["first_call_seconds"][name]
        decibels = f"{result['decibels'][name]:.0f}" if name in result["decibels"] else "-"
        table.row(name, f"{seconds * 1e3:.0f}", f"{ratio:.2f}x", f"{first:.1f}", decibels)
    print(f"Packs take {result['packed_bytes'] / 1e6:.0f} MB, beside {result['weight_bytes'] / 1e6:.0f} MB of weights.")
    for name, reason in result["failures"].items():
        print(f"{name} could not run: {reason}")
