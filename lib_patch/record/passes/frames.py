"""Turn a graph of videos into a graph of single pictures, which the plan can then make one at a time.

Each node becomes a list of *parts*, one for each frame. To slice, join or repeat frames then only picks from that list,
so a model's cache of frames costs nothing. A 3-D convolution becomes a 2-D one of the frames that it reads, side by
side. A picture that passes through more than four axes, as in a depth-to-space, is treated as a video of one frame.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..nodes.attention import Attention
from ..nodes.convolution import Conv
from ..nodes.graph import Map, Node, RowMap, Value, batch_of, ordered, zeros
from ..nodes.moves import Join, Move, Permute, Reshape, Take, axis_at, joined, reshaped, taken, with_size
from ..nodes.norms import GroupNorm, Moments, RmsNorm
from ..nodes.output import Output
from ..nodes.sizes import Enlarge, Pad, Shuffle
from ..nodes.weighted import Conv3d, Linear
from ..nodes.weights import Taps
from ..options import Options
from . import tables


class Cut(NamedTuple):
    """How each sample of a node is cut into frames. A reshape that keeps the samples apart leaves this as it is."""

    outer: int = 1
    """The number of elements in the axes between the samples and the frames, such as a video's channels."""
    frames: int = 1


class Parts(NamedTuple):
    nodes: list[Node]
    """One for each frame of each sample. A part has the right values in the right order, but it may have any shape."""
    cut: Cut | None
    """None if there is a single part, although the node has several samples."""


def into_pictures(outputs: list[Output], options: Options) -> list[Output]:
    nodes = ordered(outputs)
    splitter = _Splitter(batch_of(nodes), options)
    for node in nodes:  # in this order, no call has to go deep
        if node.inputs and not isinstance(node, Move | Output):
            splitter.parts_of(node)
    return [part for output in outputs for part in splitter.outputs(output)]


def _by_pictures(node: Node) -> Cut:
    """Return the cut that gives the node's pictures, whose axes are its second and its last two."""
    frames = math.prod(node.shape[2:-2])
    return Cut(node.shape[1], frames) if frames > 1 else Cut()


def _along(node: Node, axis: int, frames: int) -> Cut:
    return Cut(math.prod(node.shape[1:axis]), frames) if frames > 1 else Cut()


def _axis_of(node: Node, cut: Cut) -> int | None:
    """Return the one axis of the node that has the frames of that cut."""
    found = axis_at(node.shape[1:], cut.outer, cut.frames)
    return None if found is None else found + 1


def _like(part: Node, node: Node) -> Node:
    """Return a part that only moves values, with the scale of the node that they belong to."""
    return part if part.scale == node.scale else part.replace(scale=node.scale)


class _Splitter:
    def __init__(self, batch: int, options: Options) -> None:
        """If the graph's samples never meet, each part keeps the whole `batch`. Otherwise that is 1."""
        self._batch, self._options = batch, options
        self._parts: dict[Node, Parts] = {}
        self._recut: dict[tuple[Node, Cut | None, tuple[int, ...]], list[Node]] = {}

    def _samples(self, node: Node) -> int:
        """Return the number of parts along the node's first axis."""
        return max(node.shape[0] // self._batch, 1) if node.shape else 1

    def _shape(self, node: Node, cut: Cut | None) -> tuple[int, ...]:
        """Return the shape of a part that keeps the node's axes."""
        if cut is None or not node.shape:
            return node.shape
        shape, axis = (node.shape[0] // self._samples(node), *node.shape[1:]), _axis_of(node, cut)
        if cut.frames == 1:
            return shape
        return (*shape[:2], 1, *shape[-2:]) if axis is None else with_size(shape, axis, shape[axis] // cut.frames)

    def _picture_shape(self, node: Node) -> tuple[int, ...]:
        shape = self._shape(node, Cut())
        return (*shape[:2], *shape[-2:]) if len(shape) > 4 else shape

    def pictures(self, node: Node) -> list[Node]:
        return self.cut(node, _by_pictures(node), self._picture_shape(node))

    def cut(self, node: Node, cut: Cut | None, shape: tuple[int, ...] | None = None) -> list[Node]:
        """Return the node's parts under that cut. If it has been cut in another way, it is first put together."""
        key = node, cut, shape or self._shape(node, cut)
        if key not in self._recut:
            parts = self.parts_of(node)
            is_same = parts.cut == cut or (len(parts.nodes) == 1 and (cut or Cut()).frames * self._samples(node) == 1)
            nodes = parts.nodes if is_same else self._cut_anew(node, cut)
            self._recut[key] = [_reshaped(part, key[2]) for part in nodes]
        return self._recut[key]

    def _cut_anew(self, node: Node, cut: Cut | None) -> list[Node]:
        if cut is None:
            return [self._together(node, self.cut(node, Cut()), 0)]
        if cut.frames > 1:
            shape = self._shape(node, Cut())[0], cut.outer, cut.frames, -1
            samples = [
                _reshaped(n, (*shape[:3], math.prod(n.shape) // math.prod(shape[:3]))) for n in self.cut(node, Cut())
            ]
            return [_slice(sample, 2, frame) for sample in samples for frame in range(cut.frames)]
        parts, before = self.parts_of(node)
        if before is None:
            return [_slice(parts[0], 0, sample) for sample in range(self._samples(node))]
        frames, starts = self.cut(node, before), range(0, len(parts), before.frames)
        return [self._together(node, frames[i : i + before.frames], _axis_of(node, before) or 2) for i in starts]

    def _together(self, node: Node, parts: list[Node], axis: int) -> Node:
        return parts[0] if len(parts) == 1 else Join(parts, axis).replace(gathers_frames=True, scale=node.scale)

    def parts_of(self, node: Node) -> Parts:
        if node not in self._parts:
            self._parts[node] = self._split(node)
        return self._parts[node]

    def _split(self, node: Node) -> Parts:
        if not node.inputs:
            return Parts([node], Cut() if self._samples(node) == 1 else None)
        if isinstance(node, Move):
            return self._rearranged(node) or self._moved(node)
        if type(node) is Join:
            return self._joined(node)
        if type(node) is Conv3d:
            return self._convolved(node)
        if type(node) is Attention:
            return self._attended(node)
        if type(node) in (Conv, Pad, Enlarge, RmsNorm, RowMap):
            return self._each(node, _by_pictures(node), as_pictures=True)
        cut = self._cut_for(node)
        parts = self._each(node, cut, as_pictures=len(node.shape) > 4 and self._has_pictures(node, cut))
        return self._measured(parts) if type(node) is GroupNorm else parts

    def _cut_for(self, node: Node) -> Cut:
        """Return the cut of the inputs, if the node can keep it."""
        computed = [n for n in node.inputs if n.inputs and n.shape[:-1] == node.shape[:-1]]
        cuts = [self.parts_of(n).cut or Cut() for n in computed] or [_by_pictures(node)]
        cut = max(cuts, key=lambda each: each.frames)
        axis = _axis_of(node, cut) or 0
        allowed = {Map: range(1, len(node.shape)), Linear: range(1, len(node.shape) - 1), GroupNorm: (2,)}
        return cut if axis in allowed.get(type(node), ()) else Cut()

    def _has_pictures(self, node: Node, cut: Cut) -> bool:
        return cut == _by_pictures(node) and type(node) is not Linear

    def _each(self, node: Node, cut: Cut, as_pictures: bool) -> Parts:
        """Apply the node to each part of its inputs, which are broadcast over samples and frames."""
        samples, axis, columns = self._samples(node), _axis_of(node, cut) or 0, []
        for source in node.inputs:
            if not source.shape or as_pictures:
                parts = self.pictures(source) if source.shape else self.cut(source, Cut())
            else:
                parts = self.cut(source, _along(source, axis, cut.frames if source.shape[axis] > 1 else 1))
            if (own := len(parts) // self._samples(source)) < cut.frames:
                parts = [part for part in parts for _ in range(cut.frames // own)]
            columns.append(parts * (samples * cut.frames // len(parts)))
        shape = self._picture_shape(node) if as_pictures else self._shape(node, cut)
        return Parts([node.on(inputs, shape) for inputs in zip(*columns, strict=True)], cut)

    def _measured(self, parts: Parts) -> Parts:
        """Give the frames of a group norm the moments of their whole sample."""
        frames, norms = (parts.cut or Cut()).frames, []
        for first in range(0, len(parts.nodes) * (frames > 1), frames):
            sample, moments = parts.nodes[first : first + frames], None
            for norm in sample:
                assert type(norm) is GroupNorm
                moments = Moments(norm.inputs[0], norm, moments, is_frame=True)
            norms += [norm.replace(inputs=[*norm.inputs, moments]) for norm in sample]
        return Parts(norms or parts.nodes, parts.cut)

    def _rearranged(self, node: Move) -> Parts | None:
        """Return the pictures of a chain of moves, if each is made from whole pictures of the chain's input."""
        steps: list[tables.Step] = []
        source: Node = node
        while isinstance(source, Move) and not _crops(source):
            shape = self._samples(source), *source.shape[1:]
            steps.append(
                tables.Step(shape, along=source.along, indices=source.indices)
                if type(source) is Take
                else tables.Step(shape, source.order if type(source) is Permute else None)
            )
            source = source.inputs[0]
        if not steps or min(len(source.shape), *(len(step.shape) for step in steps)) < 4:
            return None
        if source.inputs and self.parts_of(source).cut not in (_by_pictures(source), None):
            return None
        if not (recipes := tables.recipes((self._samples(source), *source.shape[1:]), tuple(reversed(steps)))):
            return None
        pictures, made = self.pictures(source), []
        for sources, channels in recipes:
            x = _like(joined([pictures[place] for place in sources], 1), node)
            made.append(_like(taken(x, 1, channels), node) if isinstance(channels, range) else Shuffle(x, channels))
        return Parts(made, _by_pictures(node))

    def _moved(self, node: Move) -> Parts:
        """Apply one move to each part of its input, or else to all of that."""
        (source,), samples = node.inputs, self._samples(node)
        if type(node) is Take and _crops(node) and self.parts_of(source).cut in (_by_pictures(source), None):
            along = node.along - len(node.shape) + 4
            return Parts([_like(Take(n, along, node.indices), node) for n in self.pictures(source)], _by_pictures(node))
        if not node.by_samples:
            return Parts([node.on(self.cut(source, None), node.shape)], Cut() if samples == 1 else None)
        cut = self.parts_of(source).cut or Cut()
        before = _axis_of(source, cut) if cut.frames > 1 else None
        after = before and node.axis_from(before, cut.frames)
        before_cut, after_cut = (cut, _along(node, after, cut.frames)) if after else (Cut(), Cut())
        if type(node) is Reshape:
            return Parts(self.cut(source, before_cut), after_cut)
        shape = self._shape(node, after_cut)
        return Parts([node.on([part], shape) for part in self.cut(source, before_cut)], after_cut)

    def _joined(self, node: Join) -> Parts:
        columns = [self.pictures(source) for source in node.inputs]
        if node.along == 1:
            return Parts([_like(Join(parts, 1), node) for parts in zip(*columns, strict=True)], _by_pictures(node))
        inner = math.prod(node.shape[max(node.along + 1, 2) : -2])  # the pictures in one place along the axis
        runs = [inner * (self._samples(n) if node.along == 0 else n.shape[node.along]) for n in node.inputs]
        nodes = [
            part
            for turn in range(len(columns[0]) // runs[0])
            for column, run in zip(columns, runs, strict=True)
            for part in column[turn * run : (turn + 1) * run]
        ]
        return Parts(nodes, _by_pictures(node))

    def _convolved(self, node: Conv3d) -> Parts:
        """Split a 3-D convolution into 2-D convolutions of its frames.

        Taps that would meet only zeros are left out, which on a single picture is two in three.
        """
        (source,), shape = node.inputs, self._picture_shape(node)
        pictures, length, before = self.pictures(source), source.shape[2], node.padding[0]
        plane = Conv(source, shape, node.dtype, node.weight, node.bias).replace(scale=node.scale, groups=1)
        plane = plane.replace(stride=node.stride[1:], padding=node.padding[1:], dilation=node.dilation[1:])
        channels_last, convs = self._options.channels_last and node.device.type != "cpu", []
        for first, frame in itertools.product(range(0, len(pictures), length), range(node.shape[2])):
            places = (frame * node.stride[0] + tap * node.dilation[0] - before for tap in range(node.weight.shape[2]))
            read = {tap: pictures[first + place] for tap, place in enumerate(places) if 0 <= place < length}
            read = {tap: n for tap, n in read.items() if not (type(n) is Value and n.is_zeros)}
            taps = Taps(node.weight, [*read] or [0], channels_last)
            x = _like(joined([*read.values()], 1), source) if read else _zeros_like(pictures[0])
            convs.append(plane.replace(weight=taps, inputs=[x]))
        return Parts([*convs], _by_pictures(node))

    def _attended(self, node: Attention) -> Parts:
        """Split an attention into parts.

        If the tokens are those of a whole video, each frame's queries meet the keys of one frame after another.
        """
        axis, cuts = len(node.shape) - 2, [self.parts_of(source).cut or Cut() for source in node.inputs]
        frames = cuts[0].frames
        if frames == 1 or cuts != [_along(source, axis, frames) for source in node.inputs]:
            return self._each(node, Cut(), as_pictures=False)
        q, k, v = (self.cut(source, cut) for source, cut in zip(node.inputs, cuts, strict=True))
        pairs = [*itertools.chain(*zip(k, v, strict=True))]
        shape, others = self._shape(node, cuts[0]), (pairs[2 * (i - i % frames) :][: 2 * frames] for i in range(len(q)))
        return Parts([node.on([part, *rest], shape) for part, rest in zip(q, others, strict=True)], cuts[0])

    def outputs(self, output: Output) -> list[Output]:
        """Return an output for each picture of a video, or else one for all of it."""
        (source,), samples = output.inputs, self._samples(output)
        if len(source.shape) < 4 or self.parts_of(source).cut != _by_pictures(source):
            return [_output(output, self.cut(source, None)[0], ())]
        rows: Sequence[slice] = [slice(i, i + 1) for i in range(samples)] if samples > 1 else [slice(None)]
        places = itertools.product(rows, np.ndindex(source.shape[2:-2]))
        indices = [(row, slice(None), *frame) if frame or samples > 1 else () for row, frame in places]
        return [_output(output, *each) for each in zip(self.pictures(source), indices, strict=True)]


def _output(output: Output, part: Node, index: tuple[int | slice, ...]) -> Output:
    return Output(part, output.result).replace(index=index, scale=output.scale)


def _crops(node: Node) -> bool:
    return type(node) is Take and len(node.shape) >= 4 and node.along >= len(node.shape) - 2


def _reshaped(node: Node, shape: tuple[int, ...]) -> Node:
    if node.shape == shape:
        return node
    return node.holding(node.value.reshape(shape)) if type(node) is Value else _like(reshaped(node, shape), node)


def _slice(node: Node, axis: int, place: int) -> Node:
    if type(node) is Value:
        return node.holding(node.value.narrow(axis, place, 1))
    return _like(Take(node, axis, range(place, place + 1)), node)


def _zeros_like(node: Node) -> Node:
    return zeros(node.shape, node.dtype, node.device)
