"""Keep activations channels-last from a model's first convolution to its last, where nobody outside can tell.

safetensors refuses a channels-last weight, and a copy would lose what is written to it. So `state_dict()` turns the
weight itself back, and the first forward after the caller has let go of it lays it out again.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import Conv2d

from ...ops.group_norm import GROUP_NORM
from ...runtime import torch_compat
from ...runtime.cuda import cards
from .. import edits, known

LAST = torch.channels_last


def pays_for(model: nn.Module, device: torch.device | None = None) -> bool:
    """Whether the model's convolutions gain, on `device` or else where they are."""
    weights = [parameter for parameter in model.parameters() if parameter.dim() == 4]
    return all(_pays_on(*place) for place in {(device or weight.device, weight.dtype) for weight in weights})


def _pays_on(device: torch.device, dtype: torch.dtype) -> bool:
    """On a GPU it takes tensor cores, half precision, and our kernel: torch's copies to NCHW and back."""
    if device.type != "cuda":
        return device.type == "cpu"
    return (
        dtype.itemsize <= 2 and not GROUP_NORM.obstacle(device, torch.float16) and cards.find(device).has_tensor_cores
    )


def converts(module: Any, options: edits.Options) -> bool:
    """A 1x1 weight is the same in both layouts, and follows its input."""
    return options.channels_last and isinstance(module, Conv2d) and module.kernel_size != (1, 1)


def enter(conv: Any, x: Tensor) -> Tensor:
    """Before each call of a converted layer. Where the weight cannot lead the way to channels-last, the input does."""
    weight = torch_compat.parameters(conv).get("weight")
    if weight is not None and (weight.is_contiguous(memory_format=LAST) or _try_to_convert(weight)):
        return x
    return x.contiguous(memory_format=LAST) if x.dim() == 4 else x


def restore(conv: Any) -> bool:
    """As `enter`, for a caller that lays out the input itself. Return whether stock's weight would be contiguous."""
    if LENDING.is_on(conv) and not (weight := torch_compat.parameters(conv)["weight"]).is_contiguous(
        memory_format=LAST
    ):
        _try_to_convert(weight)
    return _WEIGHT.is_on(conv)


def lay_out(conv: Any, memory_format: torch.memory_format) -> None:
    weight: Any = torch_compat.parameters(conv).get("weight")
    if type(weight) is nn.Parameter:
        _convert(weight, memory_format)


def match_layout(saved: Tensor, weight: Tensor) -> None:
    """Lay out a host's saved copy of `weight` as that is now: the host will put it back in its place."""
    if saved.dim() == 4 and type(saved) in (Tensor, nn.Parameter):
        _convert(saved, torch.contiguous_format if weight.is_contiguous() else LAST)


def _try_to_convert(weight: Any) -> bool:
    """Not while a state dict, a flat vector or another process shares the weight's memory."""
    if type(weight) is not nn.Parameter or (weight.is_cpu and weight.is_shared()) or torch_compat.shares_memory(weight):
        return False
    _convert(weight, LAST)
    return True


def _convert(weight: Tensor, memory_format: torch.memory_format) -> None:
    if weight.is_contiguous(memory_format=memory_format):
        return
    with torch.inference_mode(weight.is_inference()):  # or the weight could no longer be trained
        if weight.is_cpu and torch.cuda.is_initialized() and weight.is_pinned():
            _convert_in_place(weight, memory_format)  # a host has registered this memory with CUDA, so it must stay
            return
        try:
            weight.data = weight.data.contiguous(memory_format=memory_format)
        except torch.cuda.OutOfMemoryError:
            _convert_in_place(weight, memory_format)


def _convert_in_place(weight: Tensor, memory_format: torch.memory_format) -> None:
    """By way of a copy in RAM. Memory that is shared is left, as either layout gives the right picture."""
    if not torch_compat.shares_memory(weight):
        moved = weight.data.cpu().contiguous(memory_format=memory_format)
        weight.data = weight.data.as_strided(moved.shape, moved.stride()).copy_(moved)


class _Weight(edits.Rule):
    def make(self, module: Any) -> None:
        _try_to_convert(torch_compat.parameters(module).get("weight"))

    def undo(self, module: Any) -> None:
        lay_out(module, torch.contiguous_format)


class _Lending(edits.Hook):
    def undo(self, module: Any) -> None:
        super().undo(module)
        if not _WEIGHT.is_on(module):  # it was channels-last before `apply`
            lay_out(module, LAST)


def _was_contiguous(conv: Any, options: edits.Options) -> bool:
    if not converts(conv, options):
        return False
    return _WEIGHT.is_on(conv) if LENDING.is_on(conv) else conv.weight.is_contiguous()


def _lend(conv: nn.Module, prefix: str, keep_vars: bool) -> None:
    if not keep_vars:
        lay_out(conv, torch.contiguous_format)


def _is_converted_model(model: Any, options: edits.Options) -> bool:
    is_known = options.channels_last and known.suits_either_layout(edits.stock_class(model))
    return is_known and any(map(_WEIGHT.is_on, model.modules()))


def contiguous_output(model: nn.Module, inputs: Any, output: Any) -> Any:
    """Callers get the layout that they had: `.view` needs it, and `randn_like` draws other noise without it."""
    if isinstance(output, Tensor):
        return output.contiguous()
    return torch_compat.tree_map_only(Tensor, Tensor.contiguous, output)


_WEIGHT = _Weight("channels-last weight", _was_contiguous)
LENDING = _Lending("contiguous state dict", converts, ("state_dict",), _lend)
RULES = (_WEIGHT, LENDING, edits.Hook("contiguous output", _is_converted_model, ("after",), contiguous_output))
