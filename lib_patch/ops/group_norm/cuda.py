"""Launch the CUDA group norm, on a whole tensor or on the parts of one sample."""

import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...runtime import operands
from ...runtime.cuda.kernels import Kernels
from ...runtime.operands import address
from .cuda_tiles import PROGRAM, RECORD_BYTES, Tiling, cut
from .parts import Normalise

KERNELS = Kernels(PROGRAM)
prepare = KERNELS.prepare
MOST_MOMENTS = 2**22
_POINTERS = struct.Struct("8P")  # with which a Job begins


def plan(x: Tensor, *arguments: Any) -> Callable[..., Tensor]:
    *small, num_groups, eps, silu = arguments
    allocate, channels_last, readable = operands.allocator_for(x)
    tiling = cut(x.shape, x.dtype, num_groups, channels_last)
    job = tiling.job
    job.weight_kind, job.bias_kind, job.add_kind, job.channel_add_kind = map(operands.kind_of, small)
    job.eps, job.silu = eps, silu
    rest, launch = bytes(job)[_POINTERS.size :], KERNELS.launcher(x.device, tiling.launches)
    converts = not all(map(operands.is_readable, small))
    room = (tiling.moments_bytes + tiling.affines_bytes) // x.element_size()
    pack_bytes, moments_bytes = tiling.pack_bytes, tiling.moments_bytes

    def run(
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        add: Tensor | None,
        channel_add: Tensor | None,
        *_: object,
    ) -> Tensor:
        y, source, moments = allocate(x), x.data_ptr(), 0
        if not readable or source % pack_bytes:
            source = y.copy_(x).data_ptr()
        if converts:
            weight, bias, add, channel_add = map(operands.readable, (weight, bias, add, channel_add))
        if room:
            workspace = y.new_empty(room)
            moments = workspace.data_ptr()
        small = address(weight), address(bias), address(add), address(channel_add)
        launch(_POINTERS.pack(source, y.data_ptr(), *small, moments, moments + moments_bytes) + rest)
        return y

    return run


def measure(x: Tensor, channel_add: Tensor | None, num_groups: int) -> Tensor:
    """Return one part's moments (see `parts`) in the kernel's own form, by channel and chunk."""
    tiling = cut(x.shape, x.dtype, num_groups, channels_last=True, in_parts=True)
    moments = x.new_empty((x.shape[1], tiling.job.chunks, RECORD_BYTES), dtype=torch.uint8)
    _launch(x.device, tiling, 0, x=x, channel_add=operands.readable(channel_add), moments=moments)
    return moments


def condensed(moments: list[Tensor]) -> list[Tensor]:
    """Merge each channel's moments into one record once they grow large, as the kernel's `merge` does.

    Unmerged, they take a thirty-second of a half-precision tensor's size.
    """
    if sum(part.nbytes for part in moments) < MOST_MOMENTS:
        return moments
    count, centre, total, squares = torch.cat(moments, 1).view(torch.float32).double().unbind(2)
    mean = ((count * centre + total).sum(1, keepdim=True) / count.sum(1, keepdim=True)).float().double()
    gap = centre - mean
    moved = total + count * gap
    sums = (values.sum(1, keepdim=True) for values in (count, moved, squares + gap * (total + moved)))
    return [torch.stack([next(sums), mean, *sums], 2).float().view(torch.uint8)]


def normaliser(
    moments: list[Tensor],
    like: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    channel_add: Tensor | None,
    num_groups: int,
    eps: float,
    silu: bool,
) -> Normalise:
    """Return a function that normalises a part.

    The kernel `fold` takes the chunks of all parts as if they were one tensor's.
    """
    tiling, together = cut(like.shape, like.dtype, num_groups, channels_last=True, in_parts=True), torch.cat(moments, 1)
    tiling.job.chunks, tiling.job.eps = together.shape[1], eps
    affines = like.new_empty(tiling.affines_bytes, dtype=torch.uint8)
    small = {"weight": weight, "bias": bias, "channel_add": channel_add}
    _launch(
        like.device, tiling, 1, moments=together, affines=affines, **{k: operands.readable(v) for k, v in small.items()}
    )

    def normalise(x: Tensor, y: Tensor) -> None:
        tiling = cut(x.shape, x.dtype, num_groups, channels_last=True, in_parts=True)
        tiling.job.silu = silu
        _launch(x.device, tiling, 2, x=x, y=y, affines=affines)

    return normalise


def _launch(device: torch.device, tiling: Tiling, step: int, **tensors: Tensor | None) -> None:
    """Launch one of the three steps: measure, fold or normalise."""
    job = tiling.job
    for name, tensor in tensors.items():
        setattr(job, name, address(tensor))
    job.weight_kind, job.bias_kind, job.channel_add_kind = (
        operands.kind_of(tensors.get(name)) for name in ("weight", "bias", "channel_add")
    )
    KERNELS.launcher(device, tiling.launches[step : step + 1])(bytes(job))
