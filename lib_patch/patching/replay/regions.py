"""Take a module from usual runs to a captured graph, and replay that graph for as long as it is valid.

A region is a module that may be replayed: the whole UNet, or one of its blocks. For each signature (see `arguments`),
a region goes through these calls:
1. It runs as usual, which merges LoRAs, converts filters and lets cuDNN choose its kernels.
2. It runs as usual under a trace. If all that ran is known, a guard is made.
3. If the guard holds, it runs as usual once more, is captured, and its first replay is compared with that run.
4. From then on it is replayed, for as long as the guard holds.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...runtime import shortage, torch_compat
from ...runtime.cuda import graphs, self_check
from .. import edits, known, layout_guard
from . import steps
from .arguments import Arguments
from .captured_call import CapturedCall
from .guard import Guard
from .refusal import Refusal
from .steps import Step
from .tracing import Trace, is_library

PREPARING_CALLS = 5
"""Under `on`, the most calls before the first replay: two to refuse the whole UNet, and three for its blocks."""
MOST_CASES = 8
PAID_AFTER, LONGEST_PAUSE = 8, 64
"""Losing a graph before PAID_AFTER replays doubles the pause before the next attempt, up to LONGEST_PAUSE calls."""
SPARE_MEMORY = 2**29
"""`auto` leaves this many bytes free on the card, besides as much again as the graphs take."""
_PREPARING = "its graph is being prepared"
_NO_ROOM = "the card has no memory to spare"


@dataclass
class _Case:
    """The state of a region's calls that have one signature, under one set of torch's settings."""

    key: object
    guard: Guard | None = None
    captured: CapturedCall | None = None
    replays: int = 0
    setbacks: int = 0
    pause: int = 1
    """This many calls run as usual before the next attempt."""
    why_not: str = _PREPARING

    def set_back(self, why_not: str) -> None:
        self.setbacks = 0 if self.replays >= PAID_AFTER else self.setbacks + 1
        self.guard, self.captured, self.replays = None, None, 0
        self.pause = min(2 ** max(self.setbacks - 1, 0), LONGEST_PAUSE)
        self.why_not = why_not if self.setbacks > 1 else _PREPARING

    def refuse(self, why_not: str) -> None:
        self.guard, self.captured, self.pause, self.why_not = None, None, LONGEST_PAUSE, why_not


class Region:
    """The graphs of one module. The module's patch state holds this object, but a copy or a pickle starts afresh."""

    def __init__(self, family: known.Family, is_whole: bool) -> None:
        self._family, self._is_whole = family, is_whole
        self._cases: list[_Case] = []
        """The most recently used case comes first."""
        self._novelties = 0
        """This counts the calls in a row whose signature was new."""

    def run(
        self, module: nn.Module, forward: Callable[..., Any], args: Sequence[object], kwargs: dict[str, Any], step: Step
    ) -> Any:
        """Replay the call if its graph is ready and its guard holds. Otherwise run it as usual, and prepare a graph."""
        try:
            if why_not := steps.why_not_now(step.device):
                raise Refusal(why_not)
            arguments = Arguments(args, kwargs, self._family.unread_options)
        except Refusal as refusal:
            step.why_not = step.why_not or str(refusal)
            return forward(*args, **kwargs)
        with graphs.LOCK:
            case = self._case_for(
                (arguments.signature, torch_compat.numerical_settings(), layout_guard.has_unknown_code())
            )
            if case.guard and not step.is_timed:
                if not _holds(case.guard, module):
                    self._forget_graphs()
                    case.set_back("something that it reads keeps changing")
                elif case.captured and case.captured.graph.is_live:
                    case.replays += 1
                    step.is_whole, step.blocks = self._is_whole, step.blocks + (not self._is_whole)
                    return case.captured.replay(arguments)
                elif case.captured and case.replays >= PAID_AFTER:  # only its memory was taken, so the guard stays
                    case.captured, case.replays, case.setbacks = None, 0, 0
                elif case.captured:
                    case.set_back("its memory keeps being needed")
        return self._run_as_usual(module, forward, arguments, case, step)

    def _case_for(self, key: object) -> _Case:
        for index, case in enumerate(self._cases):
            if case.key == key:
                self._novelties = 0
                self._cases.insert(0, self._cases.pop(index))
                return case
        self._novelties += 1
        self._cases = [case := _Case(key), *self._cases[: MOST_CASES - 1]]
        if self._novelties > MOST_CASES // 2:
            case.why_not = "one of its arguments is a new number or object at each step"
        return case

    def _forget_graphs(self) -> None:
        """Drop the other cases' graphs.

        A change for one signature is a change for all, and a stale guard would keep the old objects alive.
        """
        for case in self._cases[1:]:
            if case.guard:
                case.set_back(_PREPARING)

    def _run_as_usual(
        self, module: nn.Module, forward: Callable[..., Any], arguments: Arguments, case: _Case, step: Step
    ) -> Any:
        waits = case.pause > 0 or step.is_timed
        case.pause = max(case.pause - 1, 0)
        blocks_may_replay = step.blocks_may_replay
        if case.why_not is _PREPARING or not waits:
            step.is_preparing, step.blocks_may_replay = True, False
        elif self._is_whole:
            step.why_not = case.why_not
        try:
            if waits:
                return forward(*arguments.args, **arguments.kwargs)
            return (self._capture if case.guard else self._study)(module, forward, arguments, case, step)
        finally:
            step.blocks_may_replay, step.why_not = blocks_may_replay, step.why_not or case.why_not

    def _study(
        self, module: nn.Module, forward: Callable[..., Any], arguments: Arguments, case: _Case, step: Step
    ) -> Any:
        """Run the call under a trace, and make its guard if all the code that ran is known."""
        if why_not := _obstacle(module, arguments, step.device):
            case.refuse(why_not)
            step.blocks_may_replay, step.why_not = True, why_not
            return forward(*arguments.args, **arguments.kwargs)
        with (trace := Trace()).running():
            result = forward(*arguments.args, **arguments.kwargs)
        if trace.unknown:
            case.refuse(f"{known.UNKNOWN}{trace.unknown}")
            return result
        try:
            with graphs.LOCK:
                case.guard = Guard(module, trace, arguments.objects)
        except Exception as error:
            case.refuse(steps.give_up(error))
        return result

    def _capture(
        self, module: nn.Module, forward: Callable[..., Any], arguments: Arguments, case: _Case, step: Step
    ) -> Any:
        """Run the call as usual, and then capture it and compare the first replay with that run."""
        try:
            captured = CapturedCall(arguments, may_upload=self._is_whole)
        except (Refusal, torch.cuda.OutOfMemoryError) as error:
            case.refuse(str(error) if type(error) is Refusal else _NO_ROOM)
            return forward(*arguments.args, **arguments.kwargs)
        if self._is_whole or not graphs.held(step.device):
            with graphs.QUIET:
                torch.cuda.empty_cache()  # a pool cannot use the cache, and the run's own need shows in its growth
        reserved = torch.cuda.memory_reserved(step.device)
        result = captured.rehearse(forward, arguments)
        need = torch.cuda.memory_reserved(step.device) - reserved
        try:
            if step.spares_memory and not _can_spare(step.device, need):
                raise Refusal(_NO_ROOM)
            with graphs.QUIET, graphs.LOCK:
                if not (case.guard and _holds(case.guard, module)):
                    case.set_back("it changes something that it reads")
                    return result
                captured.capture(forward)
                captured.compare(result)
            case.captured, case.why_not = captured, _PREPARING
        except Refusal as refusal:
            case.refuse(str(refusal))
        except Exception as error:
            if type(error).__module__.partition(".")[0] in self._family.packages:  # as for Interrupt
                raise
            case.refuse(_NO_ROOM if shortage.has_run_out(error) else steps.give_up(error))
        return result


def _can_spare(device: torch.device, need: int) -> bool:
    return graphs.free_memory(device) - need >= SPARE_MEMORY + need + graphs.held(device)


def _holds(guard: Guard, module: nn.Module) -> bool:
    try:
        return guard.holds(module)
    except Exception:  # it reads others' properties, and compares their dicts' keys
        return False


def _obstacle(module: nn.Module, arguments: Arguments, device: torch.device) -> str | None:
    """Return a reason against replay that a trace would not show, or None."""
    if sys.getprofile():
        return "a profiler is running"
    if {x.device for x in arguments.tensors} != {device}:
        return "its arguments are not all on one card"
    for layer in edits.modules_of(module):
        for tensor in torch_compat.own_tensors(layer):
            if type(tensor) not in (nn.Parameter, Tensor):
                return f"it has weights of the kind {type(tensor).__name__}"
            if tensor.device != device:
                return "some of its weights are offloaded"
        if torch_compat.is_compiled(layer):
            return "some of its layers are compiled"
        if isinstance(layer, nn.Dropout) and layer.training and layer.p:
            return "it is in training mode, and draws random numbers"
        for hook in torch_compat.hooks_of(layer) if layer is not module else ():
            if is_library(origin := known.origin(hook).partition(":")[0]) and not origin.startswith("lib_patch."):
                return f"{known.UNKNOWN}{known.named(hook)}"
    return self_check.obstacle(device, steps.CHECK)
