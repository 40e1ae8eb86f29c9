"""Count a plan's memory before it runs, and choose the strips that wait in RAM."""

import heapq
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

from ..nodes.graph import Value
from ..nodes.output import Output, Result
from .schedule import Plan

LEAD = 3
"""A copy to or from RAM has so many steps to run beside, during which its strip takes room on the card."""


class Stay(NamedTuple):
    """The time that a strip spends in RAM, between two of the steps that use it."""

    strip: int
    after: int
    until: int


class Usage(NamedTuple):
    """The bytes that a plan takes, besides what is in memory already."""

    card: int
    """The most bytes on the device that computes, which may also be the CPU."""
    ram: int = 0
    moved: int = 0
    stays: tuple[Stay, ...] = ()


class Count:
    """The memory that each step of a plan takes."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.sizes: list[int] = []
        """The bytes of each strip, or 0 if it is no allocation of its own."""
        self.passing: list[int] = []
        """The bytes that each step takes only while it runs."""
        results: dict[Result, tuple[int, int, int]] = {}
        ends, owners = [uses[-1] + 1 for uses in plan.uses], list(range(len(plan.steps)))
        for here, (node, start, stop, reads, is_partial) in enumerate(plan.steps):
            size = 0 if type(node) in (Value, Output) or is_partial else node.size(stop - start)
            passing = node.workspace(stop - start)
            for read in reads:
                if len(read) > 1 and node.joins():
                    passing += sum(plan.steps[strip].node.size(high - low) for strip, low, high in read)
            if node.is_view() and len(reads[0]) == 1 and not plan.rung.parks:
                size, owners[here] = 0, owners[reads[0][0][0]]
                ends[owners[here]] = max(ends[owners[here]], ends[here])
            if type(node) is Output and node.is_on_device() and node.result not in results:
                first = 0 if plan.samples > 1 else here + plan.adopts(plan.steps[here])
                results[node.result] = first, len(plan.steps), math.prod(node.result.shape) * node.dtype.itemsize
            self.sizes.append(size // plan.samples)
            self.passing.append(passing // plan.samples)
        spans = [*zip(range(len(ends)), ends, self.sizes, strict=True), *results.values()]
        self._loads = [alive + passing for alive, passing in zip(self._summed(spans), self.passing, strict=True)]

    def on_the_card(self) -> Usage:
        return Usage(max(self._loads))

    def least(self) -> Usage:
        """Return the usage with every strip parked that can be."""
        return self._with(self._possible_stays())

    def within(self, budget: float) -> Usage:
        """Return the usage with enough strips parked to meet the budget, or to come closest to it.

        Whenever the card would overflow, park the strip that is needed last.
        """
        budget, possible = max(budget, self.least().card), sorted(self._possible_stays(), key=lambda stay: -stay.after)
        chosen: list[Stay] = []
        waiting: list[tuple[int, Stay]] = []
        saved, returns = 0, [0] * len(self._loads)
        for here, load in enumerate(self._loads):
            while possible and _away(possible[-1]).start <= here:
                heapq.heappush(waiting, (-possible[-1].until, possible.pop()))
            saved -= returns[here]
            while load - saved > budget:
                chosen.append(stay := heapq.heappop(waiting)[1])
                saved += self.sizes[stay.strip]
                returns[_away(stay).stop] += self.sizes[stay.strip]
        return self._with(chosen)

    def _possible_stays(self) -> list[Stay]:
        stays = (
            Stay(strip, *pair)
            for strip, uses in enumerate(self.plan.uses)
            if self.sizes[strip]
            for pair in itertools.pairwise(uses)
        )
        return [stay for stay in stays if _away(stay)]

    def _with(self, stays: list[Stay]) -> Usage:
        """Return the usage if strips are parked for these stays.

        A strip never changes, so it goes to RAM once, and is there until it has come back for the last time.
        """
        stays, in_ram = sorted(stays), {}
        for strip, group in itertools.groupby(stays, lambda stay: stay.strip):
            own = list(group)
            in_ram[strip] = own[0].after, own[-1].until, self.sizes[strip]
        saved = self._summed((_away(stay).start, _away(stay).stop, self.sizes[stay.strip]) for stay in stays)
        card = max(load - less for load, less in zip(self._loads, saved, strict=True))
        moved = sum(self.sizes[strip] for strip in (*in_ram, *(stay.strip for stay in stays)))
        return Usage(card, max(self._summed(in_ram.values())), moved * self.plan.samples, tuple(stays))

    def _summed(self, spans: Iterable[tuple[int, int, int]]) -> list[int]:
        """Return, for each step, the sum of the sizes of the spans that cover it."""
        changes = [0] * (len(self.plan.steps) + 1)
        for start, stop, size in spans:
            changes[start] += size
            changes[stop] -= size
        return list(itertools.accumulate(changes[:-1]))


def _away(stay: Stay) -> range:
    """Return the steps during which the strip takes no room on the card."""
    return range(stay.after + 1 + LEAD, stay.until - LEAD)
