"""Compute part of a graph in the memory that there is: whole if that fits, and otherwise in strips."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import torch

from ..runtime import shortage, torch_compat
from . import passes
from .graph import Node, Options, View, ordered
from .products import Conv
from .schedule import Plan

STRIPS = (24, 96)
"""The second count is for when the first does not fit. It saves another tenth at most, for four times the launches."""
MARGIN = 1.25
"""For what a plan's count leaves out: the libraries' workspaces, and the gaps in torch's cache."""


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
        _in_the_memory_there_is(kept, options, outcome, is_final)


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


def _in_the_memory_there_is(kept: Collection[Node], options: Options, outcome: Outcome, is_final: bool) -> None:
    device = next(iter(kept)).device
    counts = {None: (0, *STRIPS), True: STRIPS, False: (0,)}[options.low_memory]
    free = shortage.free(device) if len(counts) > 1 else None
    for count in counts:
        targets = passes.prepare(kept, options, is_final, count > 0)
        plan = Plan(targets.values(), count)
        needed = plan.peak()
        if count != counts[-1] and free is not None and MARGIN * needed > free:
            continue  # beforehand, since NVIDIA's driver on Windows spills into RAM and crawls, with no error
        try:
            values = plan.run()
        except (RuntimeError, MemoryError) as error:  # leaving this clause frees the attempt's tensors
            if options.low_memory is False or not shortage.has_run_out(error):
                raise
            continue
        outcome.strips, outcome.bytes = max(outcome.strips, count), max(outcome.bytes, needed)
        outcome.scaled |= any(node.scale != 1 for node in plan.nodes)
        for node, target in targets.items():
            node.settle(values[target], target.scale)
        return
    del targets, plan
    raise torch.cuda.OutOfMemoryError(  # Forge catches this one, and tries tiles
        f"FastNorm: {options.name} ran out of memory at {outcome.width} x {outcome.height}, even in strips. That size "
        f"needs about {MARGIN * needed / 1e6:.0f} MB, and {device} has "
        f"{'less' if free is None else f'{free / 1e6:.0f} MB'} free. Try a smaller picture, or close other programs."
    )
