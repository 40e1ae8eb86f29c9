"""Record the calls that make a larger or a smaller tensor of the same values: padding, enlarging and repeating."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...runtime import torch_compat
from .. import meta
from ..errors import CannotWrap
from ..lazy import handle_of, own_handle
from ..nodes.graph import Node, zeros
from ..nodes.moves import joined, permuted, reshaped, taken, with_size
from ..nodes.sizes import Enlarge, Pad
from ..tape import Tape
from .common import NUMBERS, Function, are_usual, handles, meta_of, sides, tried_dtype

_SPARE = {"constant": None, "replicate": None, "reflect": 1, "circular": 0}
"""For each mode of padding, how much longer than the padding an axis must be, if there is a limit."""


@handles("pad")
def _pad(
    tape: Tape, _: Function, input: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None
) -> Tensor:
    x, spare = meta_of(input), _SPARE[mode]
    most = 2 * (x.dim() - 2)
    if x.dim() not in (4, 5) or value or len(pad) not in (range(2, most + 1, 2) if mode == "constant" else (most,)):
        return NotImplemented
    amounts = sides([*pad, 0, 0, 0, 0][:most], most)
    pairs = {x.dim() - 1 - i: amounts[2 * i : 2 * i + 2] for i in range(most // 2)}
    if min(amounts) < 0 and (
        max(amounts) > 0 or mode != "constant" or any(x.shape[a] <= -sum(p) for a, p in pairs.items())
    ):
        return NotImplemented
    if spare is not None and any(max(pair) + spare > x.shape[axis] for axis, pair in pairs.items()):
        return NotImplemented
    if tape.options.wraps and amounts[::2] != amounts[1::2]:
        raise CannotWrap
    node = tape.node(input)
    if mode == "constant" and max(amounts) <= 0:  # this is a copy of a crop
        for axis, (before, after) in pairs.items():
            node = taken(node, axis, range(-before, x.shape[axis] + after))
        return tape.new(node, meta.cast(x.as_strided(node.shape, x.stride()), x.dtype))
    if mode == "constant":  # a convolution can take in the padding that comes last
        node = _around_pictures(tape, _around_frames(node, amounts[4:], mode), amounts[:4], mode)
    else:  # a frame that is repeated is padded once
        node = _around_frames(_around_pictures(tape, node, amounts[:4], mode), amounts[4:], mode)
    is_mirrored = mode in ("reflect", "replicate")
    keeps_layout = mode == "constant" or (is_mirrored and node.device.type == "cpu")
    dtype = tried_dtype(input, torch_compat.PAD, (1,) * most, mode, axes=x.dim()) if is_mirrored else x.dtype
    return tape.new(node, meta.dense(node.shape, dtype, keeps_layout and meta.is_channels_last(x)))


def _around_pictures(tape: Tape, node: Node, amounts: tuple[int, ...], mode: str) -> Node:
    return Pad(node, amounts, "circular" if tape.options.wraps else mode) if any(amounts) else node


def _around_frames(node: Node, amounts: tuple[int, ...], mode: str) -> Node:
    if not any(amounts):
        return node
    if mode == "constant":
        before, after = ([zeros(with_size(node.shape, 2, n), node.dtype, node.device)] * bool(n) for n in amounts)
        return joined([*before, node, *after], 2)
    frames = torch.arange(node.shape[2], dtype=torch.float32, device="cpu")[None]
    return taken(node, 2, tuple(torch_compat.PAD(frames[None], amounts, mode).int().flatten().tolist()))


@handles("interpolate")
def _interpolate(
    tape: Tape,
    _: Function,
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    **others: Any,
) -> Tensor:
    """Record a nearest-neighbour enlargement.

    Only those factors are recorded for which no rounding moves torch's choice of the nearest pixel.
    """
    x = meta_of(input)
    if x.dim() not in (4, 5) or mode not in ("nearest", "nearest-exact") or (size is None) == (scale_factor is None):
        return NotImplemented
    if size is None:
        factors = [scale_factor] * (x.dim() - 2) if type(scale_factor) in NUMBERS else list(scale_factor)
    else:
        factors = [wanted / side for wanted, side in zip(sides(size, x.dim() - 2), x.shape[2:], strict=True)]
    if any(others.values()) or len(factors) != x.dim() - 2 or not all(factor in (1, 2, 3, 4, 8) for factor in factors):
        return NotImplemented
    *in_time, rows, columns = map(int, factors)
    node = tape.node(input) if rows == columns == 1 else Enlarge(tape.node(input), (rows, columns))
    node = _interleaved(node, 2, *in_time) if in_time else node
    dtype = tried_dtype(input, functional.interpolate, 2, axes=x.dim())
    return tape.new(node, meta.dense(node.shape, dtype, meta.is_channels_last(x)))


@handles("pixel_shuffle pixel_unshuffle")
def _shuffle(tape: Tape, function: Function, input: Tensor, *args: int, **kwargs: int) -> Tensor:
    (side,), x, node = (*args, *kwargs.values()), meta_of(input), tape.node(input)
    *batch, channels, height, width = x.shape
    if "unshuffle" in function.__name__:
        apart, order = (channels, height // side, side, width // side, side), (0, 2, 4, 1, 3)
        shape = *batch, channels * side**2, height // side, width // side
    else:
        apart, order = (channels // side**2, side, side, height, width), (0, 3, 1, 4, 2)
        shape = *batch, channels // side**2, height * side, width * side
    if side < 1 or not batch or torch.Size(shape).numel() != x.numel():
        return NotImplemented
    node = permuted(reshaped(node, (*batch, *apart)), (*range(len(batch)), *(len(batch) + axis for axis in order)))
    keeps_layout = node.device.type == "cpu" and x.dim() == 4 and meta.is_channels_last(x)
    return tape.new(reshaped(node, shape), meta.dense(shape, x.dtype, keeps_layout))


@handles("repeat tile")
def _repeat(tape: Tape, function: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    x, given = meta_of(input), (*args, *kwargs.values())
    times = tuple(given[0]) if isinstance(given[0], Sequence) else given
    times = sides((1,) * (x.dim() - len(times)) * (function.__name__ == "tile") + times, x.dim())
    if x.dim() < 4 or times[-2:] != (1, 1) or min(times) < 0 or (len(given) < x.dim() and type(given[0]) is int):
        return NotImplemented
    if 0 in times:
        return own_handle(input).blank().new_empty([size * count for size, count in zip(x.shape, times, strict=True)])
    node = tape.node(input)
    for axis, count in enumerate(times):
        node = node if count == 1 else taken(node, axis, tuple(range(x.shape[axis])) * count)
    return tape.new(node, meta.dense(node.shape, x.dtype))


@handles("repeat_interleave", begins=True)
def _repeat_interleave(tape: Tape, _: Function, input: Tensor, repeats: int, dim: int) -> Tensor:
    """Record the repeating of samples, channels or frames.

    This also begins a record, since some decoders widen all of a video's latents first.
    """
    axis = range(meta_of(input).dim())[dim]
    if not (are_usual(input) and type(repeats) is int and repeats > 0 and axis + 2 < meta_of(input).dim() >= 4):
        return NotImplemented
    node = _interleaved(tape.node(input), axis, repeats)
    return tape.new(node, meta.dense(node.shape, meta_of(input).dtype))


def _interleaved(node: Node, axis: int, times: int) -> Node:
    return taken(node, axis, tuple(np.arange(node.shape[axis]).repeat(times).tolist()))


@handles("cat concat concatenate stack")
def _join(tape: Tape, function: Function, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    is_stack, metas = function.__name__ == "stack", [*map(meta_of, tensors)]
    axes, filled = metas[0].dim() + is_stack, [x for x in tensors if meta_of(x).numel()]
    axis = range(axes)[dim]
    forms = {(x.dtype, x.shape if is_stack else with_size(x.shape, axis, 0)) for x in metas}
    if metas[0].dim() < 4 or axis >= axes - 2 or len(forms) > 1 or not are_usual(*filled):
        return NotImplemented
    parts = [_part(tape, x) for x in filled]
    if is_stack:  # the new axis is first made after the channels, where a video has its frames
        node = joined([reshaped(n, (*n.shape[:2], 1, *n.shape[2:])) for n in parts], 2)
        others = [other for other in range(axes) if other != 2]
        node = permuted(node, (*others[:axis], 2, *others[axis:]))
        metas = [x.unsqueeze(axis) for x in metas]
    else:
        node = joined(parts, axis)
    return tape.new(node, meta.dense(node.shape, metas[0].dtype, all(map(meta.is_channels_last, metas))))


def _part(tape: Tape, x: Tensor) -> Node:
    """Return the node for one part of a concatenation. A real video of zeros becomes a node with no memory.

    The frames of zeros with which a model pads a video would add up to gigabytes, and need not be multiplied.
    """
    return tape.node(x) if handle_of(x) or x.dim() != 5 or x.any() else zeros(x.shape, x.dtype, x.device)
