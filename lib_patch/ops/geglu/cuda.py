"""Launch the CUDA GEGLU."""

from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from .. import elementwise
from .reference import geglu, is_whole_rows

KERNELS = elementwise.kernels_in(Path(__file__).with_name("geglu.cu"))
prepare = KERNELS.prepare


def plan(x: Tensor) -> Callable[..., Tensor]:
    shape = (*x.shape[:-1], x.shape[-1] // 2)
    launch = is_whole_rows(x) and elementwise.launcher(KERNELS, (x,), x.shape[:-1].numel(), shape[-1])
    if not launch:
        return geglu

    def run(x: Tensor) -> Tensor:
        y = x.new_empty(shape)
        return y if launch(y, x.data_ptr()) else geglu(x)

    return run
