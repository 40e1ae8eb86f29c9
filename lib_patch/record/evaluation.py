"""Compute part of a graph: choose what to keep of it, rewrite it for fp16, and hand it to the ladder."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Mapping

import torch

from ..runtime import torch_compat
from .errors import GiveUp
from .ladder import Ladder
from .nodes.convolution import Conv
from .nodes.graph import Node, Value, ordered, zeros
from .nodes.moves import Move
from .nodes.output import Output, Result
from .nodes.weighted import Conv3d
from .options import Options
from .outcome import Outcome
from .passes import magnitudes, precision
from .progress import Progress

FURTHER = 2.0**-6
"""If a residual stream overflows although it was estimated to fit, it is computed again at this much of its scale."""


class Evaluator:
    """Computes the parts of one call's graph, and notes in the `outcome` how that went."""

    def __init__(self, options: Options, outcome: Outcome) -> None:
        self.options, self.outcome, self.progress = options, outcome, Progress(options.progress)

    def evaluate(
        self, targets: Collection[Node], live: Iterable[Node], strides: Mapping[Node, tuple[int, ...]] | None = None
    ) -> dict[Node, Value]:
        """Return the values of the targets, and of whatever is computed on the way that the `live` nodes still need.

        The final evaluation is given stock's `strides` for its targets. A target that is an `Output` gives no value.
        """
        inside = dict.fromkeys(node for node in ordered(targets) if node.inputs)
        if not inside:
            return {}
        kept, is_final = _still_needed(inside, targets, live), strides is not None
        outputs = [n if type(n) is Output else Output(n, Result(n.shape, (strides or {}).get(n))) for n in kept]
        self._note(inside, is_final)
        try:
            with torch.no_grad(), torch_compat.without_autocast(), torch_compat.set_in_recorder(False):
                outputs, tensors = self._in_range(outputs, is_final)
        except GiveUp:
            self.outcome.has_given_up = True
            for output in outputs:
                if output.result.destination is not None:
                    output.result.destination.zero_()
            return {node: zeros(node.shape, node.dtype, node.device) for node in kept}
        pairs = zip(kept, outputs, strict=True)
        return {node: Value(tensors[each.result], each.scale) for node, each in pairs if each.result in tensors}

    def _note(self, nodes: Iterable[Node], is_final: bool) -> None:
        outcome, convs = self.outcome, [node for node in nodes if type(node) in (Conv, Conv3d)]
        outcome.breaks += bool(convs) and not is_final
        if convs and _pixels(largest := max(convs, key=_pixels)) > outcome.width * outcome.height:
            (outcome.height, outcome.width), outcome.dtype = largest.shape[-2:], largest.dtype

    def _in_range(self, outputs: list[Output], is_final: bool) -> tuple[list[Output], dict[Result, torch.Tensor]]:
        """Compute the outputs. Return them as they were rewritten, with their scales, and their tensors."""
        outcome, report = self.outcome, self.progress.part(is_final)
        if self.options.wide_attention and any(node.dtype is torch.float16 for node in ordered(outputs)):
            outputs = precision.widened(outputs)
        peaks = precision.streams(outputs, is_open=not is_final) if outcome.has_fp16_norm else {}
        may_help = bool(peaks) and all(map(math.isfinite, peaks.values()))
        scaled, tensors = self._at_scales(outputs, peaks, 1.0, report)
        if not may_help or math.isfinite(sum(magnitudes.norms([*tensors.values()], math.inf))):
            return scaled, tensors
        tensors.clear()
        return self._at_scales(outputs, peaks, FURTHER, report)

    def _at_scales(
        self, outputs: list[Output], peaks: dict[Node, float], factor: float, report: Callable[[float], None]
    ) -> tuple[list[Output], dict[Result, torch.Tensor]]:
        outputs = precision.scaled(outputs, {node: factor * precision.scale_for(peak) for node, peak in peaks.items()})
        outcome, size = self.outcome, f"{self.outcome.width} x {self.outcome.height}"
        # An encoder with so large a stream has huge scores too, and its attention magnifies each further rounding.
        is_delicate = self.options.wide_attention and max(peaks.values(), default=0) > precision.TARGET
        options = dataclasses.replace(self.options, may_round=False) if is_delicate else self.options
        tensors, plan, usage = Ladder(outputs, options, size, self.progress.tick).compute(report)
        outcome.strips, outcome.bytes = max(outcome.strips, plan.strips), max(outcome.bytes, usage.card)
        outcome.parked, outcome.moved = max(outcome.parked, usage.ram), outcome.moved + usage.moved
        outcome.scaled |= outcome.has_fp16_norm and any(node.scale != 1 for node in plan.nodes)
        return outputs, tensors


def _still_needed(inside: Collection[Node], targets: Collection[Node], live: Iterable[Node]) -> list[Node]:
    """Return which of the nodes that are about to be computed to keep, in the order of the model's calls.

    ldm's encoder holds every block's result to the end, and reads none again. So a picture that is larger than those
    that the model is now working on is not kept. If somebody does ask for it, it is computed again.
    """
    now = next((_pixels(node) for node in reversed(list(inside)) if type(node) is Conv), math.inf)
    roots = [*targets, *(n for n in live if n not in inside or isinstance(n, Move) or _pixels(n) <= now)]
    kept, seen = set(), set()
    while roots:
        if (node := roots.pop()) in inside:
            kept.add(node)
        elif node not in seen:
            seen.add(node)
            roots += node.inputs
    return [node for node in inside if node in kept]


def _pixels(node: Node) -> int:
    return node.shape[-2] * node.shape[-1] if len(node.shape) == 4 or type(node) is Conv3d else 0
