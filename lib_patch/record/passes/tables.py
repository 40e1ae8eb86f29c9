"""Work out what a chain of reshapes, permutations and slices does to the pictures of a tensor.

A model may spell depth-to-space, or a shift of frames, in any number of ways. So the chain is run on a *table*: a small
array that has, for each value of one block of pixels, a number that says where the value came from. Every block is
treated alike, so one block tells all. A video repeats the same chains, and each is worked out once.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..nodes.moves import Indices, axis_at, with_size
from ..nodes.sizes import Arrangement

Table = NDArray[np.int64]


class Step(NamedTuple):
    """One move of a chain, in a form that can be hashed."""

    shape: tuple[int, ...]
    """The shape that the move gives. With no `order` and no `indices`, the move is a reshape."""
    order: tuple[int, ...] | None = None
    along: int = 0
    indices: Indices | None = None


class Recipe(NamedTuple):
    """How to make one picture of the chain's result."""

    sources: tuple[int, ...]
    """The pictures to put side by side, by their places among those of the chain's input."""
    channels: range | Arrangement
    """What to take of them."""


class _BlockTooSmall(Exception):
    """Its arguments are 0 for the height or 1 for the width, and the factor by which that side must grow."""


@functools.lru_cache(512)
def recipes(shape: tuple[int, ...], steps: tuple[Step, ...]) -> list[Recipe] | None:
    """Return a recipe for each picture of the result, or None if the chain does not keep pixels in their blocks.

    A tensor's pictures lie along its first axis, and along any between its channels and its last two.
    """
    block = [1, 1]
    while True:
        try:
            table = _followed(shape, steps, block)
            break
        except _BlockTooSmall as error:
            block[error.args[0]] *= error.args[1]
    if table is None:
        return None
    blocks = np.moveaxis(table, 1, -1).reshape(-1, *table.shape[-2:], table.shape[1])
    return [_recipe(each, shape[1], (block[0], block[1])) for each in blocks]


def _followed(shape: tuple[int, ...], steps: tuple[Step, ...], block: list[int]) -> Table | None:
    """Return the table after the steps. An entry counts pictures, then a block's rows and columns, then channels."""
    samples, channels, *frames, height, width = shape
    entries = np.arange(samples * channels * math.prod(frames) * math.prod(block), dtype=np.int64)
    table = np.moveaxis(entries.reshape(samples, *frames, *block, channels), -1, 1)
    # The table leaves out the axes that count blocks. Each is the outer part of one axis of the tensor.
    axes, counts = [len(shape) - 2, len(shape) - 1], (height // block[0], width // block[1])
    for step in steps:
        if step.order is not None:
            table, axes = table.transpose(step.order), [step.order.index(axis) for axis in axes]
        elif step.indices is not None:
            if step.along in axes:
                return None
            table = table.take(step.indices, step.along)
        else:
            found = [_after_reshape(shape, step.shape, axes[side], counts[side], side) for side in (0, 1)]
            if len(axes := [axis for axis in dict.fromkeys(found) if axis is not None]) < 2:
                return None
            small = step.shape
            for axis, count in zip(axes, counts, strict=True):
                small = with_size(small, axis, small[axis] // count)
            table = table.reshape(small)
        shape = step.shape
    return table if len(shape) >= 4 and axes == [len(shape) - 2, len(shape) - 1] else None


def _after_reshape(before: tuple[int, ...], after: tuple[int, ...], axis: int, count: int, side: int) -> int | None:
    """Return the axis whose outer part counts the blocks after a reshape, or None if they are mixed with another."""
    outside = math.prod(before[:axis])
    if count == 1:  # any axis at that place would do, so take the one that leaves the pixels last
        places = [i for i in range(len(after)) if math.prod(after[:i]) == outside]
        return max((i for i in places if i <= len(after) - 2 + side), default=None)
    if (found := axis_at(after, outside, count)) is not None:
        return found
    sizes = [size for i, size in enumerate(after) if math.prod(after[:i]) == outside and size > 1]
    if sizes and not count % sizes[0] and (factor := count // sizes[0]) <= 8:
        raise _BlockTooSmall(side, factor)
    return None


def _recipe(block: Table, channels: int, down: tuple[int, int]) -> Recipe:
    """Work out how to make one picture of the result from its source pictures.

    `block` is the table of one picture, by row, column and channel.
    """
    pictures, inside = np.divmod(block, channels * math.prod(down))
    sources, (pixel, channel) = np.unique(pictures), np.divmod(inside, channels)
    indices = (pixel * len(sources) + np.searchsorted(sources, pictures)) * channels + channel
    first = int(indices.flat[0])
    steps = tuple(int(indices.take(min(n - 1, 1), axis).flat[0]) - first for axis, n in enumerate(indices.shape))
    is_even = min(steps) >= 0 and np.array_equal(indices, first + np.tensordot(steps, np.indices(indices.shape), 1))
    up, count = (block.shape[0], block.shape[1]), block.shape[2]
    if down == up == (1, 1) and is_even and (steps[2] == 1 or count == 1):
        return Recipe(tuple(sources.tolist()), range(first, first + count))
    arrangement = Arrangement(down, up, tuple(indices.ravel().tolist()), steps if is_even else None)
    return Recipe(tuple(sources.tolist()), arrangement)
