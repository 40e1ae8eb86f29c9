"""Take the fastest way that fits the memory: whole, in strips, with strips parked in RAM, or else none."""

import contextlib
import math
from collections.abc import Collection
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from ..runtime import notices, parking, shortage
from ..runtime.shortage import Room
from . import passes
from .execution import Execution
from .graph import Node, Options, Rung, ordered
from .memory import Count, Usage
from .norm import Norm
from .schedule import Plan

RUNGS = (Rung(), Rung(by_samples=True), Rung(32, True), Rung(32, True, parks=True), Rung(8, True, parks=True))
"""The last has a third of the working memory, for four times the launches."""
WITHOUT_GROUP_NORM = (*RUNGS[:3], Rung(16, True), Rung(8, True), RUNGS[-1])
"""No whole picture waits, so thinner strips save more than parking does."""
FOR_VIDEO = (Rung(), Rung(parks=True), Rung(128, True, parks=True), *RUNGS[-2:])
"""Most of the memory is the frames that wait for later ones, which strips do not shrink."""
FOR_BANDS = (Rung(), *(Rung(by_samples=True, parks=True, pixels=2**power) for power in (19, 18, 17, 16, 15, 14)))
MARGIN = 1.25
"""For what a plan's count leaves out: the libraries' workspaces, and the gaps in torch's cache."""
MOST_ELEMENTS, MOST_BYTES = 2**31 - 1, 4 * 10**9
"""Of one tensor. cuDNN before 9.3 and Apple's cards have the first limit, and Intel's Arc the second."""
_CPU = torch.device("cpu")


class Result(NamedTuple):
    values: dict[Node, tuple[Tensor, float]]
    """Each with its scale."""
    plan: Plan
    usage: Usage


class Ladder:
    def __init__(self, kept: Collection[Node], options: Options, is_final: bool, size: str) -> None:
        self._kept, self._options, self._is_final, self._size = kept, options, is_final, size
        self._device = next(iter(kept)).device
        self._card, self._has_asked = self._room(), False
        self._result = sum(node.size() for node in kept)
        self._error: Exception | None = None

    def compute(self) -> Result:
        """It chooses beforehand, since on Windows a full card spills into RAM and crawls, with no error."""
        rungs = self._rungs()
        certain = 0 if self._options.to_ram else min(self._result, self._card.free)  # which needs no margin
        budget = for_parking = 0 if self._options.rung else certain + (self._card.free - certain) / MARGIN
        for rung in rungs:
            if rung.rows:
                self._refuse_at_a_glance()
            targets = passes.prepare(self._kept, self._options._replace(rung=rung), self._is_final)
            count = Count(Plan(targets.values(), rung))
            usage = count.within(for_parking) if rung.parks else count.on_the_card()
            is_leanest = rung is [each for each in rungs if not each.parks or each is rungs[0]][-1]
            if is_leanest and usage.card > budget and self._options.make_room and not self._has_asked:
                self._options.make_room(MARGIN * count.on_the_card().card)
                self._card, self._has_asked = self._room(), True
                return self.compute()
            self._refuse_if_hopeless(count, usage, rung, rung is rungs[-1])
            if rung is not rungs[-1] and (usage.card > budget or _has_a_huge_tensor(count.plan)):
                continue
            try:
                values = self._run(count, usage)
            except (RuntimeError, MemoryError) as error:
                if self._options.low_memory is False or not shortage.has_run_out(error):
                    raise
                self._error = error.with_traceback(None)  # which frees the attempt's tensors
                for_parking = 0 if rung.parks else min(for_parking, usage.card / 2)
            else:
                return Result({node: (values[each], each.scale) for node, each in targets.items()}, count.plan, usage)
        if self._error and not shortage.has_run_out(self._error, surely=True):
            raise self._error  # stock's steps may well work
        self._refuse(usage.card, self._card)

    def _room(self) -> Room:
        room, more = shortage.room(self._device), self._options.reclaimable
        extra = more(self._device) if more else 0
        return room._replace(free=room.free + extra, most=room.most + extra)

    def _rungs(self) -> list[Rung]:
        options, is_batch = self._options, any(node.shape[:1] > (1,) for node in self._kept)
        if options.rung or options.low_memory is False:
            return [options.rung or Rung()]
        rungs = (r for r in self._ladder() if r.is_cut() or not (options.low_memory or r.by_samples > is_batch))
        return list(dict.fromkeys(rung._replace(parks=rung.parks and self._device != _CPU) for rung in rungs))

    def _ladder(self) -> tuple[Rung, ...]:
        if self._options.is_local:
            return FOR_BANDS[-3:] if self._device == _CPU else FOR_BANDS  # there, small strips reuse their memory
        if any(len(node.shape) == 5 and node.height > 1 for node in self._kept):
            return FOR_VIDEO
        return RUNGS if any(type(node) is Norm for node in ordered(self._kept)) else WITHOUT_GROUP_NORM

    def _run(self, count: Count, usage: Usage) -> dict[Node, Tensor]:
        is_streamed = usage.ram and self._options.streams and self._device.type == "cuda"
        lot = (
            parking.StreamedLot(self._device, usage.ram, shortage.room(_CPU).free)
            if is_streamed
            else parking.Lot(self._device)
        )
        ceiling = shortage.Ceiling(self._device, self._card.free)
        with contextlib.closing(lot):
            return Execution(count, usage.stays, lot, ceiling).run(self._options.progress)

    def _refuse_at_a_glance(self) -> None:
        """A huge picture takes seconds to plan. But all that a norm reads must be in memory at once."""
        normed = (node.inputs[0] for node in ordered(self._kept) if type(node) is Norm)
        needed = max((node.size() // node.shape[0] for node in normed if node.inputs), default=0)
        if needed > self._card.most and self._device == _CPU:
            self._refuse(needed, self._card)
        if needed > self._card.most and needed - self._card.most > (ram := shortage.room(_CPU)).most:
            self._refuse(needed - self._card.most, ram)

    def _refuse_if_hopeless(self, count: Count, usage: Usage, rung: Rung, is_last: bool) -> None:
        in_ram = usage.ram + self._options.to_ram * self._result
        if in_ram and in_ram > (ram := shortage.room(_CPU)).most:
            self._refuse(in_ram, ram)
        is_least = rung.is_cut() and (is_last or (rung.rows and (rung.parks or self._device == _CPU)))
        if usage.card > self._card.most and is_least:
            thinner = 0 if is_last else count.least().card * (1 - RUNGS[-1].rows / rung.rows)
            if usage.card - thinner > self._card.most:
                self._refuse(usage.card - thinner, self._card)

    def _refuse(self, needed: float, room: Room) -> NoReturn:
        has = f", and {room.limit} has {room.most / 1e6:.0f} MB free" if room.most < math.inf else ""
        cause = f" ({notices.one_line(self._error)})" if self._error else ""
        raise torch.cuda.OutOfMemoryError(  # Forge catches this one, and tries tiles
            f"FastNorm: {self._options.name} is out of memory at {self._size}, even in strips{cause}. That size needs "
            f"at least {needed / 1e6:.0f} MB{has}. Try a smaller picture, or close other programs."
        ) from self._error


def _has_a_huge_tensor(plan: Plan) -> bool:
    """Among those that strips would avoid. A doubling convolution's own is a little larger than its result."""
    made = (node for node in plan.nodes if node.inputs and not (node in plan.kept and len(node.shape) == 5))
    sizes = ((max(n.size(), n.workspace(n.height)) // plan.samples, n.dtype) for n in made)
    return not plan.strips and any(size > min(MOST_ELEMENTS * dtype.itemsize, MOST_BYTES) for size, dtype in sizes)
