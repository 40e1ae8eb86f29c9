"""Double a picture by nearest neighbours and convolve it with a 3 x 3 filter, in 4/9 of the arithmetic.

The 3 x 3 pixels under the filter are copies of just 2 x 2 of the input. Which taps fall on the same one depends on
whether the row and the column are even or odd. So there are four 2 x 2 filters, one for each phase. One convolution
of the small input runs them all, and a kernel puts the results in their places.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...runtime import layout
from ..convolution.call import Call
from ..dispatch import Operation
from . import cases, cuda
from .reference import interleave

UPSAMPLE = Operation("upsample", interleave, interleave, {"cuda": cuda}, cases.try_on)
FEW_PIXELS = 1024
"""With fewer pixels than this in the batch, making the four filters moves more bytes than they save."""


def doubling_pays(x: Tensor) -> bool:
    return UPSAMPLE.suits(x) and x.numel() >= FEW_PIXELS * x.shape[1]


def convolve_doubled(call: Call, on_engine: Callable[[Call], Tensor | None]) -> Tensor | None:
    """Return the call's result for its input doubled, or None if the caller must build the doubled picture.

    A card uses the four filters. On a CPU, `on_engine` runs the Winograd kernel, which reads each pixel twice.
    Along an axis with no padding, the input must have its border of one pixel already.
    """
    if doubling_pays(call.x):
        return double_and_convolve(call.x, call.weight, call.bias, call.padding)
    y = on_engine(call._replace(doubled=True))
    return y if y is None or all(call.padding) else layout.match(trim_border(y, call.padding), y)


def trim_border(x: Tensor, padding: Sequence[int]) -> Tensor:
    """Take one pixel off both ends of each axis with no `padding`, because doubling made its border two pixels wide."""
    return x[(..., *(slice(None) if pad else slice(1, -1) for pad in padding))]


def double_and_convolve(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int | Sequence[int]) -> Tensor:
    """Convolve the small picture with the four filters, and interleave the results. No gradient may be wanted."""
    outputs, channels = weight.shape[:2]
    if weight.element_size() == 1:  # FP8, which autocast would widen
        weight = weight.to(x.dtype)
    taps = weight.permute(0, 2, 3, 1).reshape(outputs, 9, channels)
    filters = torch.bmm(_sums(weight.dtype, weight.device).expand(outputs, 16, 9), taps)
    phases = torch.conv2d(x, filters.view(4 * outputs, 2, 2, channels).permute(0, 3, 1, 2), None, 1, padding)
    return UPSAMPLE.run("auto", (phases, bias if bias is None else bias.to(phases.dtype)))


@functools.cache
def _sums(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the matrix that sums a filter's 9 taps into the 16 taps of the four 2 x 2 filters."""
    along_an_axis = torch.tensor([[[1.0, 0, 0], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]], device="cpu")
    both = along_an_axis[:, None, :, None, :, None] * along_an_axis[None, :, None, :, None, :]
    return both.reshape(16, 9).to(device, dtype)
