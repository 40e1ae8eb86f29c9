"""Launch the CUDA group norm."""

import torch
from torch import Tensor

from .. import operands
from .group_norm_plan import PROGRAM, Job, plan
from .runtime import Kernels

KERNELS = Kernels(PROGRAM)
prepare = KERNELS.prepare


def run(
    x: Tensor, num_groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, add: Tensor | None, silu: bool
) -> Tensor:
    """Normalise checked, non-empty arguments on a card that `prepare` has accepted."""
    y, channels_last, readable = operands.output_for(x)
    planned = plan(x.shape, x.dtype, num_groups, channels_last)
    if not readable or x.data_ptr() % planned.pack_bytes:
        x = y.copy_(x)

    job = Job.from_buffer_copy(planned.job)
    job.x, job.y, job.eps, job.silu = x.data_ptr(), y.data_ptr(), eps, silu
    weight, job.weight, job.weight_kind = operands.parameter(weight)
    bias, job.bias, job.bias_kind = operands.parameter(bias)
    add, job.add, job.add_kind = operands.parameter(add)
    if planned.moments_bytes:
        workspace = x.new_empty(planned.moments_bytes + planned.affines_bytes, dtype=torch.uint8)
        job.moments = workspace.data_ptr()
        job.affines = job.moments + planned.moments_bytes
    KERNELS.launch(x.device, planned.launches, job)
    return y
