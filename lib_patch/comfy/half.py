"""Compute in half precision on a CPU, under ComfyUI's --force-fp16.

ComfyUI keeps the weights in fp16 there, but casts each to float32 for its call, as torch's fp16 is slow on a CPU.
FastNorm's fp16 kernels are its fastest. A step in which another node's code takes part keeps float32, because that code
expects it.
"""

from typing import Any

import torch
from comfy.patcher_extension import WrappersMP, add_wrapper_with_key, get_all_wrappers
from torch import Tensor

from ..patching import edits, layout_guard, report
from ..runtime import torch_compat
from ..runtime.undo import UndoLog
from .protocols import Executor, Patcher

_PATCHES = ("patches", "patches_replace", "optimized_attention_override")


def use_where_possible(patcher: Patcher, options: dict[str, Any]) -> None:
    """Add a wrapper to the `transformer_options` of one sampling, if FastNorm has patched all of its UNet."""
    unet = patcher.model.diffusion_model
    is_widened = (unet.dtype, patcher.model.manual_cast_dtype) == (torch.float16, torch.float32)
    if patcher.load_device.type != "cpu" or not is_widened or "manual_cast_dtype" in patcher.object_patches:
        return  # in the last case, the workflow has asked for float32
    is_all_ours = all(row["taken"] == row["total"] for row in report.coverage(unet))
    if (
        is_all_ours
        and torch_compat.is_unwatched(*edits.modules_of(unet)[1:])
        and not layout_guard.unknown_code_in(unet, {})
    ):
        add_wrapper_with_key(WrappersMP.APPLY_MODEL, "fastnorm", _apply_model, options)


def _apply_model(executor: Executor, *args: Any, **kwargs: object) -> Tensor:
    """Run one call of the model without ComfyUI's cast, unless another node takes part in the call.

    Nodes add patches for single steps too, so each call is checked. The last argument is the `transformer_options`.
    """
    log, options = UndoLog(), args[-1]
    wrappers = (get_all_wrappers(kind, options) for kind in (WrappersMP.APPLY_MODEL, WrappersMP.DIFFUSION_MODEL))
    try:
        if [*wrappers] == [[_apply_model], []] and not any(map(options.get, _PATCHES)):
            log.replace(executor.class_obj, "manual_cast_dtype", None)
        return executor(*args, **kwargs)
    finally:
        log.undo()
