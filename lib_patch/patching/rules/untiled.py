"""Run an upscaler on a whole picture, in flat memory, if each of its pixels comes only from those near it."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ... import record
from ...record import NotLocal as Refusal
from ...runtime import notices, shortage, torch_compat
from .. import edits, known
from . import channels_last, runner


def upscale(
    model: nn.Module,
    call: Callable[[Tensor], Tensor],
    x: Tensor,
    *,
    wraps: bool = False,
    progress: Callable[[float], object] | None = None,
    low_memory: bool | None = None,
    to_ram: bool = True,
) -> Tensor:
    """`call(x)`, which runs the model. With `wraps`, the picture's edges are neighbours. `Refusal` says why not."""
    dtype = torch_compat.autocast_on(x.device) or x.dtype
    if reason := runner.obstacle(model, x.device, dtype):
        raise Refusal(reason)
    options = record.Options("auto", low_memory, channels_last.pays_on(x.device, dtype), progress=progress)
    options = runner.for_a_run(options, x.device)._replace(name="the upscaler", wraps=wraps, to_ram=to_ram)
    try:
        with torch.no_grad():
            return record.run_local(call, x, options)
    except runner.Stopped as stop:
        raise stop.args[0] from None
    except (RuntimeError, TypeError, AssertionError) as error:
        if shortage.has_run_out(error, surely=True):
            raise
        raise Refusal(notices.one_line(error)) from error


def _applies(module: Any, options: edits.Options) -> bool:
    """Only `low_memory=True` asks for this. A host that calls the model on tiles would gain nothing."""
    cls = edits.stock_class(module)
    return bool(options.low_memory and options.fuse and known.family_of(cls, "upscalers")) and (
        hasattr(module, "hyperparameters") or bool(known.family_of(cls, "models"))
    )


def _run(model: Any, stock: Any, *args: Any, **kwargs: Any) -> Any:
    if [*map(type, args)] == [Tensor] and not (kwargs or torch.is_grad_enabled()):
        call = functools.partial(stock, model)
        with contextlib.suppress(Refusal):
            return upscale(model, call, *args, progress=runner.PROGRESS.get(model), low_memory=True, to_ram=False)
    return NotImplemented


RULE = edits.Override("upscaler", _applies, "forward", _run, lambda _: True)
