"""The graph: what a node is, and the nodes that only move or combine values. A node is never written to."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Read = tuple["Node", int, int]
"""A node, and the rows of it that are wanted."""


class Options(NamedTuple):
    backend: str = "auto"
    """Or "naive", which leaves out our kernels."""
    low_memory: bool | None = None
    """Whether to compute in strips. None does so when memory is short."""
    channels_last: bool = False
    """The caller has made the weights channels-last, so their layout is not the one that stock would have."""
    wide_attention: bool = False
    """Compute fp16 attention's queries and keys in float32."""
    packers: Mapping[int, object] = {}
    """The layer that may keep a packed copy of a weight, by the weight's `id`."""
    name: str = "the model"
    """For messages."""


class Node:
    """A tensor that is yet to be computed. A node with four axes is a picture, and its rows are the third axis."""

    by_rows = True
    """Whether it can make some of its rows alone. If not, it is computed at once."""
    is_barrier = False
    """It needs all of its input before it can make one row."""
    is_cheap = False
    """Making a row twice costs less than keeping it."""
    by_samples = True
    """Whether each sample of the batch comes from the same sample of the inputs."""
    linear_in: Sequence[int] = ()
    """If these inputs are all multiplied by one positive number, so is the result."""
    scale = 1.0
    """The stored values are the true ones times this."""
    options = Options()

    def __init__(self, inputs: Sequence["Node"], shape: Sequence[int], dtype: torch.dtype | None = None) -> None:
        self.inputs, self.shape = list(inputs), tuple(shape)
        self.device: torch.device = inputs[0].device
        self.dtype: torch.dtype = dtype or inputs[0].dtype
        """What it is stored in. The model may see another."""
        self.height: int = self.shape[2] if len(self.shape) == 4 else 1
        if len(self.shape) != 4 or not self.by_rows:
            self.by_rows, self.is_barrier = False, True

    def reads(self, start: int, stop: int) -> list[Read]:
        """What those rows of it are made from. An input of one row is broadcast."""
        return [(n, start, stop) if self.by_rows and n.height > 1 else (n, 0, n.height) for n in self.inputs]

    def run(self, start: int, stop: int, pieces: list[list[Tensor]]) -> Tensor:
        """Those rows of it. Each of its reads comes as the strips that hold those rows."""
        return self.compute(start, stop, *[each[0] if len(each) == 1 else torch.cat(each, 2) for each in pieces])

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

    def laid_out(self, x: Tensor) -> Tensor:
        return x.contiguous(memory_format=torch.channels_last) if self.options.channels_last and x.dim() == 4 else x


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

    def compute(self, start: int, stop: int, *inputs: Tensor) -> Tensor:
        return self.function(*[x.to(self.dtype) if x.dim() else x for x in inputs])


def gain(source: Node, factor: float, dtype: torch.dtype | None = None) -> Map:
    return Map(lambda x: x * factor, [source], source.shape, name="gain", factor=factor, linear_in=(0,), dtype=dtype)


class View(Node):
    """The same values in another shape or order, or some of them."""

    by_rows, linear_in = False, (0,)
    order: tuple[int, ...] = ()
    """The axes, if it only permutes them."""
    function: Callable[[Tensor], Tensor]

    def __init__(self, source: Node, shape: Sequence[int], **facts: Any) -> None:
        vars(self).update(facts)
        super().__init__([source], shape)

    def compute(self, start: int, stop: int, *inputs: Tensor) -> Tensor:
        y = self.function(inputs[0])
        if y.dim() == 4 and len(y) == 1:  # torch takes it for channels-last only if that unused stride is the largest
            return y.as_strided(y.shape, (max(map(operator.mul, y.shape, y.stride())), *y.stride()[1:]))
        return y


def ordered(targets: Iterable[Node]) -> list[Node]:
    """The targets and all that they are made from, each after its inputs. A deep model would overflow a recursion."""
    done: dict[Node, None] = {}
    stack = list(targets)[::-1]
    while stack:
        for source in stack[-1].inputs:
            if source not in done:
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
