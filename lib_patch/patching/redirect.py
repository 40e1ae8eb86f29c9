"""Send `torch.group_norm` to our kernel, for one thread and only while one of our layers runs.

Hosts merge LoRAs and cast weights inside their patched `GroupNorm.forward`, so a swapped layer has
to run that chain, and every chain ends in `torch.group_norm`. Stepping in there, beneath
`F.group_norm`, leaves other extensions' wrappers running and nothing patched between calls.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_this_thread = threading.local()
_lock = threading.Lock()
_users = 0
_underlying: Callable[..., Tensor] = torch.group_norm


def _group_norm(
    input: Tensor,  # noqa: A002 - torch's name for it
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    handler = getattr(_this_thread, "handler", None)
    if handler is None:
        return _underlying(input, num_groups, weight, bias, eps, cudnn_enabled)
    _this_thread.handler = None  # the handler may fall back on torch's kernel
    try:
        return handler(input, num_groups, weight, bias, eps)
    finally:
        _this_thread.handler = handler


def call(forward: Callable[[Tensor], Any], x: Tensor, handler: Callable[..., Tensor]) -> Any:
    """Return `forward(x)`, with its group norms done by `handler(x, num_groups, weight, bias, eps)`."""
    global _users, _underlying
    outer = getattr(_this_thread, "handler", None)
    with _lock:
        if _users == 0 and torch.group_norm is not _group_norm:
            _underlying, torch.group_norm = torch.group_norm, _group_norm
        _users += 1
    try:
        _this_thread.handler = handler
        return forward(x)
    finally:
        _this_thread.handler = outer
        with _lock:
            _users -= 1
            if _users == 0 and torch.group_norm is _group_norm:
                torch.group_norm = _underlying
