"""Run an upscaler on a whole picture, in flat memory, if each of its pixels comes only from those near it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .. import record
from ..record import NotLocal as Refusal
from ..runtime import notices, shortage, torch_compat
from .rules import channels_last, runner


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
