"""Describe one call of a VAE: the way that it took, and any gain that other code has cost it."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Literal

from torch import Tensor, nn

from .. import record
from ..runtime import torch_compat


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    """How one call of an encoder or a decoder went."""

    why_not: str | None = None
    """Why the result is not FastNorm's, in words that can follow "as". If this is set, the figures mean nothing."""
    stopped: bool = False
    """Whether the user stopped the call."""
    width: int = 0
    height: int = 0
    dtype: str = ""
    """The size and the dtype are those of the convolution with the most pixels."""
    scaled: bool = False
    """Whether numbers were scaled down so that fp16 could hold them."""
    strips: int = 0
    """The number of strips, or 0 if the picture ran whole."""
    bytes: int = 0
    """The most memory that the call took on its device."""
    parked: int = 0
    """The most bytes that waited in RAM at once."""
    moved: int = 0
    """All the bytes that went between the device and RAM."""
    lost: Literal["memory", "range", "both"] | None = None
    """The gain that other code has cost, if any."""
    by: str | None = None
    """The file of that code, if it is known."""

    @property
    def rung(self) -> str:
        return "parked" if self.parked else "strips" if self.strips else "whole"

    def as_dict(self) -> dict[str, object]:
        """Return the facts that apply, with the names that the status route documents."""
        figures = ("width", "height", "scaled", "strips", "bytes", "parked", "moved", "rung", "dtype")
        names = ("why_not", *(() if self.why_not else figures), *(("lost", "by") if self.lost else ()))
        return {name: getattr(self, name) for name in names}


STOPPED = Run(why_not="it was stopped", stopped=True)


def describe(model: nn.Module, outcome: record.Outcome, result: object) -> Run:
    """Return the report of a recorded call that has ended with that result."""
    if outcome.has_given_up:
        return STOPPED
    if outcome.dtype is None or outcome.has_stepped_aside:
        return describe_loss(model, outcome)
    run = Run(
        width=outcome.width,
        height=outcome.height,
        dtype=str(outcome.dtype).removeprefix("torch."),
        scaled=outcome.scaled,
        strips=outcome.strips,
        bytes=outcome.bytes,
        parked=outcome.parked,
        moved=outcome.moved,
    )
    scaled, large = [each for each in outcome.shown if each.was_scaled], outcome.large_shown()
    if scaled and isinstance(result, Tensor) and result.isnan().any():
        return dataclasses.replace(run, lost="range", by=scaled[0].file or _file_of_a_hook(model))
    return dataclasses.replace(run, lost="memory", by=large[0].file or _file_of_a_hook(model)) if large else run


def describe_loss(model: nn.Module, outcome: record.Outcome) -> Run:
    """Return the report for the calls of a model that runs as it is, since a record has gained nothing."""
    if outcome.dtype is None:
        return Run(why_not="its weights are of a kind that FastNorm cannot compute with")
    files = (each.file for each in (*outcome.large_shown(), *outcome.shown) if each.file)
    by = next(files, None) or _file_of_a_hook(model)
    return Run(why_not="other code needs its whole pictures again and again", lost="memory", by=by)


def _file_of_a_hook(model: nn.Module) -> str | None:
    """Return the file of the first hook on the model that is not FastNorm's.

    Code that only keeps a tensor makes no call that would give it away, so it is taken to be a layer's hook.
    """
    hooks = (hook for layer in model.modules() for hook in torch_compat.hooks_of(layer))
    return next((file_of(hook) for hook in hooks if not type(hook).__module__.startswith("lib_patch.")), None)


def file_of(function: Callable[..., object]) -> str | None:
    """Return the file in which a function, a method or a callable object was written."""
    function = function.func if isinstance(function, functools.partial) else function
    code = getattr(function if inspect.isroutine(function) else type(function).__call__, "__code__", None)
    return code and code.co_filename
