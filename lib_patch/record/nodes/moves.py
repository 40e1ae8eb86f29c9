"""The nodes that only move values about. Every view, repetition and concatenation is made of these four.

The functions at the end build them, and leave out any step that would change nothing.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .graph import CHANNELS_LAST, Node, Read, Value

Indices = range | tuple[int, ...]


class Move(Node):
    """Some or all of one input's values, in another shape or order."""

    is_row_wise, linear_in = False, (0,)

    def axis_from(self, axis: int, parts: int) -> int | None:
        """Return where an axis of the input, which is cut into so many parts, lies if the parts stay as they are."""
        raise NotImplementedError


class Reshape(Move):
    def __init__(self, source: Node, shape: Sequence[int]) -> None:
        super().__init__([source], shape)
        self.by_samples = bool(self.shape) and self.shape[:1] == source.shape[:1]

    def axis_from(self, axis: int, parts: int) -> int | None:
        return axis_at(self.shape, math.prod(self.inputs[0].shape[:axis]), parts)

    def compute(self, start: int, stop: int, *inputs: Tensor) -> Tensor:
        shape = [-1, *self.shape[1:]] if self.by_samples else [*self.shape]
        if self.by_rows:
            shape[self.axis] = self.shape[self.axis] // self.height * (stop - start)
        return _with_usual_batch_stride(inputs[0].reshape(shape))


class Permute(Move):
    def __init__(self, source: Node, order: Sequence[int]) -> None:
        super().__init__([source], [source.shape[axis] for axis in order])
        self.order, self.by_samples = tuple(order), not order or order[0] == 0

    def axis_from(self, axis: int, parts: int) -> int | None:
        return self.order.index(axis)

    def is_view(self) -> bool:
        return True

    def compute(self, start: int, stop: int, *inputs: Tensor) -> Tensor:
        return _with_usual_batch_stride(inputs[0].permute(self.order))


class Take(Move):
    """Some places along one axis, which may repeat. A `range` is a slice."""

    copies = False
    """Whether a slice gets memory of its own, so that it does not keep all of its input alive."""

    def __init__(self, source: Node, along: int, indices: Indices) -> None:
        self.along, self.indices, self.by_samples = along, indices, along != 0
        self.is_row_wise = self.is_cheap = along != 2 or (type(indices) is range and indices.step == 1)
        super().__init__([source], with_size(source.shape, along, len(indices)))

    def axis_from(self, axis: int, parts: int) -> int | None:
        return None if axis == self.along else axis

    def _takes_rows(self) -> bool:
        return self.by_rows and self.along == self.axis

    def reads(self, start: int, stop: int) -> list[Read]:
        first = self.indices[0]
        return [(self.inputs[0], start + first, stop + first)] if self._takes_rows() else super().reads(start, stop)

    def is_view(self) -> bool:
        return type(self.indices) is range and not self.copies

    def compute(self, start: int, stop: int, *inputs: Tensor) -> Tensor:
        (x,), indices = inputs, self.indices
        if not isinstance(indices, range):
            index = index_on(self.device, indices)
            return _in_layout(self, lambda some, axis: some[0].index_select(axis, index), inputs, self.along)
        if not self._takes_rows():
            x = x[(*[slice(None)] * self.along, slice(indices.start, indices.stop, indices.step))]
        return _with_usual_batch_stride(x.clone() if self.copies else x)


class Join(Node):
    """Several tensors, one after the other along an axis."""

    gathers_frames = False
    """Whether the inputs are a video's frames, put together for a node that cannot take them one at a time."""

    def __init__(self, parts: Sequence[Node], along: int) -> None:
        self.along, self.is_row_wise, self.by_samples = along, along == 1, along != 0
        shape = with_size(parts[0].shape, along, sum(part.shape[along] for part in parts))
        super().__init__(parts, shape, functools.reduce(torch.promote_types, {part.dtype for part in parts}))
        self.linear_in, self.is_cheap = range(len(parts)), along == 1

    def made_apart(self) -> list[Node]:
        return self.inputs if self.gathers_frames else []

    def joins(self) -> bool:
        return not self.by_rows

    def run(self, start: int, stop: int, pieces: list[list[Tensor]]) -> Tensor | None:
        """Concatenate one strip. Channels that come in several strips are copied once, each straight to its place."""
        if self.joins() or max(map(len, pieces)) == 1:
            return super().run(start, stop, pieces)
        shape = len(pieces[0][0]), self.shape[1], stop - start, self.shape[3]
        y = torch.empty(shape, dtype=self.dtype, device=self.device, memory_format=self.layout())
        for channels, strips in zip(y.split([source.shape[1] for source in self.inputs], 1), pieces, strict=True):
            for place, strip in zip(channels.split([strip.shape[2] for strip in strips], 2), strips, strict=True):
                place.copy_(strip)
        return y

    def compute(self, start: int, stop: int, *inputs: Tensor) -> Tensor:
        return _in_layout(self, torch.cat, [x.to(self.dtype) for x in inputs], self.along)


def _in_layout(node: Node, function: Callable[..., Tensor], tensors: Sequence[Tensor], axis: int) -> Tensor:
    """Call `function(tensors, axis)`, whose result is contiguous, in such a way that it is channels-last if need be."""
    axes = tensors[0].dim()
    if not (node.options.channels_last and axes in CHANNELS_LAST):
        return function(tensors, axis)
    moved = function([x.movedim(1, -1) for x in tensors], (0, axes - 1, *range(1, axes - 1))[axis])
    return moved.movedim(-1, 1)


def _with_usual_batch_stride(x: Tensor) -> Tensor:
    """Return a view of a single picture whose batch stride is the largest of its strides.

    Torch takes a single picture for channels-last only if the batch's stride, which is not used, is the largest.
    """
    if x.dim() not in CHANNELS_LAST or x.shape[0] != 1:
        return x
    _, *strides = x.stride()
    largest = max(map(operator.mul, x.shape[1:], strides))
    return x if x.stride(0) == largest else x.as_strided(x.shape, (largest, *strides))


@functools.lru_cache(64)
def index_on(device: torch.device, indices: tuple[int, ...]) -> Tensor:
    return torch.tensor(indices, device="cpu").to(device)


def with_size(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return *shape[:axis], size, *shape[axis + 1 :]


def axis_at(shape: Sequence[int], before: int, parts: int) -> int | None:
    """Return the axis that can be cut into so many parts, and whose earlier axes hold `before` elements in all."""
    places = zip(shape, itertools.accumulate(shape, operator.mul, initial=1), strict=False)
    return next((axis for axis, (size, here) in enumerate(places) if here == before and not size % parts), None)


def reshaped(node: Node, shape: Sequence[int]) -> Node:
    source = node.inputs[0] if type(node) is Reshape else node
    return source if source.shape == tuple(shape) else Reshape(source, shape)


def permuted(node: Node, order: Sequence[int]) -> Node:
    if type(node) is Permute:
        return permuted(node.inputs[0], [node.order[axis] for axis in order])
    if list(order) == sorted(order):
        return node
    return node.holding(node.value.permute(*order)) if type(node) is Value else Permute(node, order)


def taken(node: Node, along: int, indices: Indices) -> Node:
    if len(indices) == node.shape[along] and indices in (range(len(indices)), tuple(range(len(indices)))):
        return node
    if type(node) is not Join or node.along != along or not isinstance(indices, range) or indices.step != 1:
        return Take(node, along, indices)
    parts, first = [], 0
    for part in node.inputs:  # a slice of a concatenation needs only the parts that it covers
        if inside := range(max(indices.start - first, 0), min(indices.stop - first, part.shape[along])):
            parts.append(taken(part, along, inside))
        first += part.shape[along]
    return joined(parts, along)


def joined(parts: Sequence[Node], along: int) -> Node:
    """Return a node that concatenates the parts along that axis.

    A video that grows by a few frames at a time becomes one node. A dense block's channels stay as they are.
    """
    if along != 1:
        parts = [each for n in parts for each in (n.inputs if type(n) is Join and n.along == along else [n])]
    return parts[0] if len(parts) == 1 else Join(parts, along)
