"""Upsamplers that double a picture and then convolve it, without building the doubled picture.

A card convolves the small picture with four filters. A CPU's Winograd kernel multiplies less, and reads pixels twice.
"""

from typing import Any

from torch import Tensor
from torch.nn import functional

from ...ops.dispatch import is_recorded
from ...ops.upsample import double_and_convolve, doubling_pays
from .. import edits, known
from . import layers


def run(conv: Any, x: Tensor) -> Any:
    """`conv` of `x` doubled, or NotImplemented. With circular padding, the small picture gets the border."""
    pays = doubling_pays(x) or (conv.padding_mode == "zeros" and layers.gains(conv, x))
    geometry = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups
    call = pays and geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1) and layers.call_of(conv, x)
    if not call or is_recorded(call.weight, call.bias) or call.weight.shape[1:] != (x.shape[1], 3, 3):
        return NotImplemented
    if doubling_pays(x):
        return double_and_convolve(call.x, call.weight, call.bias, call.padding)
    y = layers.on_engine(conv, call._replace(doubled=True))
    return (
        layers.compute(conv, call._replace(x=functional.interpolate(call.x, scale_factor=2.0)))[0] if y is None else y
    )


def _try(conv: Any, stock: Any, x: Tensor, size: Any) -> Any:
    suits = (
        edits.may_fuse(x)
        and isinstance(conv, layers.Conv2d)
        and x.dim() == 4
        and (size is None or tuple(size)[-2:] == (2 * x.shape[2], 2 * x.shape[3]))
        and known.uses_torchs(stock, "interpolate")
    )
    return run(conv, x) if suits else NotImplemented


def _diffusers_convolution(module: Any) -> Any:
    is_usual = module.use_conv and module.interpolate and module.norm is None and not module.use_conv_transpose
    return (module.conv if module.name == "conv" else module.Conv2d_0) if is_usual else None


def _forward(module: Any, stock: Any, x: Tensor, output_shape: Any = None) -> Any:
    return _try(module.conv if module.use_conv else None, stock, x, output_shape)


def _diffusers_forward(
    module: Any, stock: Any, hidden_states: Tensor, output_size: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if args or kwargs or isinstance(output_size, int):
        return NotImplemented
    return _try(_diffusers_convolution(module), stock, hidden_states, output_size)


def _rule(name: str, method: str, forward: Any) -> edits.Rule:
    def wanted(_: Any, options: edits.Options) -> bool:
        return options.fuse and options.channels_last and options.backend != "naive"

    needs = "fusing, the channels-last layout, and a backend other than naive"
    return edits.override(name, method, known.of(name), forward, wanted, needs=needs)


RULES = (
    _rule("upsampler", "Upsample.forward", _forward),
    _rule("diffusers upsampler", "Upsample2D.forward", _diffusers_forward),
)
