"""Run the upsamplers that double a picture and then convolve it, without building the doubled picture.

A card convolves the small picture with four filters. A CPU's Winograd kernel multiplies less, and reads pixels twice.
"""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from ...ops.dispatch import must_use_torch_ops
from ...ops.upsample import convolve_doubled, doubling_pays
from .. import edits, layout_guard
from . import layers


def run(conv: Any, x: Tensor) -> Any:
    """Return `conv` of the doubled `x`, or NotImplemented. With circular padding, the small picture gets the border."""
    pays = doubling_pays(x) or (conv.padding_mode == "zeros" and layers.gains(conv, x))
    geometry = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups
    call = pays and geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1) and layers.call_of(conv, x)
    if not call or must_use_torch_ops(call.weight, call.bias) or call.weight.shape[1:] != (x.shape[1], 3, 3):
        return NotImplemented
    y = convolve_doubled(call, functools.partial(layers.on_engine, conv))
    return (
        layers.compute(conv, call._replace(x=functional.interpolate(call.x, scale_factor=2.0)))[0] if y is None else y
    )


def attempt(module: nn.Module, conv: object, x: Tensor, size: Sequence[int] | None) -> Any:
    """Return the upsampler's result if `size` asks for a plain doubling and fusing is safe, or else NotImplemented."""
    suits = (
        edits.may_fuse(x)
        and layout_guard.is_channels_last(module)
        and isinstance(conv, layers.Conv2d)
        and x.dim() == 4
        and (size is None or tuple(size)[-2:] == (2 * x.shape[2], 2 * x.shape[3]))
    )
    return run(conv, x) if suits else NotImplemented


def _forward(module: Any, _: object, x: Tensor, output_shape: Sequence[int] | None = None) -> Any:
    return attempt(module, module.conv if module.use_conv else None, x, output_shape)


rule = functools.partial(edits.override, needs=("fuse", "channels_last", "kernels"))
rule("upsampler", "Upsample.forward", _forward)
