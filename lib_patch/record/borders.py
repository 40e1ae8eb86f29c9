"""The nodes that change a picture's size without weights: padding, cropping, enlarging and shuffling."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime import layout, torch_compat
from .graph import Node, Read, View


class Pad(Node):
    is_cheap, linear_in = True, (0,)

    def __init__(self, source: Node, sizes: Sequence[int], mode: str) -> None:
        """`sizes` are left, right, top and bottom."""
        self.sizes, self.mode = tuple(sizes), mode
        samples, channels, height, width = source.shape
        super().__init__([source], (samples, channels, height + sum(sizes[2:]), width + sum(sizes[:2])))

    def awaited(self) -> list[Node]:
        return self.inputs if self.mode == "circular" and any(self.sizes[2:]) else []  # the first row is the last

    def _window(self, start: int, stop: int) -> tuple[int, int, int, int]:
        """The input's rows, which are never none, and how many rows to add above and below them."""
        (top, bottom), height = self.sizes[2:], self.inputs[0].height
        above, below = top * (start < top), bottom * (stop - top > height)
        low, high = min(max(start - top, 0), height - 1), max(min(stop - top, height), 1)
        if self.mode == "reflect":
            low, high = min(low, height - below - 1), max(high, above + 1)
        return low, high, above, below

    def reads(self, start: int, stop: int) -> list[Read]:
        (low, high, above, below), (source,) = self._window(start, stop), self.inputs
        if self.mode != "circular" or high - low == source.height:
            return [(source, low, high)]
        spans = (source.height - above, source.height), (low, high), (0, below)
        return [(source, *span) for span in spans if span[0] < span[1]]

    def compute(self, start: int, stop: int, *inputs: Tensor) -> Tensor:
        low, _, above, below = self._window(start, stop)
        if len(inputs) > 1:
            y = layout.wrap_around(torch.cat(inputs, 2), (*self.sizes[:2], 0, 0))
        elif self.mode == "circular":
            y = layout.wrap_around(inputs[0], (*self.sizes[:2], above, below))
        else:
            y = torch_compat.PAD(inputs[0], (*self.sizes[:2], above, below), self.mode)
        return cropped(y, low + self.sizes[2] - above, start, stop)


class Enlarge(Node):
    """Repeats each pixel."""

    is_cheap, linear_in = True, (0,)

    def __init__(self, source: Node, factors: Sequence[int]) -> None:
        self.factors = tuple(factors)
        samples, channels, height, width = source.shape
        super().__init__([source], (samples, channels, height * factors[0], width * factors[1]))

    def reads(self, start: int, stop: int) -> list[Read]:
        return [(self.inputs[0], start // self.factors[0], (stop - 1) // self.factors[0] + 1)]

    def compute(self, start: int, stop: int, *inputs: Tensor) -> Tensor:
        return cropped(enlarged(inputs[0], self.factors), start - start % self.factors[0], start, stop)


class Shuffle(Node):
    """Moves channels into squares of pixels with that `side`, or with `down`, back."""

    is_cheap, linear_in = True, (0,)

    def __init__(self, source: Node, shape: Sequence[int], side: int, down: bool) -> None:
        super().__init__([source], shape)
        self.side, self.down = side, down

    def reads(self, start: int, stop: int) -> list[Read]:
        side, (source,) = self.side, self.inputs
        return [(source, start * side, stop * side) if self.down else (source, start // side, (stop - 1) // side + 1)]

    def compute(self, start: int, stop: int, *inputs: Tensor) -> Tensor:
        if self.down:
            return torch.pixel_unshuffle(inputs[0], self.side)
        return cropped(torch.pixel_shuffle(inputs[0], self.side), start - start % self.side, start, stop)


class Crop(Node):
    is_cheap, linear_in = True, (0,)
    corner: tuple[int, ...]

    @staticmethod
    def of(view: View) -> "Crop | None":
        """If the view is a box in a picture, with all its samples."""
        whole = torch.empty(view.inputs[0].shape, device="meta")
        if not view.is_indexed or whole.dim() != 4 or (box := whole[view.index]).stride() != whole.stride():
            return None
        crop = Crop(view.inputs, view.shape)
        crop.corner = tuple(int(box.storage_offset()) // step % side for step, side in zip(whole.stride(), whole.shape))  # noqa: B905
        return crop if len(box) == len(whole) else None

    def reads(self, start: int, stop: int) -> list[Read]:
        return [(self.inputs[0], start + self.corner[2], stop + self.corner[2])]

    def compute(self, start: int, stop: int, *inputs: Tensor) -> Tensor:
        return inputs[0].narrow(1, self.corner[1], self.shape[1]).narrow(3, self.corner[3], self.shape[3])


def enlarged(x: Tensor, factors: Sequence[int]) -> Tensor:
    return torch_compat.NEAREST(x, [side * factor for side, factor in zip(x.shape[2:], factors, strict=True)])


def cropped(y: Tensor, first: int, start: int, stop: int) -> Tensor:
    """Rows `start` to `stop` of a picture, from a strip that begins at its row `first`."""
    return y if y.shape[2] == stop - start else y[:, :, start - first : stop - first]
