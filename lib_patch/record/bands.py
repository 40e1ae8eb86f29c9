"""Cut a deep net with no barrier, such as an upscaler, into stages of a few convolutions.

In one stage, every layer would keep a strip for the next turn. In a short one, each strip brings the few rows around it
and keeps nothing, so that it can be tall, and a card gets few launches.
"""

import itertools
import math
from collections.abc import Collection

from torch import Tensor

from .borders import Crop
from .graph import Map, Node, View, ordered, readers_in
from .norm import Norm
from .products import Conv

FEWEST, MOST = 3, 6
"""Convolutions in a stage. ESRGAN's block has five."""


class NotLocal(Exception):
    """A pixel of the result may depend on the whole picture."""


def require_local(targets: Collection[Node], is_final: bool) -> None:
    for node in ordered(targets):
        if type(node) is View and (crop := Crop.of(node)):
            node.__class__, node.__dict__ = Crop, vars(crop) | {"strides": node.strides}  # type: ignore[assignment]
        is_global = not node.by_rows or type(node) is Norm or (type(node) is Map and node.name == "softmax")
        if not is_final or (node.inputs and is_global):
            raise NotLocal("it has steps that look at the whole picture")


class Cut(Node):
    """Waits for its input, and joins that one's strips once for all readers."""

    linear_in = (0,)

    def awaited(self) -> list[Node]:
        return self.inputs

    def compute(self, start: int, stop: int, *inputs: Tensor) -> Tensor:
        return inputs[0]


def cut(targets: list[Node]) -> None:
    """Before the convolutions at which the fewest bytes are alive."""
    nodes = ordered(targets)
    readers, places = readers_in(nodes), {node: place for place, node in enumerate(nodes)}
    changes = [0] * (len(nodes) + 1)
    for place, node in enumerate(nodes):
        node.is_cheap = True
        changes[place + 1] += node.size()
        changes[1 + max(map(places.__getitem__, readers[node]), default=place)] -= node.size()
    alive = list(itertools.accumulate(changes))
    convs = [node for node in nodes if type(node) is Conv and math.prod(node.weight.shape[2:]) > 1]
    firsts = [0]
    while len(convs) - firsts[-1] > MOST:
        choices = range(firsts[-1] + MOST, firsts[-1] + FEWEST - 1, -1)
        firsts.append(min(choices, key=lambda index: alive[places[convs[index]]]))
    starts = [places[convs[index]] for index in firsts[1:]]
    for start, stop in itertools.pairwise([*starts, len(nodes)]):
        source = nodes[start].inputs[0]
        barrier = Cut([source], source.shape)
        barrier.scale, barrier.options, barrier.is_cheap = source.scale, source.options, True
        for reader in (node for node in readers[source] if start <= places[node] < stop):
            reader.inputs = [barrier if each is source else each for each in reader.inputs]
