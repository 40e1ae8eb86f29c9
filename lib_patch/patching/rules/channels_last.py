"""Where the channels-last layout pays, and how a convolution leads into it."""

from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import Conv2d

from ...ops.channels_last import pays_on
from .. import edits, filters, layer_calls, layout_guard


def pays_for(model: nn.Module, device: torch.device | None = None) -> bool:
    """Whether the model's convolutions gain, on `device` or else where they are."""
    weights = [filters.peek(layer) for layer in edits.modules_of(model) if isinstance(layer, Conv2d)]
    return all(pays_on(*place) for place in {(device or w.device, w.dtype) for w in weights if w is not None})


def is_spatial(module: Any) -> bool:
    """A 1 x 1 weight is the same in both layouts, and follows its input."""
    return isinstance(module, Conv2d) and module.kernel_size != (1, 1)


def is_new_to(model: nn.Module) -> bool:
    """Whether stock's pictures are contiguous. They are not if the user has converted the weights."""
    return any(map(filters.is_contiguous_in_stock, filter(is_spatial, edits.modules_of(model))))


def borrow(conv: Any, during: FrameType) -> bool:
    """Only code that we know may get the channels-last filters."""
    return layer_calls.is_known(conv, Conv2d) and not layout_guard.has_unknown_code() and filters.borrow(conv, during)


def enter(conv: Any, x: Tensor, during: FrameType, is_known: bool = False) -> Tensor:
    """Before a call, which `filters.give_back` follows. Where the filters cannot lead the way, the input does."""
    lend = filters.borrow if is_known else borrow
    if not layout_guard.is_channels_last(conv) or (x.is_cuda and lend(conv, during)) or x.dim() != 4:
        return x
    x = x.contiguous(memory_format=torch.channels_last)
    return x.to(memory_format=torch.channels_last) if x.is_cuda else x  # only this restrides a map of one pixel
