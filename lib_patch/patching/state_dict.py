"""State-dict hooks. Each touches its own layer's keys only: A1111 hands parents meta tensors."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

_sharing = ContextVar("sharing", default=False)


def accept_4d_parameters(norm: nn.Module) -> RemovableHandle:
    """Load (1, C, 1, 1) parameters too, as other channels-last norms save them."""
    return norm._register_load_state_dict_pre_hook(_flatten)


def _flatten(entries: dict[str, Any], prefix: str, *_: Any) -> None:
    for key in (prefix + "weight", prefix + "bias"):
        value = entries.get(key)
        if isinstance(value, Tensor) and value.dim() == 4 and value.shape == (1, value.numel(), 1, 1):
            entries[key] = value.flatten()  # `entries` is torch's copy of the caller's dict


def save_contiguous(conv: nn.Module) -> RemovableHandle:
    """Hand out a contiguous copy of the weight: safetensors refuses a channels-last one."""
    return conv._register_state_dict_hook(_copy_weight)


def _copy_weight(conv: nn.Module, entries: dict[str, Any], prefix: str, _: Any) -> None:
    weight = entries.get(prefix + "weight")
    if (
        weight is not None and not isinstance(weight, nn.Parameter) and not _sharing.get()
    ):  # keep_vars wants the real one
        entries[prefix + "weight"] = weight.contiguous()


@contextlib.contextmanager
def without_copies() -> Iterator[None]:
    """Let `state_dict()` hand out the live weights, for a caller that does not save them."""
    token = _sharing.set(True)
    try:
        yield
    finally:
        _sharing.reset(token)
