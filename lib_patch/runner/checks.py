"""Say why a model may not run from a record on a device, whatever its input is."""

import functools
from collections.abc import Hashable

import torch
from torch import nn

from ..runtime import torch_compat
from ..runtime.cuda import self_check

CHECK, WIDE_CHECK, STREAM_CHECK = "vae", "vae in float32", "parking"
"""The runner's parts of the self-check. The second runs only on a card that fails the first, as a GTX 16 may."""
_TENSOR_TYPES = {"HalfTensor", "BFloat16Tensor", "FloatTensor", "DoubleTensor"}


def obstacle(model: nn.Module, device: torch.device, dtype: torch.dtype) -> str | None:
    """Return the reason, in words that can follow "as", or None if there is none."""
    if not _has_storage(device):
        return "FastNorm cannot see this device's memory"
    if any(map(torch_compat.is_compiled, model.modules())):
        return "some of its layers are compiled"
    if not torch_compat.HAS_PLAIN_PLACEHOLDERS and any(map(_asks_for_a_tensor_type, model.modules())):
        return "a hook asks what kind of tensor it gets, which this torch cannot answer during a record"
    reason = self_check.obstacle(device, CHECK)
    return self_check.obstacle(device, WIDE_CHECK) if reason and dtype is torch.float32 else reason


@functools.cache
def _has_storage(device: torch.device) -> bool:
    """Return whether the device's tensors have a storage, which tells who shares memory. DirectML's have none."""
    try:
        torch_compat.memory_of(torch.empty(1, device=device))
    except (RuntimeError, NotImplementedError):
        return False
    return True


def _asks_for_a_tensor_type(layer: nn.Module) -> bool:
    """Return whether the layer's hooks or forward seem to test a tensor's type.

    On an old torch, `type(x) is torch.Tensor` and `isinstance(x, torch.FloatTensor)` are false of a placeholder.
    """
    codes = (getattr(function, "__code__", None) for function in (*torch_compat.hooks_of(layer), layer.forward))
    names = (set(code.co_names) for code in codes if code and "lib_patch" not in code.co_filename)
    return any(each >= {"type", "Tensor"} or each & _TENSOR_TYPES for each in names)


def may_stream(device: torch.device) -> bool:
    """Return whether parking may use pinned RAM and a second stream on this device."""
    return not self_check.obstacle(device, STREAM_CHECK)


def fingerprint(model: nn.Module, device: torch.device, dtype: torch.dtype) -> Hashable:
    """Return something that changes when a model that did not gain deserves another try.

    That is when its code or its hooks change, or its weights, since other weights may need the scale against overflow.
    """
    found: list[object] = [device.type, dtype]
    for layer in model.modules():
        functions = (getattr(each, "__func__", each) for each in (*torch_compat.hooks_of(layer), layer.forward))
        found += [getattr(function, "__code__", type(function)) for function in functions]
        weights = dict.values(torch_compat.parameters(layer))  # the usual access would move a converted filter
        found += [torch_compat.version(x) for x in weights if x is not None and not x.is_inference()]
    return tuple(found)
