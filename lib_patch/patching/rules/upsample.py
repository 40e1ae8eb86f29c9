"""Upsamplers that double a picture and then convolve it, without building the doubled picture.

A card convolves the small picture with four filters. A CPU's Winograd kernel multiplies less, and reads pixels twice.
"""

from typing import Any

from torch import Tensor
from torch.nn import functional

from ...ops.convolution.call import Call
from ...ops.dispatch import is_recorded
from ...ops.upsample import UPSAMPLE, double_and_convolve
from ...runtime import layout
from .. import edits, known
from . import layers

FEW_PIXELS = 1024
"""With fewer in the batch, making the four filters moves more bytes than they save."""
_INTERPOLATIONS = known.of("interpolation")


def run(conv: Any, x: Tensor) -> Any:
    """`conv` of `x` doubled, or NotImplemented. With circular padding, the small picture gets the border."""
    pays = _suits_cards(x) or (conv.padding_mode == "zeros" and layers.gains(conv, x))
    geometry = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups
    call = pays and geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1) and layers.call_of(conv, x)
    if not call or is_recorded(call.weight, call.bias) or call.weight.shape[1:] != (x.shape[1], 3, 3):
        return NotImplemented
    return convolve(conv, call, True)


def convolve(conv: Any, call: Call, may_rewrite: bool) -> Tensor:
    """Along an axis with no padding, the small picture has its border of one pixel already."""
    if may_rewrite and _suits_cards(call.x):
        return double_and_convolve(call.x, call.weight, call.bias, call.padding)
    inside = (..., *(slice(None) if padding else slice(1, -1) for padding in call.padding))  # the border is doubled too
    y = layers.on_engine(conv, call._replace(doubled=True)) if may_rewrite and layers.gains(conv, call.x) else None
    if y is None:
        return layers.compute(conv, call._replace(x=functional.interpolate(call.x, scale_factor=2.0)[inside]))[0]
    return y if all(call.padding) else layout.match(y[inside], y)


def _suits_cards(x: Tensor) -> bool:
    return UPSAMPLE.suits(x) and x.numel() >= FEW_PIXELS * x.shape[1]


def _try(conv: Any, stock: Any, x: Tensor, size: Any) -> Any:
    suits = (
        edits.may_fuse(x)
        and isinstance(conv, layers.Conv2d)
        and x.dim() == 4
        and (size is None or tuple(size)[-2:] == (2 * x.shape[2], 2 * x.shape[3]))
        and known.uses_torchs(stock, "interpolate")
    )
    return run(conv, x) if suits else NotImplemented


def convolution(module: Any, stock: Any) -> Any:
    """Of an upsampler that doubles and then convolves, or None."""
    own, helper = module.__dict__, known.globals_of(stock).get("interpolate_up")  # reForge's VAE has that, and a factor
    doubles = helper is None or (own["scale_factor"] == 2 and known.formula(helper) in _INTERPOLATIONS)
    return module.conv if doubles and own["use_conv" if "use_conv" in own else "with_conv"] else None


def diffusers_convolution(module: Any) -> Any:
    is_usual = module.use_conv and module.interpolate and module.norm is None and not module.use_conv_transpose
    return (module.conv if module.name == "conv" else module.Conv2d_0) if is_usual else None


def _forward(module: Any, stock: Any, x: Tensor, output_shape: Any = None) -> Any:
    return _try(convolution(module, stock), stock, x, output_shape)


def _diffusers_forward(
    module: Any, stock: Any, hidden_states: Tensor, output_size: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if args or kwargs or isinstance(output_size, int):
        return NotImplemented
    return _try(diffusers_convolution(module), stock, hidden_states, output_size)


def _rule(name: str, method: str, forward: Any) -> edits.Rule:
    def wanted(_: Any, options: edits.Options) -> bool:
        return options.fuse and options.channels_last and options.backend != "naive"

    needs = "fusing, the channels-last layout, and a backend other than naive"
    return edits.override(name, method, known.of(name), forward, wanted, needs=needs)


RULES = (
    _rule("upsampler", "Upsample.forward", _forward),
    _rule("diffusers upsampler", "Upsample2D.forward", _diffusers_forward),
)
