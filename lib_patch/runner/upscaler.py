"""Run an upscaler on a whole picture, in flat memory, if all its steps can run in strips."""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from .. import record
from ..ops import channels_last
from ..runtime import notices, torch_compat
from . import checks
from .progress import Stopped, guarded
from .report import Run
from .state import state_of

Upscale = Callable[[Tensor], Tensor]
MARGIN, PERIOD = 128, 48
"""A texture that must be repeated gets so many pixels around it. Any block of pixels in a model divides the period."""


class Refusal(Exception):
    """An upscaler cannot run without tiles. The message says why, in words that can follow "as"."""


def upscale(
    model: nn.Module,
    call: Upscale,
    x: Tensor,
    *,
    wraps: bool = False,
    progress: Callable[[float], object] | None = None,
    reclaimable: Callable[[torch.device], float] | None = None,
    to_ram: bool = True,
) -> Tensor:
    """Return `call(x)`, which runs the model, or raise a `Refusal` so that the host uses its tiles.

    `x` is never changed. The keywords are those of `Options`.
    """
    if reason := _why_not(model, x):
        raise Refusal(reason)
    options = dataclasses.replace(_options(x, progress), wraps=wraps, reclaimable=reclaimable, to_ram=to_ram)
    rewind = record.Rewind()
    try:
        try:
            return _recorded(call, x, options, rewind)
        except record.CannotWrap:
            rewind.restore()
            return _in_the_middle(call, x, dataclasses.replace(options, wraps=False), rewind)
    except (record.NotLocal, record.RecordError) as error:
        rewind.restore()
        if type(error) is record.RecordError:
            raise Refusal(f"of an error ({error})") from error
        state_of(model).note_loss(model, x.device, x.dtype, run := _unknown(model, call))
        raise Refusal(run.why_not) from error


def upscale_or_step_aside(model: nn.Module, call: Upscale, x: Tensor) -> Tensor:
    """Return `call(x)` for a caller that has no tiles: in strips if that can be, and otherwise as the model is."""
    state, rewind, outcome = state_of(model), record.Rewind([x]), record.Outcome()
    if _why_not(model, x):
        return call(x)
    options = dataclasses.replace(_options(x, state.progress), low_memory=True, step_aside=lambda: None)
    try:
        y = _recorded(call, x, options, rewind, outcome)
    except record.RecordError as error:
        notices.post("upscaler", f"an upscaler runs whole, as {error}.")
        rewind.restore()
        return call(x)
    if outcome.has_stepped_aside:
        state.note_loss(model, x.device, x.dtype, _unknown(model, call))
        notices.post("upscaler", f"{type(model).__name__} runs whole, as FastNorm cannot run it in strips.")
    return y


def _why_not(model: nn.Module, x: Tensor) -> str | None:
    known = state_of(model).known_loss(model, x.device, x.dtype)
    return known.why_not if known else checks.obstacle(model, x.device, torch_compat.autocast_on(x.device) or x.dtype)


def _unknown(model: nn.Module, call: Upscale) -> Run:
    name = getattr(getattr(call, "architecture", None), "name", type(model).__name__)
    return Run(why_not=f"FastNorm cannot run {name} without tiles")


def _options(x: Tensor, progress: Callable[[float], object] | None) -> record.Options:
    return record.Options(
        name="the upscaler",
        is_local=True,
        channels_last=channels_last.pays_on(x.device, torch_compat.autocast_on(x.device) or x.dtype),
        progress=guarded(progress),
        streams=checks.may_stream(x.device),
    )


def _recorded(
    call: Upscale, x: Tensor, options: record.Options, rewind: record.Rewind, outcome: record.Outcome | None = None
) -> Tensor:
    try:
        with torch.no_grad():
            return record.run_local(call, x, options, outcome, rewind)
    except Stopped as stop:
        raise stop.args[0] from None


def _in_the_middle(call: Upscale, x: Tensor, options: record.Options, rewind: record.Rewind) -> Tensor:
    """Upscale the middle of a repeated texture, for a model that would pad the texture itself on one side.

    The model's blocks of pixels fall as they would on the middle one of three repeats.
    """
    size = x.shape[2:]
    margins = [MARGIN + (side - MARGIN) % PERIOD for side in size]
    rows, columns = (torch.arange(-m, side + m, device=x.device) % side for m, side in zip(margins, size, strict=True))
    return _recorded(functools.partial(_cropped, call, margins), x[:, :, rows[:, None], columns], options, rewind)


def _cropped(call: Upscale, margins: list[int], x: Tensor) -> Tensor:
    height, y = x.shape[2], call(x)
    top, left = (margin * y.shape[2] // height for margin in margins)
    return y[:, :, top:-top, left:-left].contiguous()
