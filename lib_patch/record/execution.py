"""Run a plan's steps. Between them, free strips, move them to and from RAM, and report progress."""

import collections
import itertools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..runtime.parking import Lot
from ..runtime.shortage import Ceiling
from . import looks
from .graph import Node, Value
from .memory import LEAD, Count, Stay
from .schedule import Step


class Execution:
    def __init__(self, count: Count, stays: tuple[Stay, ...], lot: Lot, ceiling: Ceiling) -> None:
        self._plan, self._count, self._lot, self._ceiling = count.plan, count, lot, ceiling
        self._strips: dict[int, Any] = {}
        self._results: dict[Node, Tensor] = {}
        self._stays = stays

    def run(self, progress: Callable[[float], object] | None) -> dict[Node, Tensor]:
        """The values of the kept nodes."""
        plan, count, chores = self._plan, self._count, self._chores()
        work = list(
            itertools.accumulate(size + passing + 1 for size, passing in zip(count.sizes, count.passing, strict=True))
        )
        for sample, (here, step) in itertools.product(range(plan.samples), enumerate(plan.steps)):
            # Once a node has made one strip, torch's cache has the blocks that it needs in passing.
            self._ceiling.make_room(count.sizes[here] + count.passing[here] * (step.start == 0))
            self._strips[here] = self._make(step, sample)
            for chore, strip in chores[here]:
                chore(strip)
            if progress:
                progress((sample + work[here] / work[-1]) / plan.samples)
        return self._results

    def _chores(self) -> dict[int, list[tuple[Callable[[int], object], int]]]:
        """What to do to which strip after each step. All that frees memory comes first."""
        lot = self._lot
        chores: Any = collections.defaultdict(list)
        for strip, uses in enumerate(self._plan.uses):
            chores[uses[-1]].append((self._strips.pop, strip))
        for strip, after, _ in {stay.strip: stay for stay in reversed(self._stays)}.values():  # each strip's first
            chores[after].append((self._store, strip))
            chores[after + LEAD].append((lot.wait, strip))
        for strip, after, _ in self._stays:
            chores[after].append((self._strips.pop, strip))
        for strip, _, until in self._stays:
            chores[until - LEAD - 1].append((self._load, strip))
            chores[until - 1].append((lot.wait, strip))
        for strip, _, until in {stay.strip: stay for stay in self._stays}.values():
            chores[until - 1].append((lot.forget, strip))
        return chores

    def _store(self, strip: int) -> None:
        self._lot.store(strip, self._strips[strip])

    def _load(self, strip: int) -> None:
        self._ceiling.make_room(self._count.sizes[strip])
        self._strips[strip] = self._lot.load(strip)

    def _make(self, step: Step, sample: int) -> Tensor | None:
        (node, start, stop, reads, is_partial), plan, results = step, self._plan, self._results
        if type(node) is Value:
            results |= {node: node.value} if node in plan.kept else {}
            is_batch = plan.samples > 1 and node.shape[:1] == (plan.samples,)
            return node.value[sample : sample + 1] if is_batch else node.value
        pieces = [[plan.steps[strip].node.rows(self._strips[strip], *span) for strip, *span in read] for read in reads]
        y = node.run(start, stop, pieces)
        if node not in plan.kept or is_partial:
            return y
        if plan.samples == 1 and stop - start == node.height and not node.options.to_ram:
            return results.setdefault(node, y)
        if node not in results:
            strides = node.strides or looks.dense(node.shape, y.dtype, y.dim() == 4 and y.stride(1) == 1).stride()
            results[node] = y.new_empty_strided(node.shape, strides, device="cpu" if node.options.to_ram else y.device)
        whole = results[node] if plan.samples == 1 else results[node][sample : sample + 1]
        copy = node.rows(whole, start, stop).copy_(y)
        return y if node.options.to_ram else copy
