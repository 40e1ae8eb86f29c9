"""Interpret `transformer_options`, the dict through which extensions patch a UNet in ComfyUI and in the Forge forks."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .. import known

_ON_TOKENS = {"attn1_patch", "attn1_output_patch", "middle_patch", "attn2_patch", "attn2_output_patch"}


class WithOptions(known.Family):
    """The base of the families whose UNets take `transformer_options`."""

    attention_keywords = None
    unread_options = frozenset(
        {"sigmas", "sample_sigmas", "uuids", "cond_or_uncond", "cond_mark", "cond_indices", "uncond_indices"}
        | {"control_model"}
    )

    def patches(self, kwargs: dict[str, Any]) -> Iterable[Any]:
        options = kwargs.get("transformer_options") or {}
        for name, patches in options.get("patches", {}).items():
            yield from () if name in _ON_TOKENS else patches
        yield from (*options.get("block_modifiers", ()), *options.get("block_inner_modifiers", ()))
        yield from filter(None, [options.get("group_norm_wrapper")])

    def block_keywords(self, options: dict[str, Any], x: Tensor, index: int) -> dict[str, Any]:
        options["block_index"] = index
        return {"transformer_options": options}

    def is_patched(self, options: dict[str, Any], role: str) -> bool:
        if role == "UNet block":
            return "group_norm_wrapper" in options
        is_replaced = options.get("patches_replace") or "optimized_attention_override" in options
        return bool(is_replaced) or not _ON_TOKENS.isdisjoint(options.get("patches", ()))
