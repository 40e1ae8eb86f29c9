"""Cut a deep net with few barriers, such as an upscaler, into stages of a few convolutions.

In one long stage, every layer would keep a strip for the next turn. In a short one, each strip brings the few rows
around it and keeps nothing, so that it can be tall, and a card gets few launches.
"""

import bisect
import collections
import itertools
import math

from torch import Tensor

from ..nodes.convolution import Conv
from ..nodes.graph import Node, consumers_in, ordered, rewrite
from ..nodes.output import Output
from ..plan.schedule import stage_numbers

FEWEST, MOST = 3, 6
"""The convolutions in a stage. ESRGAN's block has five."""


class Barrier(Node):
    """Waits for its input, and joins that input's strips once for all consumers."""

    is_cheap = True

    def awaited(self) -> list[Node]:
        return self.inputs

    def compute(self, start: int, stop: int, *inputs: Tensor) -> Tensor:
        return inputs[0]


def cut(outputs: list[Output]) -> list[Output]:
    """Put a barrier before the convolutions at which the fewest bytes are alive."""
    nodes = ordered(outputs)
    places = {node: place for place, node in enumerate(nodes)}
    starts = sorted(places[conv] for conv in _first_convolutions(nodes, places))
    barriers: dict[int, Node] = {}

    def change(node: Node, original: Node) -> Node:
        inputs, passed = node.inputs, bisect.bisect_right(starts, places[original])
        if passed and (source := nodes[starts[passed - 1]].inputs[0]) in original.inputs:
            new = inputs[original.inputs.index(source)]
            if passed not in barriers:
                barriers[passed] = Barrier([new], new.shape).replace(scale=new.scale, options=new.options)
            inputs = [barriers[passed] if each is new else each for each in inputs]
        return node.replace(inputs=inputs, is_cheap=True)

    return rewrite(outputs, change, nodes)


def _first_convolutions(nodes: list[Node], places: dict[Node, int]) -> list[Node]:
    """Return the convolutions that should begin a stage, besides those that follow a barrier of the net's own."""
    changes, stages = [0] * (len(nodes) + 1), collections.defaultdict(list)
    for node, consumers in consumers_in(nodes).items():
        changes[places[node] + 1] += node.size()
        changes[1 + max(map(places.__getitem__, consumers), default=places[node])] -= node.size()
    for node, number in stage_numbers(nodes).items():
        if type(node) is Conv and math.prod(node.weight.shape[2:]) > 1:
            stages[number].append(node)
    alive, found = list(itertools.accumulate(changes)), []
    for convs in stages.values():
        first = 0
        while len(convs) - first > MOST:
            first = min(range(first + MOST, first + FEWEST - 1, -1), key=lambda i: alive[places[convs[i]]])
            found.append(convs[first])
    return [*found]
