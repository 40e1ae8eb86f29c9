"""See every call of torch that a model makes. One that we know extends the graph, and any other gets real values."""

import contextlib
import functools
import re
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..ops import widening
from ..runtime import notices, shortage, torch_compat
from . import calls, lazy, meta
from .errors import CannotWrap, NeedsValues, NotLocal, RecordError
from .keeper import is_plain
from .nodes.graph import Value
from .options import Options
from .outcome import Outcome
from .rewind import Rewind
from .tape import Tape

T = TypeVar("T")
_WRITES = {f"__{name}__" for name in "setitem iadd isub imul idiv itruediv ipow imod ifloordiv".split()}  # noqa: SIM905
_EXPORTS = {"numpy", "__array__", "__dlpack__", "untyped_storage", "storage"}
_DRAWS = re.compile("rand.*|(normal|uniform|bernoulli|multinomial|poisson|exponential|rrelu|.*dropout.*)_?")


def run(call: Callable[[], T], options: Options, outcome: Outcome | None = None, rewind: Rewind | None = None) -> T:
    """Return `call()`, recorded and then computed. No gradient may be wanted.

    `outcome` is filled in, also if the call fails. An error of the model's own passes as it is, and so does running out
    of memory. Any other fault is a `RecordError`, after which `rewind` can undo the run.
    """
    return _run(call, Recorder(Tape(options, outcome or Outcome()), rewind))


def run_local(
    call: Callable[[Tensor], Tensor],
    x: Tensor,
    options: Options,
    outcome: Outcome | None = None,
    rewind: Rewind | None = None,
) -> Tensor:
    """Return `call(x)` for an upscaler, whose `options` must say `is_local`.

    If the model cannot run in strips, this raises `NotLocal` before any work is done, unless the options let the record
    step aside. Only in that case does a write to the input reach `x`.
    """
    tape = Tape(options, outcome or Outcome())
    inputs = [tape.new(Value(x), meta.cast(x, x.dtype))] * (2 if options.step_aside else 1)
    y = _run(lambda: call(inputs.pop()), Recorder(tape, rewind))
    if inputs and not inputs[0].is_set_to(x) and not torch.equal(inputs[0], x):
        x.copy_(inputs[0])
    return y


class _Failure(BaseException):
    """Carries an error of the record's past the model's code, which might catch it and take another way."""


def _run(call: Callable[[], T], recorder: "Recorder") -> T:
    _drop_spent_recorders()
    tape, depth, was_in_recorder = recorder.tape, torch_compat.function_modes(), torch_compat.in_recorder()
    results: list[T] = []  # whoever takes the result out is its only holder
    try:
        try:
            with torch_compat.set_in_recorder(True):
                recorder.__enter__()
                results.append(call())
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # or whoever keeps the error would keep the tensors
            raise
        finally:
            recorder.leave(depth, was_in_recorder)
        return recorder.guarded(recorder.finish, results)
    except _Failure as failure:
        (cause,) = failure.args
        traceback.clear_frames(cause.__traceback__)
        traceback.clear_frames(failure.__traceback__)
        if shortage.has_run_out(cause, surely=True):
            raise cause from cause.__cause__
        results.clear()
        _salvage(tape)
        if isinstance(cause, NotLocal | CannotWrap):
            raise cause from None
        raise RecordError(f"the record failed ({notices.one_line(cause)})") from cause
    except Exception as error:
        _salvage(tape)
        if lazy.is_about_a_placeholder(error):
            raise NeedsValues("some of its code needs real tensors, such as TorchScript") from error
        raise
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        raise
    finally:
        recorder.leave(depth, was_in_recorder)  # again, as Ctrl+C may have cut the first time short
        tape.abandon()


def _drop_spent_recorders() -> None:
    """Take recorders whose run has ended off torch's stack of modes.

    After Ctrl+C under a debugger, torch may put a recorder back on its stack long after that one's run has ended.
    """
    while isinstance(mode := torch_compat.function_mode(), Recorder) and not mode.is_on:
        torch_compat.restore_modes(torch_compat.function_modes() - 1, torch_compat.in_recorder())


def _salvage(tape: Tape) -> None:
    """Compute the tensors that other code has kept from a run that failed, as far as that can be done."""
    with contextlib.suppress(Exception):
        tape.copies = []
        tape.leave_strips()
        tape.finish([None])


class _Function(NamedTuple):
    function: Callable[..., Any]
    """What to call. If somebody has wrapped torch's function, the wrapper is running already."""
    name: str
    is_torchs: bool
    works_in_place: bool
    draws: bool


@functools.lru_cache(1024)
def _described(function: Any) -> _Function:
    function = torch_compat.own_function(function)
    name = getattr(function, "__name__", "").partition(".")[0]
    if name == "__get__":
        name = getattr(function.__self__, "__name__", name)
    in_place = name.endswith("_") and not name.endswith("__")
    return _Function(function, name, torch_compat.is_own(function), in_place, bool(_DRAWS.fullmatch(name)))


class Recorder(TorchFunctionMode):
    def __init__(self, tape: Tape, rewind: Rewind | None = None) -> None:
        super().__init__()
        self.tape, self._rewind = tape, rewind
        self.is_on = True
        """False once the model has returned. Should the mode still be on torch's stack then, it passes all calls on."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, tape = kwargs or {}, self.tape
        if not self.is_on:
            return function(*args, **kwargs)
        function, name, is_torchs, in_place, draws = _described(function)
        in_place = in_place or bool(kwargs.get("inplace"))
        placeholders = lazy.placeholders_in((*args, *kwargs.values()) if kwargs else args)
        if draws and self._rewind and kwargs.get("training", True):
            self._rewind.before_draw(kwargs.get("generator"), calls.device_of_draw(args, kwargs))
        if placeholders or (name in calls.BEGINNINGS and not tape.options.is_local):
            y = self.guarded(self._record, name, function, args, kwargs, placeholders, in_place, is_torchs)
            if y is not NotImplemented:
                return y
        written = [*args[:1], *kwargs.values()][:1] if in_place or name in _WRITES or name in _EXPORTS else []
        written += [kwargs["out"]] if "out" in kwargs else []
        given = args
        if placeholders or written or tape.copies:
            args, kwargs = self.guarded(self._hand_over, name, args, kwargs, written)
        y = widening.widened(function, *args, **kwargs) if name in widening.PRODUCTS else function(*args, **kwargs)
        if name in ("to", "cuda"):
            tape.keeper.note_move(args[0], y)
        return given[0] if placeholders and args and y is args[0] else y

    def leave(self, depth: int, was_in_recorder: bool) -> None:
        """Stop recording, and put torch's stack of modes back as it was.

        Ctrl+C may have come while torch had taken the mode off its stack, so the stack is not popped blindly.
        """
        self.is_on = False
        torch_compat.restore_modes(depth, was_in_recorder)

    def guarded(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call code of our own, whose errors the model must not see. An upscaler may step aside, and not refuse."""
        try:
            try:
                return function(*arguments)
            except NotLocal:
                if not self.tape.options.step_aside:
                    raise
            self._step_aside()
            return function(*arguments)
        except Exception as error:
            raise _Failure(error) from None

    def _record(
        self,
        name: str,
        function: Any,
        args: Any,
        kwargs: Any,
        placeholders: list[Tensor],
        in_place: bool,
        is_torchs: bool,
    ) -> Any:
        tape, y = self.tape, NotImplemented
        if tape.outcome.has_stepped_aside:
            return y
        is_ours = all(lazy.own_handle(x).buffer.owner is tape for x in placeholders)
        if is_torchs and is_ours and not torch.is_grad_enabled():
            y = calls.record(tape, name, function, args, kwargs, in_place)
        if y is NotImplemented and placeholders and tape.options.is_local:
            raise NotLocal(f"a call of {name.strip('_')}")
        return y

    def _hand_over(self, name: str, args: Any, kwargs: Any, written: list[Any]) -> tuple[Any, Any]:
        """Return real arguments for a call that is not recorded, and get ready for what it writes."""
        tape = self.tape
        if tape.outcome.is_losing() and tape.options.step_aside and not tape.outcome.has_stepped_aside:
            self._step_aside()
        if tape.copies and calls.reads_the_output(tape, name, args, kwargs):
            tape.compute([])
        if name not in _EXPORTS:  # a write may change the tensor's shape or memory too, so it gets the object itself
            for x in lazy.placeholders_in([*written, *args[: name == "__set__"]]):
                if (handle := lazy.handle_of(x)) and handle.buffer.owner is tape:  # it may stand there twice
                    tape.release(x)
        args, kwargs = tape.real((args, kwargs))
        for x in filter(is_plain, torch_compat.tree_flatten(tape.real(written))[0]):
            tape.keeper.before_write(x, name not in _EXPORTS)
            if self._rewind:
                self._rewind.before_write(x)
        return args, kwargs

    def _step_aside(self) -> None:
        """Give every placeholder its values, and record no more. The model goes on as it would without us."""
        tape = self.tape
        tape.outcome.has_stepped_aside = True
        tape.leave_strips()
        if tape.options.step_aside:
            tape.options.step_aside()
        tape.finish([None], is_final=False)

    def finish(self, results: list[Any]) -> Any:
        y = self.tape.finish(results)
        self.tape.evaluator.progress.end()
        return y
