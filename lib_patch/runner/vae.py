"""Run one call of an encoder or a decoder from a record, or else as it is, and note how that went."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from .. import record
from ..ops.dispatch import must_use_torch_ops
from ..ops.registry import OPERATIONS
from ..runtime import notices, shortage, torch_compat
from . import checks, report
from .progress import Stopped, guarded
from .report import Run
from .state import state_of

T = TypeVar("T")
Prepare = Callable[[], AbstractContextManager[record.Options]]
LITTLE = 2**28
"""The bytes that a host is asked to leave free beforehand. The plan asks for more if it needs more."""


def run_vae(model: nn.Module, call: "functools.partial[T]", prepare: Prepare) -> T:
    """Return `call()`, which runs that encoder or decoder. The tensors among the call's arguments are its inputs.

    `prepare()` is entered only while the model is recorded, and gives the options for that.
    """
    state = state_of(model)
    try:
        return _Call(model, call, prepare).run()
    except Stopped as stop:
        state.last_run = report.STOPPED
        raise stop.args[0] from None
    except KeyboardInterrupt:
        state.last_run = report.STOPPED
        raise
    except BaseException as error:
        state.last_run = Run(why_not=f"the picture failed ({notices.one_line(error)})")
        raise


def estimate(model: nn.Module, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype, usual: float) -> float:
    """Return the bytes that a host should free for an input of that shape, in place of its `usual` figure.

    A host that takes this answer must give `Options.make_room`, by which the plan then asks for what it needs. A
    video's VAE gets the host's own figure until it has been seen to gain.
    """
    state = state_of(model)
    is_untried = len(shape) > 4 and not state.has_gained
    is_stock = is_untried or checks.obstacle(model, device, dtype) or state.known_loss(model, device, dtype)
    return usual if is_stock else min(usual, LITTLE)


class _Call(Generic[T]):
    """One call, which may take several attempts. Each starts from the same inputs and the same random numbers."""

    def __init__(self, model: nn.Module, call: "functools.partial[T]", prepare: Prepare) -> None:
        self._model, self._call, self._prepare, self._state = model, call, prepare, state_of(model)
        self._inputs = [x for x in (*call.args, *call.keywords.values()) if isinstance(x, Tensor)]
        self._make_room: Callable[[float], object] | None = None

    def run(self) -> T:
        if not self._inputs or torch.is_grad_enabled() or must_use_torch_ops(*self._inputs):
            return self._as_it_is(Run(why_not="its input is not a usual one, or is followed for gradients"))
        device = torch.device(self._call.keywords.get("device") or self._inputs[0].device)  # an input may wait in RAM
        dtype = torch_compat.autocast_on(device) or self._inputs[0].dtype
        if reason := checks.obstacle(self._model, device, dtype):
            return self._as_it_is(Run(why_not=reason))
        if run := self._state.known_loss(self._model, device, dtype):
            return self._as_it_is(run)
        rewind, outcome = record.Rewind(self._inputs, self._model.modules()), record.Outcome()
        try:
            return self._recorded(device, dtype, rewind, outcome)
        except record.RecordError as error:
            run, shortfall = Run(why_not=str(error)), None
            notices.post(checks.CHECK, f"the VAE runs its own code, as {error}.")
            if isinstance(error, record.NeedsValues):
                self._state.note_loss(self._model, device, dtype, run)
            for operation in OPERATIONS.values():
                operation.forget()  # a kernel may have retired
        except (RuntimeError, MemoryError) as error:
            if not shortage.has_run_out(error, surely=True):
                raise
            run, shortfall = Run(why_not="the record ran out of memory"), str(error)
        rewind.restore()
        if self._make_room:
            self._make_room(math.inf)
        if self._make_room and len(self._inputs[0]) > 1:
            return self._by_samples()
        if shortfall and (self._make_room and not outcome.has_stepped_aside):
            self._prepare = functools.partial(_without_make_room, self._prepare)
            return self.run()
        if shortfall and outcome.stock_bytes > shortage.room(device).most:
            raise torch.cuda.OutOfMemoryError(shortfall)
        y = self._as_it_is(run, shortfall)
        if shortfall and outcome.shown:  # stock has fitted where a record that other code broke up did not
            self._state.note_loss(self._model, device, dtype, report.describe_loss(self._model, outcome))
        return y

    def _recorded(self, device: torch.device, dtype: torch.dtype, rewind: record.Rewind, outcome: record.Outcome) -> T:
        def step_aside() -> None:
            prepared.close()
            if self._make_room:
                self._make_room(math.inf)

        with contextlib.ExitStack() as prepared:
            given = prepared.enter_context(self._prepare())
            self._make_room, streams = given.make_room, checks.may_stream(device)
            options = dataclasses.replace(
                given, name="the VAE", progress=guarded(given.progress), streams=streams, step_aside=step_aside
            )
            y = record.run(self._call, options, outcome, rewind)
        state = self._state
        state.last_run, state.has_gained = report.describe(self._model, outcome, y), outcome.has_gained()
        if not (state.has_gained or outcome.has_given_up):
            state.note_loss(self._model, device, dtype, report.describe_loss(self._model, outcome))
        notices.post(checks.CHECK, None)
        return y

    def _as_it_is(self, run: Run, shortfall: str | None = None) -> T:
        """Run the model's own code. If that runs out of memory too, our `shortfall` is the better message."""
        try:
            y = self._call()
        except (RuntimeError, MemoryError) as error:
            if not (shortfall and shortage.has_run_out(error)):
                raise
        else:
            self._state.last_run = run
            return y
        raise torch.cuda.OutOfMemoryError(shortfall)  # by now, the other error has let go of its tensors

    def _by_samples(self) -> Any:
        """Run the batch one sample at a time, as FastNorm's estimate let the host pass more samples than usual."""
        call, size = self._call, len(self._inputs[0])

        def part(thing: object, i: int) -> object:
            return thing[i : i + 1] if isinstance(thing, Tensor) and thing.shape[:1] == (size,) else thing

        results: list[Any] = []
        for i in range(size):
            keywords = {name: part(value, i) for name, value in call.keywords.items()}
            one = functools.partial(call.func, *(part(each, i) for each in call.args), **keywords)
            results.append(_Call(self._model, one, self._prepare).run())
        return torch.cat(results)


@contextlib.contextmanager
def _without_make_room(prepare: Prepare) -> Any:
    """Yield the same options without `make_room`, as the host has made all the room that it will."""
    with prepare() as options:
        yield dataclasses.replace(options, make_room=None)
