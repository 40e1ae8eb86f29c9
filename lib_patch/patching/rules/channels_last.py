"""Decide where the channels-last layout pays, and lead a convolution's result into that layout."""

from types import FrameType

import torch
from torch import Tensor, nn
from torch.nn import Conv2d

from ...ops.channels_last import pays_on
from .. import edits, filters, layer_calls, layout_guard


def pays_for(model: nn.Module, device: torch.device | None = None) -> bool:
    """Return whether the model's convolutions gain from channels-last, on `device` or else where they are."""
    weights = [filters.peek(layer) for layer in edits.modules_of(model) if isinstance(layer, Conv2d)]
    return all(pays_on(*place) for place in {(device or w.device, w.dtype) for w in weights if w is not None})


def is_spatial(module: object) -> bool:
    """Return whether this is a convolution larger than 1 x 1. A 1 x 1 weight is the same in both layouts."""
    return isinstance(module, Conv2d) and module.kernel_size != (1, 1)


def is_new_to(model: nn.Module) -> bool:
    """Return whether stock's pictures are contiguous. They are not if the user has converted the weights."""
    return any(map(filters.is_contiguous_in_stock, filter(is_spatial, edits.modules_of(model))))


def borrow(conv: nn.Module, during: FrameType) -> bool:
    """Borrow the channels-last filters if only known code can see them, and return whether that worked."""
    return layer_calls.is_known(conv, Conv2d) and not layout_guard.has_unknown_code() and filters.borrow(conv, during)


def enter(conv: nn.Module, x: Tensor, during: FrameType, is_known: bool = False) -> Tensor:
    """Return the input for a call of the convolution, after which the caller must run `filters.give_back`.

    The result will be channels-last because the filters are or, where they cannot be, because this input is.
    """
    lend = filters.borrow if is_known else borrow
    if not layout_guard.is_channels_last(conv) or (x.is_cuda and lend(conv, during)) or x.dim() != 4:
        return x
    x = x.contiguous(memory_format=torch.channels_last)
    return x.to(memory_format=torch.channels_last) if x.is_cuda else x  # only this restrides a map of one pixel
