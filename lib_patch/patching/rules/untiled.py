"""Hand an upscaler's calls to the runner, where `apply` was asked for low memory."""

import functools
from typing import Any

import torch
from torch import Tensor

from ... import runner
from .. import edits, known


def _applies(module: Any, options: edits.Options) -> bool:
    """Only `low_memory=True` asks for this. A host that calls the model on tiles would gain nothing."""
    cls = edits.stock_class(module)
    return bool(options.low_memory and options.fuse and known.family_of(cls, "upscalers")) and (
        hasattr(module, "hyperparameters") or bool(known.family_of(cls, "models"))
    )


def _run(model: Any, stock: Any, *args: Any, **kwargs: Any) -> Any:
    if [*map(type, args)] == [Tensor] and not (kwargs or torch.is_grad_enabled()):
        return runner.upscale_or_step_aside(model, functools.partial(stock, model), *args)
    return NotImplemented


RULE = edits.Override("upscaler", applies=_applies, method="forward", run=_run, is_known=lambda _: True)
