"""The nodes that change a picture's size without weights: padding, enlarging, and trading channels for pixels."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime import layout, torch_compat
from .graph import Node, Read, on_frames
from .moves import index_on


class Pad(Node):
    is_cheap, linear_in = True, (0,)

    def __init__(self, source: Node, sizes: Sequence[int], mode: str) -> None:
        """`sizes` are left, right, top and bottom."""
        self.sizes, self.mode, self.scale = tuple(sizes), mode, source.scale
        *others, height, width = source.shape
        super().__init__([source], (*others, height + sum(sizes[2:]), width + sum(sizes[:2])))

    def awaited(self) -> list[Node]:
        is_barrier = not self.by_rows or (self.mode == "circular" and any(self.sizes[2:]))  # its first row is the last
        return self.inputs if is_barrier else []

    def _window(self, start: int, stop: int) -> tuple[int, int, int, int]:
        """Return the input's rows, which are never none, and how many rows to add above and below them."""
        (top, bottom), height = self.sizes[2:], self.inputs[0].height
        above, below = top * (start < top), bottom * (stop - top > height)
        low, high = min(max(start - top, 0), height - 1), max(min(stop - top, height), 1)
        if self.mode == "reflect":
            low, high = min(low, height - below - 1), max(high, above + 1)
        return low, high, above, below

    def reads(self, start: int, stop: int) -> list[Read]:
        if not self.by_rows:
            return super().reads(start, stop)
        (low, high, above, below), (source,) = self._window(start, stop), self.inputs
        if self.mode != "circular" or high - low == source.height:
            return [(source, low, high)]
        spans = (source.height - above, source.height), (low, high), (0, below)
        return [(source, *span) for span in spans if span[0] < span[1]]

    def workspace(self, rows: int) -> int:
        """A strip at the edge is first joined with the rows from the opposite edge."""
        return self.size(rows) * (self.mode == "circular" and rows < self.height)

    def compute(self, start: int, stop: int, *inputs: Tensor) -> Tensor:
        if not self.by_rows:
            return on_frames(lambda x: self._padded(x, self.sizes), inputs[0])
        low, _, above, below = self._window(start, stop)
        if len(inputs) > 1:
            y = self._padded(torch.cat(inputs, 2), (*self.sizes[:2], 0, 0))
        else:
            y = self._padded(inputs[0], (*self.sizes[:2], above, below))
        return cropped(y, low + self.sizes[2] - above, start, stop)

    def _padded(self, x: Tensor, sizes: tuple[int, ...]) -> Tensor:
        if self.mode == "circular":
            return layout.wrap_around(x, sizes)
        if self.mode == "constant" or x.is_cpu or not self.options.channels_last:
            return torch_compat.PAD(x, sizes, self.mode)
        # On a card, mirroring gives a contiguous result. That is channels-last if the channels are taken for a depth.
        return torch_compat.PAD(x.permute(0, 2, 3, 1)[:, None], (0, 0, *sizes), self.mode)[:, 0].permute(0, 3, 1, 2)


class Enlarge(Node):
    """Repeats each pixel, by a factor for the rows and one for the columns."""

    is_cheap, linear_in = True, (0,)

    def __init__(self, source: Node, factors: Sequence[int]) -> None:
        self.factors = tuple(factors)
        *others, height, width = source.shape
        super().__init__([source], (*others, height * factors[0], width * factors[1]))

    def reads(self, start: int, stop: int) -> list[Read]:
        return [(self.inputs[0], start // self.factors[0], (stop - 1) // self.factors[0] + 1)]

    def compute(self, start: int, stop: int, *inputs: Tensor) -> Tensor:
        y = on_frames(lambda x: enlarged(x, self.factors), inputs[0])
        return cropped(y, start - start % self.factors[0], start, stop) if self.by_rows else y


class Arrangement(NamedTuple):
    """How a `Shuffle` makes blocks of pixels from blocks of its input. A block's values lie by row, column, channel."""

    down: tuple[int, int]
    """The height and the width of a block of the input."""
    up: tuple[int, int]
    """The height and the width of a block of the result."""
    indices: tuple[int, ...]
    """For each value in a block of the result, its place in the block of the input."""
    steps: tuple[int, ...] | None
    """How far that place moves with each row, column and channel, if it moves evenly. A view then does the work."""


class Shuffle(Node):
    """Moves values between channels and neighbouring pixels: depth-to-space, its inverse, or a choice of channels."""

    is_cheap, linear_in = True, (0,)

    def __init__(self, source: Node, arrangement: Arrangement) -> None:
        self.arrangement, self.scale = arrangement, source.scale
        down, up, indices, _ = arrangement
        sides = (side // before * after for side, before, after in zip(source.shape[2:], down, up, strict=True))
        super().__init__([source], (source.shape[0], len(indices) // math.prod(up), *sides))

    def reads(self, start: int, stop: int) -> list[Read]:
        before, after = self.arrangement.down[0], self.arrangement.up[0]
        return [(self.inputs[0], start // after * before, ((stop - 1) // after + 1) * before)]

    def workspace(self, rows: int) -> int:
        ((source, low, high),), is_channels_last = self.reads(0, rows), self.layout() is torch.channels_last
        return source.size(high - low) * (self.arrangement.down != (1, 1)) + self.size(rows) * (not is_channels_last)

    def compute(self, start: int, stop: int, *inputs: Tensor) -> Tensor:
        down, up, indices, steps = self.arrangement
        pixels = inputs[0].permute(0, 2, 3, 1)
        blocks = pixels.unflatten(2, (-1, down[1])).unflatten(1, (-1, down[0])).transpose(2, 3).flatten(3)
        samples, rows, columns, _ = blocks.shape
        if steps is None:
            index = index_on(self.device, indices).view(up[0], 1, -1).expand(samples, rows, -1, columns, -1)
            y = blocks[:, :, None].expand(-1, -1, up[0], -1, -1).gather(4, index)
        else:
            (*strides, across, pitch), (by_row, by_column, by_channel) = blocks.stride(), steps
            shape = samples, rows, up[0], columns, up[1], self.shape[1]
            strides += [by_row * pitch, across, by_column * pitch, by_channel * pitch]
            y = blocks.as_strided(shape, strides, int(blocks.storage_offset()) + indices[0] * pitch)
        y = y.reshape(samples, rows * up[0], columns * up[1], -1).permute(0, 3, 1, 2)
        return cropped(y.contiguous(memory_format=self.layout()), start - start % up[0], start, stop)


def enlarged(x: Tensor, factors: Sequence[int]) -> Tensor:
    return torch_compat.NEAREST(x, [side * factor for side, factor in zip(x.shape[2:], factors, strict=True)])


def cropped(y: Tensor, first: int, start: int, stop: int) -> Tensor:
    """Return rows `start` to `stop` of a picture, from a strip that begins at the picture's row `first`."""
    return y if y.shape[2] == stop - start else y[:, :, start - first : stop - first]
