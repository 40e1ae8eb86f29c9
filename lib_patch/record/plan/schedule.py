"""Put a graph's nodes in order, whole or in strips of rows.

A *stage* is all that can run between two barriers. In strips, a stage sweeps the picture from top to bottom. Each strip
is freed when its last consumer has run, so a stage's input shrinks as its result grows. A video is made frame by frame.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ..nodes.attention import Attention
from ..nodes.convolution import Conv
from ..nodes.graph import Node, Value, batch_of, consumers_in, ordered
from ..nodes.moves import Take
from ..nodes.norms import Moments
from ..nodes.output import Output
from ..options import Rung

_MOST_TURNS = 64
"""The most strips in a stage with no convolution, whose rows may be single tokens."""


class Step(NamedTuple):
    """The making of one strip, which is known by the step's place in the plan."""

    node: Node
    start: int
    stop: int
    reads: list[list[tuple[int, int, int]]]
    """For each of the node's reads: the strips that hold it, and which rows of each."""
    is_partial: bool
    """Whether the node only takes in those reads, and a later step makes the strip."""


class Plan:
    """The steps that compute some outputs on one rung. `tick` is called now and then, as a long video takes a while."""

    def __init__(self, outputs: Sequence[Output], rung: Rung, tick: Callable[[], object]) -> None:
        self.rung, self.nodes = rung, ordered(outputs)
        self.samples = batch_of(self.nodes) if rung.by_samples else 1
        """The plan runs so many times, each on one sample. If this is 1, it runs once on the whole batch."""
        self.strips = 0
        """The number of strips in the stage that has the most."""
        self.steps: list[Step] = []
        self.uses: list[list[int]] = []
        """For each strip: the step that makes it, and then those that read it."""
        self._made: dict[Node, list[int]] = {}
        self._consumers = consumers_in(self.nodes)
        for node in self.nodes:
            if type(node) is Value:
                self._add(node, 0, node.height)
        if rung.whole_video:  # in the model's own order, a tensor lives no longer than it does in stock
            for node in ordered(sorted(self.nodes, key=operator.attrgetter("serial")), self._made):
                self._add(node, 0, node.height)
            return
        apart = {each for node in self.nodes for each in node.made_apart()}
        for node in filter(apart.__contains__, self.nodes):
            self._make([node])
            tick()
        self._make(outputs)

    def adopts(self, step: Step) -> bool:
        """Return whether the step is an output's whose one strip can itself be the result, with no copy."""
        node, start, stop, (read,), _ = step
        is_all = self.samples == 1 and len(read) == 1 and stop - start == node.height
        return is_all and type(node) is Output and not node.index and node.is_on_device()

    def _make(self, targets: Iterable[Node]) -> None:
        numbers = stage_numbers(ordered(targets, self._made))
        for _, stage in itertools.groupby(sorted(numbers, key=numbers.__getitem__), numbers.__getitem__):
            whole = ((node, 0, node.height) for node in stage)
            for work in self._in_strips(list(stage)) if self.rung.has_strips() else whole:
                self._add(*work)

    def _in_strips(self, stage: list[Node]) -> Iterator[tuple[Node, int, int]]:
        rows, inside = self.rung.rows or _even_rows(stage, self.rung.pixels), set(stage)
        height = _leading_height(stage, rows) if self.rung.rows else max(node.height for node in stage)
        stored = [n for n in stage if type(n) is Output or not inside.issuperset(self._consumers[n])]
        self.strips = max(self.strips, turns := math.ceil(height / rows))
        for node in stage:
            if type(node) is Conv:
                node.pace = 2 ** max(round(math.log2(rows * node.height / height)), 0)
        for node in stored:
            if type(node) is Take:  # a strip that waits must not keep a larger one alive
                node.copies = True
        return _sweep(stage, {node: max(round(rows * node.height / height), 1) for node in stored}, turns)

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
        """Return the strips that hold those rows. A cheap node's strips may overlap, and the newest are taken."""
        found = []
        for strip in reversed(self._made[node]):
            _, start, stop, _, _ = self.steps[strip]
            if start < high <= stop:
                found.append((strip, max(low - start, 0), high - start))
                if (high := start) <= low:
                    break
        return found[::-1]


def stage_numbers(nodes: list[Node]) -> dict[Node, int]:
    """Return the stage of each of the `ordered` nodes.

    Whatever a barrier waits for is complete before any node reads it, except to measure it. So a block's shortcut runs
    beside its first convolution, and the block's input is freed in that one sweep.
    """
    awaited = {source for node in nodes for source in node.awaited()}
    awaited.update(node for node in nodes if type(node) is Attention)  # or its keys would stay for the next sweep
    numbers: dict[Node, int] = {}
    for node in nodes:
        waits, sources = type(node) not in (Moments, Output), filter(numbers.__contains__, node.inputs)
        numbers[node] = max((numbers[source] + (waits and source in awaited) for source in sources), default=0)
    return numbers


def _even_rows(stage: list[Node], pixels: int) -> int:
    """Return the rows that cut the stage's largest picture into equal strips of at most so many pixels."""
    height, width = max((node.height, node.shape[-1]) for node in stage)
    return math.ceil(height / math.ceil(height / max(pixels // width, 4)))


def _leading_height(stage: list[Node], rows: int) -> int:
    """Return the height of the picture that advances by `rows` in each turn."""
    others = min(min((node.height for node in stage if node.height > 1), default=1), _MOST_TURNS * rows)
    return max((node.height for node in stage if type(node) is Conv), default=others)


def _sweep(stage: list[Node], paces: dict[Node, int], turns: int) -> Iterator[tuple[Node, int, int]]:
    """Yield the work of a stage. In each turn the stored nodes advance at their pace, and the others as that needs."""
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
