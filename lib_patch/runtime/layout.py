"""Tell and convert the channels-last and contiguous layouts at any rank. Torch does so only for ranks 4 and 5."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import torch_compat


def inspect(x: Tensor) -> tuple[bool, bool]:
    """Return whether `x` is channels-last, and whether it is dense.

    A sliced or expanded tensor counts as the layout that it is nearer to.
    """
    if x.is_contiguous():
        return False, True
    if x.is_contiguous(memory_format=torch.channels_last) or x.movedim(1, -1).is_contiguous():
        return True, True
    pixel_strides = [stride for size, stride in zip(x.shape[2:], x.stride()[2:], strict=True) if size > 1 and stride]
    return 0 < x.stride(1) < min(pixel_strides, default=0), False


def empty_like(x: Tensor, channels_last: bool) -> Tensor:
    """Return an uninitialised dense tensor like `x`, which is no view and so may be edited in place."""
    if not channels_last:
        return x.new_empty(x.shape)
    return torch.empty_permuted(x.shape, (0, *range(2, x.dim()), 1), dtype=x.dtype, device=x.device)


def match(y: Tensor, x: Tensor) -> Tensor:
    """Return `y` dense in the layout of `x`, copying only if it is not."""
    if inspect(x)[0]:
        return y.movedim(1, -1).contiguous().movedim(-1, 1)
    return y.contiguous()


def per_pixel(values: Tensor, x: Tensor) -> Tensor:
    """View (N, C) values so that they broadcast over the pixels of `x`."""
    return values.reshape(values.shape + (1,) * (x.dim() - values.dim()))


def wrap_around(x: Tensor, sizes: Sequence[int]) -> Tensor:
    """Pad the last two axes circularly. Torch's own padding would turn a channels-last picture contiguous."""
    if x.dim() != 4 or not inspect(x)[0]:
        return torch_compat.PAD(x, sizes, "circular")
    return torch_compat.PAD(x.permute(0, 2, 3, 1)[None], (0, 0, *sizes), "circular")[0].permute(0, 3, 1, 2)
