"""What a node is, the simplest kinds of node, and the functions that walk a graph.

A node's description never changes. To alter a graph, `rewrite` builds new nodes, with the help of `Node.replace`.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeGuard, TypeVar

import torch
from torch import Tensor

from ...ops.group_norm import GROUP_NORM
from ..options import Options

Read = tuple["Node", int, int]
"""A node, and the start and the stop of the rows that are wanted of it."""
N = TypeVar("N", bound="Node")
_serials = itertools.count()


class Node:
    """A tensor that is yet to be computed. With four axes it is a batch of pictures, and with five a video."""

    axis = 2
    """The axis that has the node's rows. In attention a pass may name another, along which a row is many tokens."""
    is_row_wise = True
    """Whether each row of the result comes from a few rows of the inputs, provided that they are pictures."""
    by_samples = True
    """Whether each sample of the batch comes from the same sample of the inputs."""
    is_cheap = False
    """Whether making a row twice costs less than keeping it."""
    linear_in: Sequence[int] = ()
    """The places of the inputs that, if all are multiplied by one positive number, multiply the result by it."""
    scale = 1.0
    """The stored values are the true ones times this."""
    options = Options()

    def __init__(self, inputs: Sequence["Node"], shape: Sequence[int], dtype: torch.dtype | None = None) -> None:
        self.device: torch.device = inputs[0].device
        self.dtype: torch.dtype = dtype or inputs[0].dtype
        """The dtype in which the values are stored. The model may see another."""
        self.serial = next(_serials)
        """The node's place in the order of the model's calls."""
        self._set_form(inputs, shape)

    def _set_form(self, inputs: Sequence["Node"], shape: Sequence[int]) -> None:
        self.inputs, self.shape, is_picture = list(inputs), tuple(shape), len(shape) == 4
        self.height: int = shape[2] if is_picture else 1
        self.by_rows: bool = is_picture and self.is_row_wise
        """Whether the node can make some of its rows alone. If not, it is computed at once."""

    def replace(self: N, **changes: object) -> N:
        """Return a copy with some attributes changed."""
        twin = object.__new__(type(self))
        twin.__dict__ = self.__dict__ | changes
        return twin

    def on(self: N, inputs: Sequence["Node"], shape: Sequence[int]) -> N:
        """Return the same operation on inputs of another shape, such as one frame of a video."""
        twin = self.replace()
        twin._set_form(inputs, shape)
        return twin

    def awaited(self) -> list["Node"]:
        """Return the nodes that must be complete before this one can make a row. A node that has any is a *barrier*."""
        return [] if self.by_rows else self.inputs

    def made_apart(self) -> list["Node"]:
        """Return the nodes that the plan should finish one after the other, as they belong to different frames."""
        return []

    def reads(self, start: int, stop: int) -> list[Read]:
        """Return what those rows are made from. An input of one row is broadcast."""
        return [(n, start, stop) if self.by_rows and n.height > 1 else (n, 0, n.height) for n in self.inputs]

    def reads_by_turns(self, start: int, stop: int) -> list[list[Read]]:
        """Return the reads of each turn. The node is run once for each, and the last run gives the rows."""
        return [self.reads(start, stop)]

    def rows(self, strip: Tensor, low: int, high: int) -> Tensor:
        """Return those rows of one of the node's strips."""
        pitch = self.shape[self.axis] // self.height if self.height > 1 else 0
        is_all = not pitch or strip.shape[self.axis] == (high - low) * pitch
        return strip if is_all else strip.narrow(self.axis, low * pitch, (high - low) * pitch)

    def joins(self) -> bool:
        """Return whether `run` copies the strips of each read into one tensor."""
        return True

    def is_view(self) -> bool:
        """Return whether the result is certain to share the memory of the one input."""
        return False

    def run(self, start: int, stop: int, pieces: list[list[Tensor]]) -> Tensor | None:
        """Compute those rows. Each read comes as the list of the strips that hold it."""
        sources = itertools.cycle(self.inputs)  # circular padding reads its one input thrice
        inputs = [each[0] if len(each) == 1 else torch.cat(each, n.axis) for each, n in zip(pieces, sources)]  # noqa: B905
        return self.compute(start, stop, *inputs)

    def compute(self, start: int, stop: int, *inputs: Tensor) -> Tensor | None:
        """Compute those rows from one tensor for each read."""
        raise NotImplementedError

    def size(self, rows: int | None = None) -> int:
        """Return the bytes of so many rows, or of all."""
        return math.prod(self.shape) // self.height * (rows or self.height) * self.dtype.itemsize

    def workspace(self, rows: int) -> int:
        """Return the bytes that the node takes while it makes so many rows, besides its inputs and its result."""
        return 0

    def has_kernel(self) -> bool:
        """Return whether our norms run here. If not, this is the plain-torch path, which every make of card can run."""
        return self.options.backend != "naive" and GROUP_NORM.suits(blank(self.dtype, self.device))

    def is_in_strips(self) -> bool:
        return bool(self.options.rung and self.options.rung.has_strips())

    def layout(self) -> torch.memory_format:
        """Return the layout of the strips that the node allocates. Some devices do channels-last slowly or wrongly."""
        return torch.channels_last if self.options.channels_last or self.has_kernel() else torch.contiguous_format

    def laid_out(self, x: Tensor) -> Tensor:
        """Return a picture, a video or a filter in the layout that the convolutions use."""
        layout = self.options.channels_last and CHANNELS_LAST.get(x.dim())
        return x.contiguous(memory_format=layout) if layout else x


CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
"""The layout's name for each number of axes."""


@functools.cache
def blank(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an empty tensor, for questions that depend only on a dtype and a device."""
    return torch.empty(0, dtype=dtype, device=device)


class Value(Node):
    """A tensor that has been computed, and that only the graph holds."""

    serial = -1

    def __init__(self, value: Tensor, scale: float = 1.0, *, is_zeros: bool = False) -> None:
        self.value, self.scale, self.is_zeros, self.dtype, self.device = (
            value,
            scale,
            is_zeros,
            value.dtype,
            value.device,
        )
        self._set_form([], value.shape)

    def holding(self, value: Tensor) -> "Value":
        """Return a node for a view of this one's tensor."""
        return Value(value, self.scale, is_zeros=self.is_zeros)

    def unscaled(self, dtype: torch.dtype) -> Tensor:
        """Return the true values. What does not fit `dtype` becomes infinite, as in stock."""
        if self.scale == 1:
            return self.value.to(dtype)
        return (self.value.to(torch.promote_types(self.dtype, dtype)) * (1 / self.scale)).to(dtype)


def zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Value:
    """Return zeros that take no memory."""
    return Value(torch.zeros((), dtype=dtype, device=device).expand(tuple(shape)), is_zeros=True)


class Map(Node):
    """A call of torch that makes each element from the same element of its inputs, which it broadcasts."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Tensor],
        inputs: Sequence[Node],
        shape: Sequence[int] | None = None,
        *,
        dtype: torch.dtype | None = None,
        linear_in: Sequence[int] = (),
        number: float = 1.0,
    ) -> None:
        super().__init__(inputs, inputs[0].shape if shape is None else shape, dtype)
        self.name, self.function, self.linear_in = name, function, linear_in
        self.number = number
        """The call's plain number, for the patterns that need it: a factor, a summand, an exponent or a slope."""

    def compute(self, start: int, stop: int, *inputs: Tensor) -> Tensor:
        return self.function(*[x.to(self.dtype) if x.dim() else x for x in inputs])


class RowMap(Map):
    """A call that makes each row of a picture from the same row of its inputs. It may mix channels or columns."""


class SampleMap(Map):
    """A call that makes each sample from all of the same sample of its inputs."""

    is_row_wise = False


def is_map(node: Node, *names: str) -> TypeGuard[Map]:
    return isinstance(node, Map) and node.name in names


def gain(source: Node, factor: float, dtype: torch.dtype | None = None) -> Map:
    """Return the node times a number."""
    return Map("gain", lambda x: x * factor, [source], dtype=dtype, linear_in=(0,), number=factor)


def on_frames(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a function of pictures to a picture, or to each frame of a video. A channels-last video is not copied."""
    if x.dim() == 4:
        return function(x)
    frames = x.transpose(1, 2)
    return function(frames.flatten(0, 1)).unflatten(0, frames.shape[:2]).transpose(1, 2)


def ordered(targets: Iterable[Node], made: Collection[Node] = ()) -> list[Node]:
    """Return the targets and all that they are made from, each after its inputs, but none that is `made` already."""
    done: dict[Node, None] = {}
    stack: list[tuple[Any, Iterable[Node]]] = [(None, iter(targets))]  # a deep model would overflow a recursion
    while stack:
        node, sources = stack[-1]
        for source in sources:
            if source not in done and source not in made:
                stack.append((source, iter(source.inputs)))
                break
        else:
            done[node] = None
            stack.pop()
    return list(done)[:-1]


def consumers_in(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    """Return the nodes that read each node. `nodes` is `ordered`."""
    consumers: dict[Node, list[Node]] = {}
    for node in nodes:
        consumers[node] = []
        for source in node.inputs:
            consumers[source].append(node)
    return consumers


def rewrite(
    targets: Sequence[N],
    change: Callable[[Node, Node], Node],
    nodes: list[Node] | None = None,
    known: Mapping[Node, Node] | None = None,
) -> list[N]:
    """Return the targets of a new graph, in which `change(node, original)` stands for each node.

    `node` is the original on its rewritten inputs. A caller that has the `ordered` nodes already passes them. The nodes
    whose replacements are `known` are not looked into.
    """
    new: dict[Node, Any] = dict(known or {})
    for original in nodes or ordered(targets, new):
        inputs = [new[source] for source in original.inputs]
        new[original] = change(original if inputs == original.inputs else original.replace(inputs=inputs), original)
    return [new[target] for target in targets]


def batch_of(nodes: Iterable[Node]) -> int:
    """Return the size of a graph's batch if its samples never meet, and otherwise 1."""
    computed = [node for node in nodes if node.inputs and node.shape]
    batches = {node.shape[0] for node in computed}
    return batches.pop() if len(batches) == 1 and all(node.by_samples for node in computed) else 1
