"""Launch the CUDA group norm."""

import struct
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...runtime import operands
from ...runtime.cuda.kernels import Kernels
from ...runtime.operands import address
from .cuda_tiles import PROGRAM, cut

KERNELS = Kernels(PROGRAM)
prepare = KERNELS.prepare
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

    def run(x: Tensor, weight: Any, bias: Any, add: Any, channel_add: Any, *_: Any) -> Tensor:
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
