"""Put a graph's nodes in order, whole or in strips of rows. A plan is arithmetic, so its memory is known beforehand.

A *stage* is all that can run between two barriers. In strips, a stage sweeps the picture from top to bottom. Each strip
is freed when its last reader has run, so a stage's input shrinks as its result grows.
"""

import itertools
import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .graph import Node, Value, ordered, readers_in
from .norm import Norm


class Step(NamedTuple):
    """Makes one strip, which goes by the step's place in the plan."""

    node: Node
    start: int
    stop: int
    reads: list[list[tuple[int, int, int]]]
    """For each of the node's reads: the strips that hold it, and which rows of each."""
    frees: list[int]


class Plan:
    def __init__(self, kept: Collection[Node], count: int) -> None:
        """The largest stage takes `count` strips, and smaller ones fewer. With 0, every node is computed whole."""
        self.kept, self.nodes = set(kept), ordered(kept)
        self.samples = _separable_samples(self.nodes) if count else 1
        """The plan runs so many times, each on one sample. If 1, it runs on the whole batch."""
        self.steps: list[Step] = []
        self._strips: dict[Node, list[int]] = {}
        self._last_readers: dict[int, int] = {}
        for node in self.nodes:
            if type(node) is Value:
                self._add(node, 0, node.height)
        stages = _stages(self.nodes)
        for work in self._in_strips(stages, count) if count else ((n, 0, n.height) for stage in stages for n in stage):
            self._add(*work)
        for strip, reader in self._last_readers.items():
            self.steps[reader].frees.append(strip)

    def _in_strips(self, stages: list[list[Node]], count: int) -> Iterator[tuple[Node, int, int]]:
        sizes = [max(n.size() for node in stage for n in (node, *node.inputs)) for stage in stages]
        readers, largest = readers_in(self.nodes), max(sizes)
        for stage, size in zip(stages, sizes, strict=True):
            inside = set(stage)
            stored = {node for node in stage if node in self.kept or not inside.issuperset(readers[node])}
            yield from _sweep(stage, stored, math.ceil(count * size / largest))

    def _add(self, node: Node, start: int, stop: int) -> None:
        reads = node.reads(start, stop)
        if type(node) is Norm and node not in self._strips:
            reads.append((node.inputs[-1], 0, node.inputs[-1].height))
        found, here = [self._holding(*read) for read in reads], len(self.steps)
        for strip, _, _ in itertools.chain([(here, 0, 0)], *found):
            self._last_readers[strip] = here
        self._strips.setdefault(node, []).append(here)
        self.steps.append(Step(node, start, stop, found, []))

    def _holding(self, node: Node, low: int, high: int) -> list[tuple[int, int, int]]:
        """From the newest strips, as a cheap node's may overlap."""
        found = []
        for strip in reversed(self._strips[node]):
            _, start, stop, _, _ = self.steps[strip]
            if start < high <= stop:
                found.append((strip, max(low - start, 0), high - start))
                if (high := start) <= low:
                    break
        return found[::-1]

    def peak(self) -> int:
        """The most bytes that it adds at once to what is in memory already."""
        sizes, alive, most, begun = [], 0, 0, set()
        for node, start, stop, reads, frees in self.steps:
            size = 0 if type(node) is Value else node.size(stop - start) // self.samples
            joined = sum(
                self.steps[strip].node.size(high - low)
                for read in reads
                for strip, low, high in (read if len(read) > 1 and type(node) is not Norm else ())
            )
            stays = node.size() if node in self.kept and node not in begun and size else 0
            begun.add(node)
            extra = (joined + node.workspace(stop - start)) // self.samples + (size if size != stays else 0)
            most = max(most, alive + stays + extra)
            sizes.append(0 if node in self.kept else size)
            alive += stays + sizes[-1] - sum(sizes[strip] for strip in frees)
        return most

    def run(self) -> dict[Node, Tensor]:
        """The values of the kept nodes."""
        results: dict[Node, Tensor] = {}
        for sample in range(self.samples):
            strips: list[Any] = []
            for step in self.steps:
                strips.append(self._make(step, sample, strips, results))
                for strip in step.frees:
                    strips[strip] = None
        return results

    def _make(self, step: Step, sample: int, strips: list[Any], results: dict[Node, Tensor]) -> Tensor:
        node, start, stop, reads, _ = step
        if type(node) is Value:
            results |= {node: node.value} if node in self.kept else {}
            return (
                node.value[sample : sample + 1]
                if self.samples > 1 and node.shape[:1] == (self.samples,)
                else node.value
            )
        y = node.run(start, stop, [[_rows(strips[strip], low, high) for strip, low, high in read] for read in reads])
        if node not in self.kept:
            return y
        if self.samples == 1 and stop - start == node.height:
            return results.setdefault(node, y)
        if node not in results:
            layout = torch.channels_last if y.dim() == 4 and y.stride(1) == 1 else torch.contiguous_format
            results[node] = torch.empty(node.shape, dtype=y.dtype, device=y.device, memory_format=layout)
        return _rows(results[node] if self.samples == 1 else results[node][sample : sample + 1], start, stop).copy_(y)


def _rows(x: Tensor, low: int, high: int) -> Tensor:
    return x if x.dim() != 4 or x.shape[2] == high - low else x[:, :, low:high]


def _stages(nodes: list[Node]) -> list[list[Node]]:
    """Whatever a barrier reads is complete before any node reads it.

    So a block's shortcut runs beside its first convolution, and the block's input is freed in that one sweep.
    """
    awaited = {source for node in nodes if node.is_barrier for source in node.inputs}
    levels: dict[Node, int] = {}
    for node in nodes:
        levels[node] = max((levels[source] + (source in awaited) for source in node.inputs), default=0)
    computed = sorted((node for node in nodes if node.inputs), key=levels.__getitem__)
    return [list(stage) for _, stage in itertools.groupby(computed, levels.__getitem__)]


def _sweep(stage: list[Node], stored: set[Node], count: int) -> Iterator[tuple[Node, int, int]]:
    """In each of `count` turns, the stored nodes advance by their share. The others make what that needs."""
    made = dict.fromkeys(stage, (0, 0))
    for turn in range(1, count + 1):
        wanted: dict[Node, tuple[int, int]] = {}
        work = []
        for node in reversed(stage):
            start, stop = wanted.get(node, (0, 0))
            if node in stored:
                stop = max(stop, _share(node.height, turn, count))
            if not node.by_rows and stop:
                start, stop = 0, node.height
            elif node in stored or not node.is_cheap:
                start = made[node][1]
            if start < stop and not made[node][0] <= start < stop <= made[node][1]:
                made[node] = start, stop
                work.append((node, start, stop))
                for source, low, high in node.reads(start, stop):
                    before = wanted.get(source, (low, high))
                    wanted[source] = min(low, before[0]), max(high, before[1])
        yield from reversed(work)


def _share(height: int, turn: int, count: int) -> int:
    """Tall strips end on a multiple of four rows, which is the tile of the CPU's convolution."""
    multiple = 4 if height >= 16 * count else 1
    return min(math.ceil(height * turn / count / multiple) * multiple, height)


def _separable_samples(nodes: list[Node]) -> int:
    """The size of the batch, if its samples never meet; or else 1."""
    batches = {node.shape[:1] for node in nodes if node.inputs and node.shape}
    if len(batches) != 1 or not all(node.by_samples for node in nodes):
        return 1
    return batches.pop()[0]
