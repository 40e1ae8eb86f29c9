"""Hand an upscaler's calls to the runner, where `apply` was asked for low memory."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ... import runner
from .. import edits, known


def _applies(module: nn.Module, options: edits.Options) -> bool:
    """Apply only under `low_memory=True`, because a host that calls the model on tiles would gain nothing."""
    cls = edits.stock_class(module)
    return bool(options.low_memory and options.fuse and known.family_of(cls, "upscalers")) and (
        hasattr(module, "hyperparameters") or bool(known.family_of(cls, "models"))
    )


def _run(model: nn.Module, stock: Callable[..., Tensor], *args: Tensor, **kwargs: object) -> Any:
    if [*map(type, args)] == [Tensor] and not (kwargs or torch.is_grad_enabled()):
        return runner.upscale_or_step_aside(model, functools.partial(stock, model), *args)
    return NotImplemented


RULE = edits.Override("upscaler", applies=_applies, method="forward", run=_run, is_known=lambda _: True)
