"""Race whole models on FastNorm against the WebUI's own flags."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...measure.timing import race
from ...ops.registry import OPERATIONS
from ...patching.walk import apply, remove
from ...runtime.notices import one_line
from ...runtime.undo import UndoLog
from . import workloads
from .table import Table


class Mode(NamedTuple):
    autocast: bool
    channels_last: bool = False
    fastnorm: bool = False
    without: str | None = None
    """The operation of a rewrite that is left out, to show what that gains."""


OURS = "FastNorm, --force-fp16"
MODES = {
    "default": Mode(autocast=True),
    "--opt-channelslast": Mode(autocast=True, channels_last=True),
    "--precision half": Mode(autocast=False),
    "both flags": Mode(autocast=False, channels_last=True),
    "FastNorm": Mode(autocast=True, fastnorm=True),
    OURS: Mode(autocast=False, fastnorm=True),
    **{f"  without {name}": Mode(False, fastnorm=True, without=name) for name in ("residual", "upsample", "geglu")},
}


def run(device: torch.device, dtype: torch.dtype, rounds: int, *, tiny: bool) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for name in workloads.WORKLOADS:
        title = f"{name.partition(',')[0]}, shrunk" if tiny else name
        log = UndoLog()
        try:
            results[name] = _measure(_Runner(*workloads.build(name, tiny, device, dtype, log)), device, rounds)
            _print(title, results[name])
        except (ImportError, torch.cuda.OutOfMemoryError) as error:
            results[name] = {"skipped": one_line(error)}
            print(f"\n{title} is skipped: {one_line(error)}")
        finally:
            log.undo()
    return results


class _Runner:
    """A caller that switches one model between the modes, as six copies of SDXL would fit few cards."""

    def __init__(self, model: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self.model, self.inputs = model, inputs
        self.upcasting = {layer: type(layer) for layer in model.modules() if type(layer).__name__ == "GroupNorm32"}
        self.mode: Mode | None = None

    def __call__(self, mode: Mode) -> Tensor:
        if mode != self.mode:
            self._switch(mode)
        x = self.inputs[0]
        # The WebUI decodes with no autocast, whatever its flags.
        casts = mode.autocast and bool(self.upcasting) and x.dtype != torch.float32
        log = UndoLog()
        if mode.without:
            log.replace(OPERATIONS[mode.without], "suits", lambda _: False)
        try:
            with torch.autocast(x.device.type, x.dtype if casts else None, enabled=casts):
                return self.model(*self.inputs)
        finally:
            log.undo()

    def _switch(self, mode: Mode) -> None:
        remove(self.model)
        x = self.inputs[0]
        for layer, stock in self.upcasting.items():
            layer.__class__ = stock if mode.autocast else nn.GroupNorm
            layer.to(torch.float32 if mode.autocast and x.is_cpu else x.dtype)  # a GPU's autocast widens them itself
        self.model.to(memory_format=torch.channels_last if mode.channels_last else torch.contiguous_format)
        if mode.fastnorm:
            apply(self.model)
        self.mode = mode


def _measure(runner: _Runner, device: torch.device, rounds: int) -> dict[str, Any]:
    contenders = {name: functools.partial(runner, mode) for name, mode in MODES.items()}
    expected = contenders["default"]().float()
    differences, peaks = {}, {}
    for name, contender in contenders.items():
        differences[name] = ((contender().float() - expected).norm() / expected.norm()).item()
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
            contender()
            peaks[name] = torch.cuda.max_memory_allocated(device)
    seconds = race(contenders, rounds, device)
    best_stock = min(seconds[name] for name, mode in MODES.items() if not mode.fastnorm)
    return {"seconds": seconds, "speedup": best_stock / seconds[OURS], "peak_bytes": peaks, "difference": differences}


def _print(title: str, result: dict[str, Any]) -> None:
    table = Table(title, 22, ["mode", "      ms", "ratio", "peak MB", "difference"])
    for name, seconds in result["seconds"].items():
        peak = result["peak_bytes"][name] // 10**6 if result["peak_bytes"] else "-"
        ratio = seconds / result["seconds"][OURS]
        table.row(name, f"{seconds * 1e3:.2f}", f"{ratio:.2f}x", peak, f"{result['difference'][name]:.1e}")
    print(f"FastNorm with --force-fp16 is {result['speedup']:.2f}x the best stock flags.")
