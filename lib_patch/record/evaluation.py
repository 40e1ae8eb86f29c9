"""Compute part of a graph, and note how that went."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import torch

from ..runtime import torch_compat
from .graph import Node, Options, View, ordered
from .ladder import Ladder
from .products import Conv


class GiveUp(Exception):
    """Raised by `Options.progress`, it has the model's code run to its end on zeros."""


@dataclass
class Outcome:
    """How a recorded call went, over all the parts in which its graph was computed."""

    width: int = 0
    height: int = 0
    dtype: torch.dtype | None = None
    """These three are of the convolution with the most pixels."""
    scaled: bool = False
    strips: int = 0
    bytes: int = 0
    parked: int = 0
    moved: int = 0
    """The most bytes on the device, the most in RAM, and all that went between the two."""
    has_given_up: bool = False
    largest: int = 0
    """The bytes of the largest node."""
    shown: list[tuple[int, bool, str | None]] = field(default_factory=list)
    """Each picture that other code took whole: its bytes, whether it was scaled, and that code's file, if known."""


def evaluate(
    targets: Collection[Node], live: Iterable[Node], options: Options, outcome: Outcome, is_final: bool
) -> None:
    """Turn the targets into values. So too whatever is computed on the way, if the `live` nodes still need it."""
    inside = {node: True for node in ordered(targets) if node.inputs}
    if not inside:
        return
    kept = _still_needed(inside, targets, live)
    for node in inside:
        if type(node) is Conv and _pixels(node) > outcome.width * outcome.height:
            outcome.height, outcome.width, outcome.dtype = node.shape[2], node.shape[3], node.dtype
        outcome.largest = max(outcome.largest, node.size())
    with torch.no_grad(), torch_compat.without_autocast(), torch_compat.while_recording(False):
        try:
            values, plan, usage = Ladder(kept, options, is_final, f"{outcome.width} x {outcome.height}").compute()
        except GiveUp:
            outcome.has_given_up = True
            values = {n: (torch.zeros((), dtype=n.dtype, device=n.device).expand(n.shape), 1.0) for n in kept}
        else:
            outcome.strips, outcome.bytes = max(outcome.strips, plan.strips), max(outcome.bytes, usage.card)
            outcome.parked, outcome.moved = max(outcome.parked, usage.ram), outcome.moved + usage.moved
            outcome.scaled |= any(node.scale != 1 for node in plan.nodes)
    for node, (value, scale) in values.items():
        node.settle(value, scale)


def _still_needed(inside: Collection[Node], targets: Collection[Node], live: Iterable[Node]) -> Collection[Node]:
    """Which of the nodes that are about to be computed to keep.

    ldm's encoder holds every block's result to the end, and reads none again. So a picture that is larger than those
    that the model is now working on is not kept. If somebody does ask for it, it is computed again.
    """
    now = next((_pixels(node) for node in reversed(list(inside)) if type(node) is Conv), math.inf)
    roots = [*targets, *(node for node in live if node not in inside or type(node) is View or _pixels(node) <= now)]
    kept, seen = {}, set()
    while roots:
        if (node := roots.pop()) in inside:
            kept[node] = True
        elif node not in seen:
            seen.add(node)
            roots += node.inputs
    return kept


def _pixels(node: Node) -> int:
    return node.shape[2] * node.shape[3] if len(node.shape) == 4 else 0
