"""Every residual block of a UNet takes the SiLU of the same time embedding. Within one call, they share it."""

import threading
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from ...runtime import torch_compat
from .. import edits, known

_this_call = threading.local()


def silu(embedding: Tensor) -> Tensor:
    """An inference tensor has no version, so nobody could tell if an extension had edited it."""
    shared = getattr(_this_call, "shared", None)
    if shared is None or type(embedding) is not Tensor or embedding.is_inference():
        return functional.silu(embedding)
    if not (shared and shared[0] is embedding and shared[2:] == [*map(torch_compat.version, shared[:2])]):
        y = functional.silu(embedding)
        if y.is_inference():
            return y
        shared[:] = embedding, y, torch_compat.version(embedding), torch_compat.version(y)
    return shared[1]


def _begin(*_: Any) -> None:
    _this_call.shared = []


def _end(*_: Any) -> None:
    _this_call.shared = None


def _applies(model: nn.Module, options: edits.Options) -> bool:
    return options.fuse and "UNet" in type(model).__name__ and known.suits_either_layout(edits.stock_class(model))


RULES = (
    edits.Hook("share the embedding", _applies, ("before",), _begin),
    edits.Hook("drop the embedding", _applies, ("after",), _end, key="fastnorm embedding"),
)
