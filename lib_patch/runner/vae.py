"""Run one call of an encoder or a decoder from a record, or else as it is, and note how that went."""

import contextlib
import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

import torch
from torch import Tensor, nn

from .. import record
from ..ops.dispatch import is_recorded
from ..ops.registry import OPERATIONS
from ..runtime import notices, shortage, torch_compat
from . import checks, report
from .progress import Stopped, guarded
from .report import Run
from .state import state_of

T = TypeVar("T")
LITTLE = 2**28
"""The bytes that a host is asked to leave free beforehand. The plan asks for more if it needs more."""


def run_vae(
    model: nn.Module, call: "functools.partial[T]", prepare: Callable[[], AbstractContextManager[record.Options]]
) -> T:
    """Return `call()`, which runs that encoder or decoder. The tensors among the call's arguments are its inputs.

    `prepare()` is entered only while the model is recorded, and gives the options for that.
    """
    state, inputs = state_of(model), [x for x in (*call.args, *call.keywords.values()) if isinstance(x, Tensor)]
    reason: str | None = "its input is not a usual one, or is followed for gradients"
    if inputs and not (torch.is_grad_enabled() or is_recorded(*inputs)):
        device = inputs[0].device
        reason = checks.obstacle(model, device, torch_compat.autocast_on(device) or inputs[0].dtype)
    if reason:
        state.last_run = Run(why_not=reason)
        return call()
    try:
        with prepare() as options:
            if options.make_room:
                with contextlib.suppress(torch.cuda.OutOfMemoryError):
                    return _recorded(model, call, options, device)
                options.make_room(math.inf)
            return _recorded(model, call, options, device)
    except Stopped as stop:
        state.last_run = report.STOPPED
        raise stop.args[0] from None
    except BaseException as error:
        state.last_run = Run(why_not=f"the picture failed ({notices.one_line(error)})")
        raise


def estimate(model: nn.Module, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype, usual: float) -> float:
    """Return the bytes that a host should free for an input of that shape, in place of its `usual` figure.

    A host that takes this answer must give `Options.make_room`, by which the plan then asks for what it needs.
    """
    return usual if checks.obstacle(model, device, dtype) else min(usual, LITTLE)


def _recorded(model: nn.Module, call: Callable[[], T], options: record.Options, device: torch.device) -> T:
    options = options._replace(name="the VAE", progress=guarded(options.progress), streams=checks.may_stream(device))
    outcome = record.Outcome()
    try:
        y = record.run(call, options, outcome)
    except (RuntimeError, TypeError, AssertionError) as error:  # a refused launch, or code that needs a real tensor
        if shortage.has_run_out(error, surely=True):
            raise
        reason = notices.one_line(error)
    else:
        state_of(model).last_run = report.describe(model, outcome, y)
        notices.post(checks.CHECK, None)
        return y
    for operation in OPERATIONS.values():
        operation.forget()  # a kernel may have retired
    y = call()  # if the input was at fault, this raises stock's own error
    state_of(model).last_run = Run(why_not=reason)
    notices.post(checks.CHECK, f"the VAE runs its own steps ({reason}).")
    return y
