"""Launch the CUDA root-mean-square norm."""

import math
import struct
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from ...runtime.cuda.program import THREADS, name_of
from ...runtime.operands import address
from .. import elementwise
from .reference import is_by_pixels, rms_norm

KERNELS = elementwise.kernels_in(Path(__file__).with_name("rms_norm.cu"))
prepare = KERNELS.prepare
_JOB = struct.Struct("3Pq2if0P")


def plan(x: Tensor, *_: object) -> Callable[..., Tensor]:
    columns, ragged = divmod(x.shape[1] * x.element_size(), 16)
    if ragged or columns > THREADS or not is_by_pixels(x):
        return rms_norm
    packs = x.nbytes // 16
    launch = KERNELS.launcher(
        x.device, [(name_of("rms_norm", x.dtype), math.ceil(packs / (THREADS - THREADS % columns)))]
    )

    def run(x: Tensor, weight: Tensor | None, eps: float, silu: bool) -> Tensor:
        if x.data_ptr() % 16:
            return rms_norm(x, weight, eps, silu)
        y, weight = torch.empty_like(x), weight if weight is None else weight.float().contiguous().resolve_neg()
        launch(_JOB.pack(x.data_ptr(), y.data_ptr(), address(weight), packs, columns, silu, eps))
        return y

    return run
