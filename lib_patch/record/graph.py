"""The graph: what a node is, and the nodes that only move or combine values. A node is never written to."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.group_norm import GROUP_NORM

Read = tuple["Node", int, int]
"""A node, and the rows of it that are wanted."""


class Rung(NamedTuple):
    """One way to compute a graph."""

    rows: int = 0
    """Of a strip. 0 is whole."""
    by_samples: bool = False
    """Whether the samples of a batch go one at a time."""
    parks: bool = False
    """Whether strips that do not fit the card wait in RAM."""
    pixels: int = 0
    """Of a strip, in place of `rows`. See `bands`."""

    def is_cut(self) -> bool:
        return bool(self.rows or self.pixels)


class Options(NamedTuple):
    backend: str = "auto"
    """Or "naive", which leaves out our kernels."""
    low_memory: bool | None = None
    """Whether to compute in strips. None does so when memory is short."""
    channels_last: bool = False
    """Compute channels-last. The caller may have converted the weights, so their layout says nothing of stock's."""
    wide_attention: bool = False
    """Compute fp16 attention's queries and keys in float32."""
    packers: Mapping[int, object] = {}
    """The layer that may keep a packed copy of a weight, by the weight's `id`."""
    name: str = "the model"
    """For messages."""
    progress: Callable[[float], object] | None = None
    """Is told the share of the work that is done."""
    make_room: Callable[[float], object] | None = None
    """Asks the host to unload other models until so many bytes are free, or at most what it would free for stock."""
    reclaimable: Callable[[torch.device], float] | None = None
    """Gives the bytes that the host frees by itself as soon as somebody allocates, which therefore count as free."""
    lasting: Collection[int] | None = None
    """The `memory_of` the weights that stay as they are. Any other is copied at its call. None trusts them all."""
    streams: bool = True
    """Whether parking may use pinned RAM and a second stream."""
    is_local: bool = False
    """Record only what is made from the input, and raise `NotLocal` unless each pixel comes from those near it."""
    wraps: bool = False
    """With `is_local`: all padding is circular, so that a texture that tiles still does."""
    to_ram: bool = False
    """With `is_local`: the result goes there, strip by strip."""
    rung: Rung | None = None
    """Take this one whatever memory is free, and park all that it may. The nodes see the one that was chosen."""


class Node:
    """A tensor that is yet to be computed. A node with four axes is a picture, and its rows are the third axis."""

    axis = 2
    """That has its rows. In attention a pass may give it another, along which a row is many elements."""
    by_rows = True
    """Whether it can make some of its rows alone. If not, it is computed at once."""
    is_cheap = False
    """Making a row twice costs less than keeping it."""
    by_samples = True
    """Whether each sample of the batch comes from the same sample of the inputs."""
    linear_in: Sequence[int] = ()
    """If these inputs are all multiplied by one positive number, so is the result."""
    scale = 1.0
    """The stored values are the true ones times this."""
    strides: tuple[int, ...] = ()
    """Of stock's tensor, if it is a result. One that is put together from strips gets them, which saves a copy."""
    options = Options()

    def __init__(self, inputs: Sequence["Node"], shape: Sequence[int], dtype: torch.dtype | None = None) -> None:
        self.inputs, self.shape = list(inputs), tuple(shape)
        self.device: torch.device = inputs[0].device
        self.dtype: torch.dtype = dtype or inputs[0].dtype
        """What it is stored in. The model may see another."""
        self.height: int = self.shape[2] if len(self.shape) == 4 else 1
        self.by_rows = self.by_rows and len(self.shape) == 4

    def viewed(self, shape: Sequence[int], **facts: Any) -> "Node":
        return View(self, shape, **facts)

    def awaited(self) -> list["Node"]:
        """The nodes that must be complete before it can make one row. A node that has any is a *barrier*."""
        return [] if self.by_rows else self.inputs

    def reads(self, start: int, stop: int) -> list[Read]:
        """What those rows of it are made from. An input of one row is broadcast."""
        return [(n, start, stop) if self.by_rows and n.height > 1 else (n, 0, n.height) for n in self.inputs]

    def reads_by_turns(self, start: int, stop: int) -> list[list[Read]]:
        """It is run once for each of these, and the last run gives the rows."""
        return [self.reads(start, stop)]

    def rows(self, strip: Tensor, low: int, high: int) -> Tensor:
        """Those rows of one of its strips."""
        pitch = self.shape[self.axis] // self.height if self.height > 1 else 0
        is_all = not pitch or strip.shape[self.axis] == (high - low) * pitch
        return strip if is_all else strip.narrow(self.axis, low * pitch, (high - low) * pitch)

    def joins(self) -> bool:
        """Whether `run` copies the strips of each read into one tensor."""
        return True

    def run(self, start: int, stop: int, pieces: list[list[Tensor]]) -> Tensor:
        """Those rows of it. Each of its reads comes as the strips that hold those rows."""
        sources = itertools.cycle(self.inputs)  # circular padding reads its one input thrice
        inputs = [each[0] if len(each) == 1 else torch.cat(each, n.axis) for each, n in zip(pieces, sources)]  # noqa: B905
        return self.compute(start, stop, *inputs)

    def compute(self, start: int, stop: int, *inputs: Tensor) -> Tensor:
        raise NotImplementedError

    def size(self, rows: int | None = None) -> int:
        """In bytes."""
        return math.prod(self.shape) // self.height * (rows or self.height) * self.dtype.itemsize

    def workspace(self, rows: int) -> int:
        """The bytes that it takes while it makes so many rows, besides its inputs and its result."""
        return 0

    def settle(self, value: Tensor, scale: float) -> None:
        """Become a `Value`, and so let go of all that this was made from."""
        self.__class__, self.__dict__ = Value, vars(Value(value, scale))

    def has_kernel(self) -> bool:
        """Whether our norm runs here. If not, this is the plain-torch path, which every make of card can run."""
        return self.options.backend != "naive" and GROUP_NORM.suits(_blank(self.dtype, self.device))

    def is_in_strips(self) -> bool:
        return bool(self.options.rung and self.options.rung.is_cut())

    def layout(self) -> torch.memory_format:
        """Of the strips that it allocates. Some devices compute channels-last slowly or wrongly."""
        return torch.channels_last if self.options.channels_last or self.has_kernel() else torch.contiguous_format

    def laid_out(self, x: Tensor) -> Tensor:
        return x.contiguous(memory_format=torch.channels_last) if self.options.channels_last and x.dim() == 4 else x


@functools.cache
def _blank(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(0, dtype=dtype, device=device)


class Value(Node):
    """A tensor that has been computed, and that only the graph holds."""

    def __init__(self, value: Tensor, scale: float = 1.0) -> None:
        self.value, self.scale, self.inputs = value, scale, []
        self.shape, self.dtype, self.device = tuple(value.shape), value.dtype, value.device
        self.height = self.shape[2] if len(self.shape) == 4 else 1


class Map(Node):
    """A call of torch that makes each pixel from the same pixel of its inputs."""

    def __init__(self, function: Callable[..., Tensor], inputs: Sequence[Node], shape: Sequence[int], **facts: Any):
        vars(self).update(facts, function=function)
        self.by_rows = self.by_rows and all(len(node.shape) in (0, 4) for node in inputs)
        super().__init__(inputs, shape, facts.get("dtype"))

    function: Callable[..., Tensor]
    name = ""
    """By which a pattern finds it."""
    factor = 1.0
    """Of a "gain"."""
    slope: float
    """Of a "leaky_relu"."""

    def compute(self, start: int, stop: int, *inputs: Tensor) -> Tensor:
        return self.function(*[x.to(self.dtype) if x.dim() else x for x in inputs])


def gain(source: Node, factor: float, dtype: torch.dtype | None = None) -> Map:
    return Map(lambda x: x * factor, [source], source.shape, name="gain", factor=factor, linear_in=(0,), dtype=dtype)


def side_by_side(parts: Sequence[Node]) -> Map:
    """The channels of several pictures."""
    shape = parts[0].shape[0], sum(part.shape[1] for part in parts), *parts[0].shape[2:]
    return Map(lambda *some: torch.cat(some, 1), parts, shape, name="cat", linear_in=range(len(parts)))


class View(Node):
    """The same values in another shape or order, or some of them."""

    by_rows, linear_in = False, (0,)
    order: tuple[int, ...] = ()
    """The axes, if it only permutes them."""
    index: Any = ...
    """What it takes of its input, if `is_indexed`. With neither this nor an `order`, it reshapes."""
    is_indexed = False

    def __init__(self, source: Node, shape: Sequence[int], **facts: Any) -> None:
        vars(self).update(facts)
        super().__init__([source], shape)

    def axis_from(self, source: Node) -> int | None:
        """Where its input's rows lie in it, if they are still whole and in order."""
        if self.order:
            return self.order.index(source.axis)
        if self.is_indexed:  # by slices alone, if it is `by_samples`
            return source.axis if self.by_samples and self.shape[source.axis] == source.shape[source.axis] else None
        before = math.prod(source.shape[: source.axis])
        axes = (i for i, size in enumerate(self.shape) if math.prod(self.shape[:i]) == before and size > 1)
        return next((axis for axis in axes if not self.shape[axis] % source.height), None)

    def compute(self, start: int, stop: int, *inputs: Tensor) -> Tensor:
        (x,), shape = inputs, [*self.shape]
        if self.order:
            y = x.permute(self.order)
        elif self.is_indexed:  # a strip that is parked must free its memory
            y = x[self.index].clone() if self.options.rung and self.options.rung.parks else x[self.index]
        else:
            if self.by_rows:
                shape[self.axis] = shape[self.axis] // self.height * (stop - start)
            y = x.reshape([-1, *shape[1:]] if self.by_samples else shape)
        if y.dim() == 4 and len(y) == 1:  # torch takes it for channels-last only if that unused stride is the largest
            return y.as_strided(y.shape, (max(map(operator.mul, y.shape, y.stride())), *y.stride()[1:]))
        return y


def ordered(targets: Iterable[Node], made: Collection[Node] = ()) -> list[Node]:
    """The targets and all that they are made from, each after its inputs. A deep model would overflow a recursion."""
    done: dict[Node, None] = {}
    stack = [node for node in targets if node not in made][::-1]
    while stack:
        for source in stack[-1].inputs:
            if source not in done and source not in made:
                stack.append(source)
                break
        else:
            done[stack.pop()] = None
    return list(done)


def readers_in(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    """`nodes` is `ordered`."""
    readers: dict[Node, list[Node]] = {}
    for node in nodes:
        readers[node] = []
        for source in node.inputs:
            readers[source].append(node)
    return readers
