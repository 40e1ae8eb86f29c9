"""Keep activations channels-last from a model's first convolution to its last."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..cuda import cards
from ..ops import backends
from . import classes, forwards, state_dict, undo
from .spatial_transformer import ChannelsLastForkTransformer, ChannelsLastTransformer

_MODELS = {(classes.UNET, "UNetModel"), (classes.VAE, "Encoder"), (classes.VAE, "Decoder")}
_UPSCALERS = ("RRDBNet", "SRVGGNetCompact")  # ESRGAN and Real-ESRGAN. Many others call `.view` on their activations.


def pays_for(model: nn.Module, device: torch.device | None = None) -> bool:
    """Whether the model's convolutions gain, on `device` or else where they are."""
    weights = [parameter for parameter in model.parameters() if parameter.dim() == 4]
    return all(_pays_on(*place) for place in {(device or weight.device, weight.dtype) for weight in weights})


def _pays_on(device: torch.device, dtype: torch.dtype) -> bool:
    """On a GPU it takes tensor cores, half precision, and our kernel: torch's copies to NCHW and back."""
    if device.type != "cuda":
        return device.type == "cpu"
    return dtype.itemsize <= 2 and not backends.obstacle(device, torch.float16) and cards.find(device).has_tensor_cores


def knows(model: nn.Module) -> bool:
    """Whether this is, or holds, a model that is known to give the same picture in either layout."""
    if type(model).__module__.startswith("spandrel.") and type(model).__name__ in _UPSCALERS:
        return True
    return any(classes.library_name(type(module)) in _MODELS for module in model.modules())


def keep_channels_last(module: nn.Module) -> None:
    """Patch one module. A model must come before its layers."""
    name = classes.library_name(type(module))
    if isinstance(module, nn.Conv2d):
        _patch_convolution(module)
    elif name == (classes.ATTENTION, "SpatialTransformer"):
        in_a_fork = type(module).__module__.partition(".")[0] not in classes.LIBRARIES
        classes.swap(module, ChannelsLastForkTransformer if in_a_fork else ChannelsLastTransformer)
    elif name in _MODELS and any(map(_is_nchw, module.modules())):
        # Callers get the layout that they had: `.view` needs it, and `randn_like` draws other noise without it.
        undo.keep_hook(module, module.register_forward_hook(_contiguous_output))


def _contiguous_output(model: nn.Module, inputs: Any, output: Any) -> Any:
    return output.contiguous() if isinstance(output, Tensor) else output


def _has_spatial_kernel(module: Any) -> bool:
    """A 1x1 weight is the same in both layouts, and follows its input."""
    return (
        isinstance(module, nn.Conv2d)
        and type(module._parameters.get("weight")) is nn.Parameter
        and module.kernel_size != (1, 1)
    )


def _is_nchw(module: Any) -> bool:
    return _has_spatial_kernel(module) and not module.weight.is_contiguous(memory_format=torch.channels_last)


def _patch_convolution(conv: Any) -> None:
    if _is_nchw(conv):
        undo.log_of(conv).record(_lay_out, memory_format=torch.contiguous_format)
        _lay_out(conv, torch.channels_last)
    if _has_spatial_kernel(conv):
        undo.keep_hook(conv, state_dict.save_contiguous(conv))
    # On the instance, not in a subclass: A1111's Tiling looks for `type(layer) == Conv2d`.
    if type(conv) is nn.Conv2d and "_conv_forward" not in vars(conv):
        undo.set_attribute(conv, "_conv_forward", _ConvForward(conv))


def _lay_out(conv: Any, memory_format: torch.memory_format) -> None:
    _convert(conv.weight, memory_format)


def match_layout(saved: Tensor, weight: Tensor) -> None:
    """Lay out a host's saved copy of `weight` as that is now: the host will put it back in its place."""
    if saved.dim() == 4 and type(saved) in (Tensor, nn.Parameter):
        _convert(saved, torch.contiguous_format if weight.is_contiguous() else torch.channels_last)


def _convert(weight: Tensor, memory_format: torch.memory_format) -> None:
    with torch.inference_mode(weight.is_inference()):  # or the weight could no longer be trained
        weight.data = weight.data.contiguous(memory_format=memory_format)


class _ConvForward(forwards.Method):
    """A convolution's `_conv_forward`, with circular padding (Tiling) that does not return to NCHW."""

    __slots__ = ()

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        conv = self._module
        if conv.padding_mode != "circular" or x.dim() != 4 or not classes.has_own_method(nn.Conv2d, "_conv_forward"):
            return nn.Conv2d._conv_forward(conv, x, weight, bias)
        nhwc = functional.pad(x.permute(0, 2, 3, 1)[None], (0, 0, *conv._reversed_padding_repeated_twice), "circular")
        return functional.conv2d(nhwc[0].permute(0, 3, 1, 2), weight, bias, conv.stride, 0, conv.dilation, conv.groups)
