"""Run an upscaler on a whole picture, in flat memory, if each of its pixels comes only from those near it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .. import record
from ..ops import channels_last
from ..runtime import notices, shortage, torch_compat
from . import checks
from .progress import Stopped, guarded


def upscale(
    model: nn.Module,
    call: Callable[[Tensor], Tensor],
    x: Tensor,
    *,
    wraps: bool = False,
    progress: Callable[[float], object] | None = None,
    reclaimable: Callable[[torch.device], float] | None = None,
    low_memory: bool | None = None,
    to_ram: bool = True,
) -> Tensor:
    """Return `call(x)`, which runs the model, or raise a `Refusal` that says why not. See `Options` for the rest."""
    dtype = torch_compat.autocast_on(x.device) or x.dtype
    if reason := checks.obstacle(model, x.device, dtype):
        raise record.NotLocal(reason)
    options = record.Options(
        name="the upscaler",
        low_memory=low_memory,
        channels_last=channels_last.pays_on(x.device, dtype),
        progress=guarded(progress),
        reclaimable=reclaimable,
        streams=checks.may_stream(x.device),
        wraps=wraps,
        to_ram=to_ram,
    )
    try:
        with torch.no_grad():
            return record.run_local(call, x, options)
    except Stopped as stop:
        raise stop.args[0] from None
    except (RuntimeError, TypeError, AssertionError) as error:
        if shortage.has_run_out(error, surely=True):
            raise
        raise record.NotLocal(notices.one_line(error)) from error
