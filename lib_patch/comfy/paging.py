"""Keep a model's weights in place for one sampling, under ComfyUI's dynamic VRAM.

Under dynamic VRAM a layer borrows its weights for each call, from pages that are evicted whenever torch needs room.
Fused blocks and replay need weights that stay. So each layer borrows its weights once, with its LoRAs merged, and
returns them when the sampling ends.
"""

import functools
from typing import Any

import torch
from comfy import ops
from torch import nn

from ..patching import known, layer_calls
from ..runtime.undo import UndoLog

_NAMES = ("weight", "bias")


def pin(model: nn.Module, device: torch.device, dtype: torch.dtype, log: UndoLog) -> bool:
    """Give every paged layer ordinary weights until the log is undone. Return whether that worked for all of them."""
    return all(_pin_layer(layer, device, dtype, log) for layer in model.modules() if "_v" in vars(layer))


def _pin_layer(layer: Any, device: torch.device, dtype: torch.dtype, log: UndoLog) -> bool:
    kind = known.kind_of(type(layer))
    if layer.weight_function or layer.bias_function or not (kind and layer_calls.is_known(layer, kind)):
        return False
    if layer.weight.device == device:  # ComfyUI has loaded this one for good
        return True
    borrow = functools.partial(ops.cast_bias_weight, layer, None, dtype, device, dtype, offloadable=True)
    ops.uncast_bias_weight(layer, *borrow())  # the call that merges LoRAs returns a copy, and the next the pages
    *tensors, loan = borrow()
    log.record(functools.partial(ops.uncast_bias_weight, layer, *tensors, loan))
    if not isinstance(loan[1], torch.device):  # there were no pages left, so it came in a buffer that others reuse
        return False
    for name, tensor in zip(_NAMES, tensors, strict=True):
        if tensor is not None:
            log.record(functools.partial(setattr, layer, name, getattr(layer, name)))
            setattr(layer, name, nn.Parameter(tensor, requires_grad=False))
    log.replace(layer, "comfy_cast_weights", False)
    return True
