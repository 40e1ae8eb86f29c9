"""With `low_memory=True`, an upscaler runs in strips."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from .. import edits, known, untiled
from .runner import PROGRESS


def _applies(module: Any, options: edits.Options) -> bool:
    cls = edits.stock_class(module)
    return bool(options.low_memory and options.fuse and known.family_of(cls, "upscalers")) and (
        hasattr(module, "hyperparameters") or bool(known.family_of(cls, "models"))
    )


def _run(model: Any, stock: Any, *args: Any, **kwargs: Any) -> Any:
    if [*map(type, args)] == [Tensor] and not (kwargs or torch.is_grad_enabled()):
        call = functools.partial(stock, model)
        with contextlib.suppress(untiled.Refusal):
            return untiled.upscale(model, call, *args, progress=PROGRESS.get(model), low_memory=True, to_ram=False)
    return NotImplemented


RULE = edits.Override("upscaler", _applies, "forward", _run, lambda _: True)
