"""Run a plan's steps. Between them, free strips, move them to and from RAM, and report progress."""

import collections
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...runtime import layout
from ...runtime.parking import Lot
from ...runtime.shortage import Ceiling
from ..nodes.graph import Value
from ..nodes.output import Output, Result
from .memory import LEAD, Count, Stay
from .schedule import Step

_Chore = tuple[Callable[[int], object], int]
"""A function, and the strip to call it with."""


class Execution:
    def __init__(self, count: Count, stays: tuple[Stay, ...], lot: Lot, ceiling: Ceiling) -> None:
        self._plan, self._count, self._lot, self._ceiling = count.plan, count, lot, ceiling
        self._strips: dict[int, Any] = {}
        self._results: dict[Result, Tensor] = {}
        self._stays = stays

    def run(self, progress: Callable[[float], object]) -> dict[Result, Tensor]:
        """Return the tensor of each result. `progress` is told the share of the plan that is done."""
        plan, count, chores = self._plan, self._count, self._chores()
        costs = [size + passing for size, passing in zip(count.sizes, count.passing, strict=True)]
        work = list(itertools.accumulate(cost + 1 for cost in costs))
        for sample, (here, step) in itertools.product(range(plan.samples), enumerate(plan.steps)):
            # Once a node has made one strip, torch's cache has the blocks that it needs in passing.
            self._ceiling.make_room(count.sizes[here] if step.start else costs[here])
            self._strips[here] = self._make(step, sample)
            for chore, strip in chores.get(here, ()):
                chore(strip)
            progress((sample + work[here] / work[-1]) / plan.samples)
        return self._results

    def _chores(self) -> dict[int, list[_Chore]]:
        """Return what to do after each step. All that frees memory comes first."""
        lot = self._lot
        chores: dict[int, list[_Chore]] = collections.defaultdict(list)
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
        (node, start, stop, reads, _), plan = step, self._plan
        if type(node) is Value:
            is_batch = plan.samples > 1 and node.shape[:1] == (plan.samples,)
            return node.value[sample : sample + 1] if is_batch else node.value
        pieces = [[plan.steps[i].node.rows(self._strips[i], low, high) for i, low, high in read] for read in reads]
        if type(node) is not Output:
            return node.run(start, stop, pieces)
        if plan.adopts(step):
            self._results[node.result] = pieces[0][0]
            return None
        part = self._tensor_for(node, pieces[0][0])[node.index]
        rows = node.rows(part if plan.samples == 1 else part[sample : sample + 1], start, stop)
        (strips,) = pieces
        places = rows.split([strip.shape[node.axis] for strip in strips], node.axis) if strips[1:] else [rows]
        for place, strip in zip(places, strips, strict=True):
            place.copy_(strip)
        return None

    def _tensor_for(self, output: Output, strip: Tensor) -> Tensor:
        """Return the tensor of the output's result. Unless stock's strides are wanted, it gets the strip's layout."""
        result = output.result
        if result.destination is not None:
            return result.destination
        if result not in self._results:
            like = torch.empty(result.shape, device="meta")
            strides = result.strides or layout.empty_like(like, strip.dim() == 4 and strip.stride(1) == 1).stride()
            device = strip.device if output.is_on_device() else "cpu"
            self._results[result] = strip.new_empty_strided(result.shape, strides, device=device)
        return self._results[result]
