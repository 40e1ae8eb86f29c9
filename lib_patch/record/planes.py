"""A video as a table that says which channel of which picture each of its planes is.

To cut, join or reorder frames then only changes the table, so a model's cache of frames is followed for nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .graph import Node, Read, View

_PITCH = 1 << 24
ZEROS = -1


class Planes(Node):
    """Its inputs are single pictures. With five axes, its rows are its frames."""

    by_rows = by_samples = False

    def __init__(self, pictures: Sequence[Node], table: Any) -> None:
        """`table` has all axes but the last two. An entry is a picture's place times `_PITCH` plus a channel."""
        places = _places(table) or [0]
        self.table = np.where(table < 0, ZEROS, np.searchsorted(places, table // _PITCH) * _PITCH + table % _PITCH)
        super().__init__([pictures[place] for place in places], (*table.shape, *pictures[0].shape[2:]))
        self.height = self.shape[2] if len(self.shape) == 5 else self.height

    def viewed(self, shape: Sequence[int], **facts: Any) -> Node:
        table = _viewed(self.table, self.shape, View(self, shape, **facts))
        return super().viewed(shape, **facts) if table is None else Planes(self.inputs, table).simplest()

    def simplest(self) -> Node:
        """One picture, or some of its channels, is no video."""
        first, source = int(self.table.flat[0]), self.inputs[0]
        if first < 0 or not np.array_equal(self.table, first + np.arange(self.table.size)[None]):
            return self
        index = slice(None), slice(first, first + self.shape[1])
        return source if source.shape == self.shape else View(source, self.shape, is_indexed=True, index=index)

    def pictures(self) -> list[Node]:
        """Each frame of each sample. It has four or five axes."""
        table = self.table if self.table.ndim == 2 else self.table.swapaxes(1, 2).reshape(-1, self.shape[1])
        return [Planes(self.inputs, row[None]).simplest() for row in table]

    def _part(self, start: int, stop: int) -> Any:
        return self.table[:, :, start:stop] if self.table.ndim == 3 else self.table

    def reads(self, start: int, stop: int) -> list[Read]:
        return [(self.inputs[place], 0, self.inputs[place].height) for place in _places(self._part(start, stop))]

    def workspace(self, rows: int) -> int:
        return self.size(rows)

    def run(self, start: int, stop: int, pieces: list[list[Tensor]]) -> Tensor:
        table = self._part(start, stop)
        y = torch.zeros((table.size, *self.shape[-2:]), dtype=self.dtype, device=self.device)
        for place, strips in zip(_places(table), pieces, strict=True):
            planes = np.flatnonzero(table // _PITCH == place)
            picture = strips[0] if len(strips) == 1 else torch.cat(strips, self.inputs[place].axis)
            y[planes.tolist()] = picture[0, (table.flat[planes] % _PITCH).tolist()].to(self.dtype)
        return y.view(*table.shape, *self.shape[-2:])


def _places(table: Any) -> list[int]:
    return np.unique(table[table >= 0] // _PITCH).tolist()


def _viewed(table: Any, shape: tuple[int, ...], view: View) -> Any:
    """None if the view does not leave each plane as it is."""
    if len(view.shape) < 4 or view.shape[-2:] != shape[-2:]:
        return None
    if view.order:
        return table.transpose(view.order[:-2]) if view.order[-2:] == (table.ndim, table.ndim + 1) else None
    if not view.is_indexed:
        return table.reshape(view.shape[:-2])
    taken = np.broadcast_to(table[..., None, None], shape)[view.index]
    return None if any(taken.strides[-2:]) else taken[..., 0, 0]


def video(pictures: Sequence[Node | None], samples: int | None, like: Node | None = None) -> Planes:
    """The frames of so many samples, one after the other; or with None, a batch. A frame that is None is zeros."""
    like = like or next(filter(None, pictures))
    channels = np.arange(like.shape[1])
    table = np.stack([i * _PITCH + channels if each else 0 * channels + ZEROS for i, each in enumerate(pictures)])
    table = table.reshape(samples, -1, len(channels)).swapaxes(1, 2) if samples else table
    return Planes([each or like for each in pictures], table)


def of(node: Node) -> Planes:
    """The same values. The node has four axes or more."""
    if type(node) is Planes:
        return node
    if type(node) is View and len((source := node.inputs[0]).shape) >= 4 and source.shape[-2:] == node.shape[-2:]:
        inner = of(source)
        if (table := _viewed(inner.table, source.shape, node)) is not None:
            return Planes(inner.inputs, table)
    if node.shape[:-3] == (1,):
        return video([node], None)
    shape = 1, *node.shape[-3:]
    inner = video([View(node, shape, is_indexed=True, index=(*i, None)) for i in np.ndindex(node.shape[:-3])], None)
    return Planes(inner.inputs, inner.table.reshape(node.shape[:-2]))


def joined(join: Callable[[list[Any]], Any], parts: Sequence[Planes]) -> Planes:
    """`join` makes one table of theirs."""
    pictures: list[Node] = []
    tables = []
    for part in parts:
        tables.append(np.where(part.table < 0, ZEROS, part.table + len(pictures) * _PITCH))
        pictures += part.inputs
    return Planes(pictures, join(tables))


def is_blank(picture: Node) -> bool:
    return type(picture) is Planes and not _places(picture.table)
