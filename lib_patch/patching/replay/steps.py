"""Decide whether any part of a step may be replayed, and note how much was. A step is one call of a UNet."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime import notices, torch_compat
from ...runtime.cuda import cards, graphs
from .pace import Pace

CHECK = "replay"
"""This is the name of replay's part of the self-check."""
TOPIC = "doubt about replay"
"""This is the topic of the notice that replay is off. Replay stays off for as long as that notice stands."""
_MOST_SHAPES = 64


class Summary(NamedTuple):
    """A report of how much of one step was replayed."""

    is_whole: bool = False
    blocks: int = 0
    total_blocks: int = 0
    why_not: str | None = None
    """This says why the rest of the step was not replayed."""

    def __str__(self) -> str:
        if self.is_whole:
            return "the whole step"
        share = f"{self.blocks} of {self.total_blocks} blocks" if self.blocks else "none"
        share += ", each by itself" * (0 < self.blocks == self.total_blocks)
        return f"{share}, because {self.why_not or 'other code has replaced the forward of the UNet'}"


@dataclass
class Step:
    """The state that the regions (the UNet and its blocks) share while one step runs."""

    device: torch.device
    spares_memory: bool
    is_timed: bool
    """The step is being timed, so regions may note a signature but must run as usual."""
    blocks_may_replay: bool = True
    """This is false while the graph of the whole UNet is being prepared."""
    is_whole: bool = False
    is_preparing: bool = False
    blocks: int = 0
    total_blocks: int = 0
    why_not: str | None = None

    def is_replayed(self) -> bool:
        return (self.is_whole or self.blocks > 0) and not self.is_preparing


class _Thread(threading.local):
    step: Step | None = None


thread = _Thread()


class Steps:
    """The timings and the last summary of one UNet.

    The UNet's patch state holds this object, but a copy or a pickle of the model starts afresh.
    """

    def __init__(self) -> None:
        self.last: Summary | None = None
        self._paces: dict[tuple[torch.Size, ...], Pace] = {}

    def run(self, call: Callable[[], Any], arguments: Sequence[object], is_auto: bool) -> Any:
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        why_not = _obstacle(tensors[0].device if tensors else torch.device("cpu"))
        if why_not:
            self.last = Summary(why_not=why_not)
            return call()
        pace, outer = self._pace_for(tensors), thread.step
        step = Step(tensors[0].device, is_auto, is_timed=is_auto and pace.is_timing_the_usual_step())
        was_declined = is_auto and pace.why_not is not None and not step.is_timed
        try:
            thread.step = None if was_declined else step
            result = pace.run(call, step.is_replayed) if is_auto else call()
        except torch.cuda.OutOfMemoryError:
            graphs.release()  # the host may try again
            raise
        finally:
            thread.step = outer
        why_not = pace.why_not if is_auto else None
        if why_not and step.is_replayed():
            graphs.release(step.device)
        self.last = Summary(step.is_whole, step.blocks, step.total_blocks, why_not or step.why_not)
        return result

    def _pace_for(self, tensors: list[Tensor]) -> Pace:
        shapes = tuple(x.shape for x in tensors)
        if shapes not in self._paces:
            if len(self._paces) >= _MOST_SHAPES:
                self._paces.clear()
            self._paces[shapes] = Pace()
            graphs.trim()  # nobody knows yet how much memory a step of this size takes
        return self._paces[shapes]


def why_not_now(device: torch.device) -> str | None:
    """Return why this thread cannot replay at this moment, or None. Code between two blocks may change the answer."""
    if torch.is_grad_enabled():
        return "gradients are on"
    if torch_compat.is_tracing() or torch_compat.has_modes() or torch_compat.global_hooks():
        return "other code is following all of torch's calls"
    if torch_compat.stream_reader(device.index)():
        return "it runs on a stream other than the default one"
    return None


def give_up(error: Exception) -> str:
    """Turn replay off until the program is restarted, and return why."""
    graphs.release()
    notices.post(TOPIC, f"steps are no longer replayed ({notices.one_line(error)}).")
    return _doubt() or ""


def _doubt() -> str | None:
    said = notices.standing().get(TOPIC)
    return said and f"of a doubt {said[said.index('(') : -1]}"


def _obstacle(device: torch.device) -> str | None:
    if not cards.nvidia(device):
        return "it needs an NVIDIA card"
    if device.index != torch.cuda.current_device():
        return "it runs on a card other than torch's current one"
    if torch_compat.compiler_has_graphs():
        return "torch.compile's own graphs are in use, which free memory that ours would read"
    return _doubt() or why_not_now(device)
