"""Put a graph's nodes in order, whole or in strips of rows.

A *stage* is all that can run between two barriers. In strips, a stage sweeps the picture from top to bottom. Each strip
is freed when its last reader has run, so a stage's input shrinks as its result grows. A video is made frame by frame.
"""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from .attention import Attention
from .graph import Node, Rung, Value, ordered, readers_in
from .norm import Moments
from .planes import Planes
from .products import Conv

_MOST_TURNS = 64
"""Of a stage with no convolution, whose rows may be single tokens."""


class Step(NamedTuple):
    """Makes one strip, which goes by the step's place in the plan."""

    node: Node
    start: int
    stop: int
    reads: list[list[tuple[int, int, int]]]
    """For each of the node's reads: the strips that hold it, and which rows of each."""
    is_partial: bool
    """The node only takes in those reads. A later step makes the strip."""


class Plan:
    def __init__(self, kept: Collection[Node], rung: Rung) -> None:
        self.kept, self.nodes = set(kept), ordered(kept)
        self.samples = _separable_samples(self.nodes) if rung.by_samples else 1
        """The plan runs so many times, each on one sample. If 1, it runs on the whole batch."""
        self.strips = 0
        """Of the stage that has the most."""
        self.steps: list[Step] = []
        self.uses: list[list[int]] = []
        """For each strip: the step that makes it, and then those that read it."""
        self._made: dict[Node, list[int]] = {}
        for node in self.nodes:
            if type(node) is Value:
                self._add(node, 0, node.height)
        self._rung, self._readers = rung, readers_in(self.nodes)
        for video in (n for n in kept if type(n) is Planes and len(n.shape) == 5 and not self._readers[n]):
            for frame in range(video.height):
                self._make(source for source, _, _ in video.reads(frame, frame + 1))
                self._add(video, frame, frame + 1)
        self._make(kept)

    def _make(self, targets: Iterable[Node]) -> None:
        stages = _stages(ordered(targets, self._made))
        whole = ((node, 0, node.height) for stage in stages for node in stage)
        for work in self._in_strips(stages) if self._rung.is_cut() else whole:
            self._add(*work)

    def _in_strips(self, stages: list[list[Node]]) -> Iterator[tuple[Node, int, int]]:
        for stage in stages:
            rows = self._rung.rows or _even_rows(stage, self._rung.pixels)
            inside = set(stage)
            height = _leading_height(stage, rows) if self._rung.rows else max(node.height for node in stage)
            stored = {node for node in stage if node in self.kept or not inside.issuperset(self._readers[node])}
            self.strips = max(self.strips, turns := math.ceil(height / rows))
            for conv in (node for node in stage if type(node) is Conv):
                conv.pace = 2 ** max(round(math.log2(rows * conv.height / height)), 0)
            yield from _sweep(stage, {node: max(round(rows * node.height / height), 1) for node in stored}, turns)

    def _add(self, node: Node, start: int, stop: int) -> None:
        *earlier, last = node.reads_by_turns(start, stop)
        for reads in (*earlier, last):
            found, here = [self._holding(*read) for read in reads], len(self.steps)
            for strip in {strip for read in found for strip, _, _ in read}:
                self.uses[strip].append(here)
            self.uses.append([here])
            self.steps.append(Step(node, start, stop, found, reads is not last))
        self._made.setdefault(node, []).append(here)

    def _holding(self, node: Node, low: int, high: int) -> list[tuple[int, int, int]]:
        """From the newest strips, as a cheap node's may overlap."""
        found = []
        for strip in reversed(self._made[node]):
            _, start, stop, _, _ = self.steps[strip]
            if start < high <= stop:
                found.append((strip, max(low - start, 0), high - start))
                if (high := start) <= low:
                    break
        return found[::-1]


def _stages(nodes: list[Node]) -> list[list[Node]]:
    """Whatever a barrier waits for is complete before any node reads it, except to measure it.

    So a block's shortcut runs beside its first convolution, and the block's input is freed in that one sweep.
    """
    awaited = {source for node in nodes for source in node.awaited()}
    awaited.update(node for node in nodes if type(node) is Attention)  # or its keys would stay for the next sweep
    levels: dict[Node, int] = {}
    for node in nodes:
        waits, sources = type(node) is not Moments, filter(levels.__contains__, node.inputs)
        levels[node] = max((levels[source] + (waits and source in awaited) for source in sources), default=0)
    computed = sorted(nodes, key=levels.__getitem__)
    return [list(stage) for _, stage in itertools.groupby(computed, levels.__getitem__)]


def _even_rows(stage: list[Node], pixels: int) -> int:
    """Of the largest picture, in strips of at most so many pixels."""
    height, width = max(node.shape[-2:] for node in stage)
    return math.ceil(height / math.ceil(height / max(pixels // width, 4)))


def _leading_height(stage: list[Node], rows: int) -> int:
    """Of the picture that advances by `rows`."""
    others = min(min((node.height for node in stage if node.height > 1), default=1), _MOST_TURNS * rows)
    return max((node.height for node in stage if type(node) is Conv), default=others)


def _sweep(stage: list[Node], paces: dict[Node, int], turns: int) -> Iterator[tuple[Node, int, int]]:
    """In each turn, the nodes that are stored advance at their pace. The others make what that needs."""
    made = dict.fromkeys(stage, (0, 0))
    for turn in range(1, turns + 1):
        wanted: dict[Node, tuple[int, int]] = {}
        work = []
        for node in reversed(stage):
            start, stop = wanted.get(node, (0, 0))
            if node in paces:
                stop = node.height if turn == turns else max(stop, min(turn * paces[node], node.height))
            if not node.by_rows and stop:
                start, stop = 0, node.height
            elif node in paces or not node.is_cheap:
                start = made[node][1]
            if start < stop and not made[node][0] <= start < stop <= made[node][1]:
                made[node] = start, stop
                work.append((node, start, stop))
                for source, low, high in node.reads(start, stop):
                    before = wanted.get(source, (low, high))
                    wanted[source] = min(low, before[0]), max(high, before[1])
        yield from reversed(work)


def _separable_samples(nodes: list[Node]) -> int:
    """The size of the batch, if its samples never meet; or else 1."""
    batches = {node.shape[:1] for node in nodes if node.inputs and node.shape}
    if len(batches) != 1 or not all(node.by_samples for node in nodes):
        return 1
    return batches.pop()[0]
