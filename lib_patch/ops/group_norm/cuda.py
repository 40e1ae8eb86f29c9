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
_POINTERS = struct.Struct("7P")  # with which a Job begins


def plan(x: Tensor, weight: Any, bias: Any, add: Any, num_groups: int, eps: float, silu: bool) -> Callable[..., Tensor]:
    allocate, channels_last, readable = operands.allocator_for(x)
    tiling = cut(x.shape, x.dtype, num_groups, channels_last)
    job = tiling.job
    job.weight_kind, job.bias_kind, job.add_kind = map(operands.kind_of, (weight, bias, add))
    job.eps, job.silu = eps, silu
    rest, launch = bytes(job)[_POINTERS.size :], KERNELS.launcher(x.device, tiling.launches)
    converts = not all(map(operands.is_readable, (weight, bias, add)))
    room = (tiling.moments_bytes + tiling.affines_bytes) // x.element_size()

    def run(x: Tensor, weight: Any, bias: Any, add: Any, *_: Any) -> Tensor:
        y, source, moments = allocate(x), x.data_ptr(), 0
        if not readable or source % tiling.pack_bytes:
            source = y.copy_(x).data_ptr()
        if converts:
            weight, bias, add = map(operands.readable, (weight, bias, add))
        if room:
            workspace = y.new_empty(room)
            moments = workspace.data_ptr()
        affines = moments + tiling.moments_bytes
        launch(
            _POINTERS.pack(source, y.data_ptr(), address(weight), address(bias), address(add), moments, affines) + rest
        )
        return y

    return run
