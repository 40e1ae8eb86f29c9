"""Run a convolution without its bias, for the kernel after it to add. On a card, cuDNN gives the bias a pass."""

from typing import Any

from torch import Tensor
from torch.nn import Parameter, functional

from ...ops.residual import RESIDUAL
from ...runtime import torch_compat
from ...runtime.torch_compat import CONV2D
from .. import edits, shortcut
from ..stand_in import Interception, Steps
from . import layers


def folds_biases(block: Any, x: Tensor) -> bool:
    record = block.__dict__[edits.RECORD]
    return record["fuse"] and record["backend"] != "naive" and RESIDUAL.suits(x)


def without_bias(conv: Any, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """`conv(x)` as a result and a bias yet to be added, which is None if it is in the result already."""
    if not (isinstance(conv, layers.Conv2d) and type(x) is Tensor and torch_compat.is_unwatched(conv)):
        return conv(x), None
    x = layers.enter(conv, x)
    is_usual = type(conv) is layers.Conv2d and conv.padding_mode == "zeros" and functional.conv2d is CONV2D
    if is_usual and torch_compat.convolves_as_torch_does(conv) and shortcut.take(conv, layers.Conv2d, layers.Conv2d):
        weight, bias = torch_compat.weight_and_bias(conv)
        return CONV2D(x, weight, None, conv.stride, conv.padding, conv.dilation, conv.groups), bias

    seen: list[Any] = []
    y, is_fused = _WithoutBias.run(conv.forward, x, seen)
    if not is_fused:
        return y, None
    bias, address, version = seen
    if bias.data_ptr() == address and (version is None or torch_compat.version(bias) == version):
        return y, bias
    return conv(x), None  # the forward took a LoRA out again, and with it the bias that it had used


class _WithoutBias(Interception):
    def fused(self, function: Any, steps: Steps, *args: Any, **kwargs: Any) -> Tensor | None:
        # Only a parameter: a bias that a host has made for this call may be recycled as soon as the call returns.
        if function is not CONV2D or len(args) != 6 or type(bias := args[1]) is not Parameter:
            return None
        self.terms += bias, bias.data_ptr(), None if bias.is_inference() else torch_compat.version(bias)
        return CONV2D(self.after(steps, self.x) if steps else self.x, args[0], None, *args[2:])
