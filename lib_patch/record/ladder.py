"""Take the fastest way that fits the memory: whole, in strips, with strips parked in RAM, or else none."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from ..runtime import notices, parking, shortage
from ..runtime.cuda import graphs
from ..runtime.shortage import Room
from . import passes
from .errors import NotLocal
from .nodes.convolution import tunes_each_shape
from .nodes.graph import Node, is_map, ordered
from .nodes.norms import GroupNorm
from .nodes.output import Output, Result
from .nodes.weighted import Conv3d
from .options import Options, Rung
from .plan.execution import Execution
from .plan.memory import Count, Usage
from .plan.schedule import Plan

RUNGS = (
    Rung(),
    Rung(by_samples=True),
    Rung(rows=32, by_samples=True),
    Rung(rows=32, by_samples=True, parks=True),
    Rung(rows=8, by_samples=True, parks=True),
)
"""The rungs for a picture's VAE. The last has a third of the working memory, for four times the launches."""
WITHOUT_GROUP_NORM = (*RUNGS[:3], *(Rung(rows=rows, by_samples=True) for rows in (16, 8)), RUNGS[-1])
"""No whole picture waits in such a VAE, so thinner strips save more than parking does."""
_parked = functools.partial(Rung, by_samples=True, parks=True, few_shapes=False)
FOR_VIDEO = (Rung(whole_video=True), *RUNGS[:2], *(_parked(rows=rows) for rows in (0, 128, 64, 32, 8)))
"""Most of a video's memory is the frames that wait for later ones, which strips do not shrink."""
FOR_UPSCALERS = (Rung(), *(_parked(pixels=2**power) for power in (19, 18, 17, 16, 15, 14)))
MARGIN = 1.25
"""The room that a plan needs for each byte that it counts, since torch's cache has gaps."""
MOST_ELEMENTS, MOST_BYTES = 2**31 - 1, 4 * 10**9
"""The limits of one tensor. cuDNN before 9.3 and Apple's cards have the first, and Intel's Arc the second."""
FEW_FRAMES = 12
"""A rung is first counted on so many frames of a long video, which take as much memory as all."""
_CPU = torch.device("cpu")


class Computed(NamedTuple):
    tensors: dict[Result, Tensor]
    plan: Plan
    usage: Usage


class Ladder:
    """Computes some outputs. `size` is the picture's, for a refusal. `tick` is called now and then while planning."""

    def __init__(self, outputs: list[Output], options: Options, size: str, tick: Callable[[], object]) -> None:
        self._outputs, self._options, self._size, self._tick = outputs, options, size, tick
        self._nodes, self._device = ordered(outputs), outputs[0].device
        self._simplified = functools.cache(functools.partial(passes.simplified, outputs, options))
        self._results = sum(output.size() for output in outputs if output.result.destination is None)
        self._card = self._room()
        self._may_ask = bool(options.make_room)
        self._error: Exception | None = None

    def compute(self, progress: Callable[[float], object]) -> Computed:
        """Compute the outputs on the fastest rung that fits, or raise torch's error for running out of memory.

        The rung is chosen beforehand, since on Windows a full card spills into RAM and crawls, with no error.
        """
        if self._options.is_local:
            _require_local(ordered(self._simplified(False)))
        self._refuse_at_a_glance()
        rungs, most_parked = self._rungs(), math.inf
        leanest = [rung for rung in rungs if not rung.parks or rung is rungs[0]][-1]
        for rung in rungs:
            is_final = rung is rungs[-1]
            for count in self._counts(rung):
                needed = count.on_the_card().card
                if needed > self._budget() and self._make_room(MARGIN * needed * (rung is leanest)):
                    return self.compute(progress)  # a host unloads whole models, so a faster rung may fit now
                usage = count.within(min(self._budget(), most_parked)) if rung.parks else count.on_the_card()
                self._refuse_if_hopeless(count, usage, rung, is_final)
                if not is_final and (usage.card > self._budget() or _has_a_huge_tensor(count.plan)):
                    break
            else:
                try:
                    return Computed(self._run(count, usage, progress), count.plan, usage)
                except (RuntimeError, MemoryError) as error:
                    if self._options.low_memory is False or not shortage.has_run_out(error):
                        raise
                    self._error = error.with_traceback(None)  # which frees the attempt's tensors
                    most_parked = 0 if rung.parks else min(most_parked, usage.card / 2)
                graphs.release(self._device)
        if self._error and not shortage.has_run_out(self._error, surely=True):
            raise self._error  # stock's code may well work
        self._refuse(usage.card, self._card)

    def _counts(self, rung: Rung) -> "map[Count]":
        """Return the count of a long video's first frames, if that is cheaper, and then the count of all the work."""
        outputs, options = self._simplified(rung.whole_video), dataclasses.replace(self._options, rung=rung)
        choices = [outputs[:FEW_FRAMES], outputs] if len(outputs) > 2 * FEW_FRAMES else [outputs]
        return map(lambda some: Count(Plan(passes.for_rung(some, options), rung, self._tick)), choices)  # noqa: C417

    def _rungs(self) -> list[Rung]:
        options, is_batch = self._options, any(output.shape[:1] > (1,) for output in self._outputs)
        if options.rung:
            return [options.rung]
        # A card without our kernels would have to transpose a whole video, and a CPU's engines take only pictures.
        keeps_video = options.channels_last and self._device != _CPU and options.low_memory is None
        rungs = [rung for rung in self._ladder() if keeps_video or not rung.whole_video]
        if options.low_memory is not None:
            rungs = [rung for rung in rungs if rung.has_strips()] if options.low_memory else [Rung()]
        rungs = [rung for rung in rungs if is_batch or rung != Rung(by_samples=True)]
        if self._device == _CPU:
            rungs = [dataclasses.replace(rung, parks=False) for rung in rungs if rung.has_strips() or not rung.parks]
        return list(dict.fromkeys(rungs))

    def _ladder(self) -> tuple[Rung, ...]:
        if self._options.is_local and self._device == _CPU:
            return FOR_UPSCALERS[-3:]  # small strips reuse their memory
        if self._options.is_local:  # the host's tiles have one shape for all pictures, and so must we if it is tuned
            return FOR_UPSCALERS[tunes_each_shape(self._device) :]
        if any(len(node.shape) == 5 and node.shape[2] > 1 for node in self._nodes if type(node) in (Conv3d, Output)):
            return FOR_VIDEO
        return RUNGS if any(type(node) is GroupNorm for node in self._nodes) else WITHOUT_GROUP_NORM

    def _room(self) -> Room:
        room, reclaimable = shortage.room(self._device), self._options.reclaimable
        more = reclaimable(self._device) if reclaimable else 0
        return room._replace(free=room.free + more - graphs.held(self._device), most=room.most + more)

    def _budget(self) -> float:
        """Return the most bytes that a plan may count. The results need no margin."""
        certain = 0 if self._options.to_ram else min(self._results, self._card.free)
        return 0 if self._options.rung else certain + (self._card.free - certain) / MARGIN

    def _make_room(self, needed: float) -> bool:
        """Free the memory of replayed steps, and ask the host once for any `needed` bytes. Return whether it asked."""
        is_asked = bool(needed and self._may_ask)
        if is_asked and self._options.make_room:
            self._may_ask = False
            self._options.make_room(needed)
        if graphs.release(self._device) or is_asked:
            self._card = self._room()
        return is_asked

    def _run(self, count: Count, usage: Usage, progress: Callable[[float], object]) -> dict[Result, Tensor]:
        if usage.ram and self._options.streams and self._device.type == "cuda":
            lot: parking.Lot = parking.StreamedLot(self._device, usage.ram, shortage.room(_CPU).free)
        else:
            lot = parking.Lot(self._device)
        ceiling = shortage.Ceiling(self._device, self._card.free)
        with contextlib.closing(lot):
            return Execution(count, usage.stays, lot, ceiling).run(progress)

    def _refuse_at_a_glance(self) -> None:
        """Refuse a picture that plainly cannot fit, since a huge picture takes seconds to plan.

        The results must fit, and so must all that a group norm reads.
        """
        normed = (node.inputs[0] for node in self._nodes if type(node) is GroupNorm)
        waiting = max((node.size() // node.shape[0] for node in normed if node.inputs), default=0)
        on_card, in_ram = (0, self._results) if self._options.to_ram else (self._results, 0)
        if self._device == _CPU:
            on_card = max(self._results, waiting)
        if on_card > self._card.most:
            self._make_room(math.inf)
        if on_card > self._card.most:
            self._refuse(on_card, self._card)
        if (needed := max(in_ram, waiting - self._card.most)) > 0 and needed > (ram := shortage.room(_CPU)).most:
            self._refuse(needed, ram)

    def _refuse_if_hopeless(self, count: Count, usage: Usage, rung: Rung, is_final: bool) -> None:
        in_ram = usage.ram + self._options.to_ram * self._results
        if in_ram and in_ram > (ram := shortage.room(_CPU)).most:
            self._refuse(in_ram, ram)
        is_least = rung.has_strips() and (is_final or (rung.rows and (rung.parks or self._device == _CPU)))
        if usage.card > self._card.most and is_least:
            thinner = 0 if is_final else count.least().card * (1 - RUNGS[-1].rows / rung.rows)
            if usage.card - thinner > self._card.most:
                self._refuse(usage.card - thinner, self._card)

    def _refuse(self, needed: float, room: Room) -> NoReturn:
        has = f", and {room.limit} has {room.most / 1e6:.0f} MB free" if room.most < math.inf else ""
        cause = f" ({notices.one_line(self._error)})" if self._error else ""
        raise torch.cuda.OutOfMemoryError(  # Forge catches this one, and tries tiles
            f"FastNorm: {self._options.name} is out of memory at {self._size}, even in strips{cause}. That size needs "
            f"at least {math.ceil(needed / 1e6)} MB{has}. Try a smaller picture, or close other programs."
        ) from self._error


def _require_local(nodes: list[Node]) -> None:
    """Raise `NotLocal` unless every node can be computed in strips.

    An upscaler may wait for a norm's moments or a picture's mean, but no step may need a whole picture at once.
    """
    if not all(node.by_rows or not node.inputs or is_map(node, "mean of rows") for node in nodes):
        raise NotLocal("a step that looks at the whole picture")


def _has_a_huge_tensor(plan: Plan) -> bool:
    """Return whether the plan makes a whole tensor that is beyond the limits of some cards.

    A doubling convolution makes a tensor of its own, which is a little larger than its result.
    """
    made = (node for node in plan.nodes if node.inputs)
    sizes = ((max(n.size(), n.workspace(n.height)) // plan.samples, n.dtype) for n in made)
    return not plan.strips and any(size > min(MOST_ELEMENTS * dtype.itemsize, MOST_BYTES) for size, dtype in sizes)
