"""Record norms, and the sums over channels and over pictures from which models spell their own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime import torch_compat
from ...runtime.operands import widened
from .. import meta
from ..nodes.graph import Node, RowMap, SampleMap
from ..nodes.moves import permuted, reshaped, with_size
from ..nodes.norms import GroupNorm, RmsNorm
from ..tape import Tape
from .common import (
    Function,
    are_usual,
    channels_first,
    handles,
    has_channels_at_the_end,
    meta_of,
    sides,
    tried_dtype,
    widened_dtype,
)


@handles("group_norm", begins=True)
def _group_norm(
    tape: Tape,
    _: Function,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *__: bool,
) -> Tensor:
    weight, bias, x = tape.real(weight), tape.real(bias), meta_of(input)
    if not are_usual(input, weight, bias) or torch.group_norm is not torch_compat.GROUP_NORM:
        return NotImplemented
    fits = x.dim() > 2 and {t.shape for t in (weight, bias) if t is not None} <= {x.shape[1:2]}
    if not (fits and num_groups > 0 and eps >= 0) or x.shape[1] % num_groups or x.numel() == num_groups * len(x):
        return NotImplemented
    node = GroupNorm(tape.node(input), num_groups, tape.hold(weight), tape.hold(bias), float(eps))
    tape.outcome.has_fp16_norm |= torch.float16 in (node.dtype, torch_compat.autocast_on(node.device))
    keeps_layout = node.device.type == "cpu" and meta.is_channels_last(x)
    return tape.new(node, meta.dense(x.shape, widened_dtype(input), keeps_layout))


@handles("normalize")
def _normalize(
    tape: Tape, _: Function, input: Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12, out: Tensor | None = None
) -> Tensor:
    """Record `functional.normalize` over the channels as a root-mean-square norm.

    Torch takes the larger of the norm and `eps`. With an `eps` so small, adding it is the same.
    """
    x = meta_of(input)
    if (p, dim) != (2, 1) or out is not None or x.dim() not in (4, 5) or not 0 < eps <= 1e-12:
        return NotImplemented
    node = RmsNorm(tape.node(input), eps**2 / x.shape[1], x.shape[1] ** -0.5)
    return tape.new(node, meta.elementwise(widened_dtype(input), x))


@handles("layer_norm")
def _layer_norm(
    tape: Tape,
    function: Function,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Record a layer norm, if it is over each pixel's channels and has both a weight and a bias."""
    x, source = meta_of(input), tape.node(input)
    if weight is None or bias is None or not (are_usual(input, weight, bias) and has_channels_at_the_end(source)):
        return NotImplemented
    if {tuple(normalized_shape), meta_of(weight).shape, meta_of(bias).shape} != {x.shape[-1:]}:
        return NotImplemented

    def normalise(x: Tensor, *affine: Tensor) -> Tensor:
        return function(x.movedim(1, -1), x.shape[1:2], *(each.flatten() for each in affine), eps).movedim(-1, 1)

    operands = (reshaped(tape.node(each), (*[1] * (x.dim() - 1), x.shape[-1])) for each in (weight, bias))
    node = channels_first(lambda *nodes: RowMap("layer_norm", normalise, nodes), source, *operands)
    return tape.new(node, meta.dense(x.shape, widened_dtype(input)))


@handles("mean sum")
def _reduce(tape: Tape, function: Function, input: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    """Record a sum or a mean over channels, over groups of them, or over a whole picture."""
    x, source = meta_of(input), tape.node(input)
    axes = sorted(range(x.dim())[axis] for axis in ([dim] if type(dim) is int else dim))
    shape = tuple(1 if i in axes else size for i, size in enumerate(x.shape) if keepdim or i not in axes)
    dtype = tried_dtype(input, function, 1)
    stored = torch.promote_types(source.dtype, dtype)
    if (x.dim(), axes) == (4, [2, 3]):
        node = _over_the_picture(source, function, stored)
    elif axes == [x.dim() - 1] and has_channels_at_the_end(source):
        node = channels_first(lambda picture: _over_channels(picture, function, 1, stored), source)
    elif axes == [1] and (x.dim() == 4 or (x.dim() == 5 and keepdim)):
        node = _over_channels(source, function, 1, stored)
    elif len(axes) == 1 and x.dim() > 4 and 0 < axes[0] < x.dim() - 2:  # that axis is merged into the channels
        first, channels, *rest = (axis for axis in range(x.dim()) if axis not in axes)
        merged = x.shape[first], x.shape[channels] * x.shape[axes[0]], *(x.shape[axis] for axis in rest)
        grouped = reshaped(permuted(source, (first, channels, *axes, *rest)), merged)
        node = _over_channels(grouped, function, x.shape[channels], stored)
    else:
        return NotImplemented
    return tape.new(reshaped(node, shape), meta.dense(shape, dtype))


@handles("adaptive_avg_pool2d")
def _pool(tape: Tape, _: Function, input: Tensor, output_size: Any) -> Tensor:
    x = meta_of(input)
    if (x.dim(), sides(output_size)) != (4, (1, 1)):
        return NotImplemented
    node = _over_the_picture(source := tape.node(input), torch.mean, source.dtype)
    return tape.new(node, meta.dense(node.shape, x.dtype, meta.is_channels_last(x)))


def _over_channels(source: Node, reduce: Callable[..., Tensor], groups: int, dtype: torch.dtype) -> Node:
    """Reduce each of so many runs of channels to one channel. The result keeps the layout of the input."""

    def function(x: Tensor) -> Tensor:
        if x.stride(1) != 1:
            return reduce(x.unflatten(1, (groups, -1)), 2)
        return reduce(x.movedim(1, -1).unflatten(-1, (groups, -1)), -1).movedim(-1, 1)

    name = f"{reduce.__name__} of {'channels' if groups == 1 else 'groups'}"
    return RowMap(name, function, [source], with_size(source.shape, 1, groups), dtype=dtype, linear_in=(0,))


def _over_the_picture(source: Node, reduce: Callable[..., Tensor], dtype: torch.dtype) -> Node:
    """Return a node that reduces each channel over the whole picture.

    Each row is reduced as its strip is made. Only those few numbers then wait for the last row.
    """
    by_rows = RowMap(
        "mean of columns",
        lambda x: reduce(x, 3, keepdim=True),
        [source],
        with_size(source.shape, 3, 1),
        dtype=widened(dtype),
        linear_in=(0,),
    )
    shape = *source.shape[:2], 1, 1
    return SampleMap(
        "mean of rows", lambda x: reduce(x, 2, keepdim=True), [by_rows], shape, dtype=dtype, linear_in=(0,)
    )
