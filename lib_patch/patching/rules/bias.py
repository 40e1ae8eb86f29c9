"""Run a convolution without its bias, for the kernel after it to add. On a card, cuDNN gives the bias a pass."""

from typing import Any

import torch
from torch import Tensor

from ...runtime import torch_compat
from ..stand_in import Interception, StandIn
from . import layers

CONV2D = torch.conv2d


def without_bias(conv: Any, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """`conv(x)` as a result and a bias yet to be added, which is None if it is in the result already."""
    if not (isinstance(conv, layers.Conv2d) and type(x) is Tensor and torch_compat.is_unwatched(conv)):
        return conv(x), None
    held: list[Any] = []

    def fused(function: Any, h: StandIn, *args: Any, **kwargs: Any) -> Tensor | None:
        # Only the layer's own: one that a host has made for this call may be recycled as soon as the call returns.
        if function is not CONV2D or len(args) != 6 or type(bias := args[1]) is not torch.nn.Parameter:
            return None
        held.extend((bias.detach(), bias.is_inference() or torch_compat.version(bias)))
        return CONV2D(h.resolve(), args[0], None, *args[2:])

    y, is_fused = Interception(None, fused, True).run(conv.forward, layers.enter(conv, x))
    if not is_fused:
        return y, None
    bias, version = held
    if version is True or version == torch_compat.version(bias):
        return y, bias
    return conv(x), None  # the forward took a LoRA out again, and with it the bias that it had used
