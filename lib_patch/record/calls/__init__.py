"""The calls of torch that a record knows. Each has a *handler*, which adds nodes to the graph in place of computing.

A handler works out the shape, dtype and layout that stock's result would have. It returns NotImplemented for whatever
it is not sure of, bad input included, and torch then gets the call. Its parameters have torch's names, because a model
may pass them by keyword.
"""

from collections.abc import Callable
from typing import Any

from ...runtime import shortage
from ..tape import Tape
from . import attention, norms, pointwise, products, sizes, views, writes
from .common import BEGINNINGS, HANDLERS, device_of_draw
from .writes import reads_the_output

__all__ = [
    "BEGINNINGS",
    "device_of_draw",
    "norms",
    "pointwise",
    "products",
    "reads_the_output",
    "record",
    "sizes",
    "views",
]


def record(tape: Tape, name: str, function: Callable[..., Any], args: Any, kwargs: Any, in_place: bool) -> Any:
    """Return the result of a call, with placeholders for its tensors, or NotImplemented if it cannot be recorded."""
    try:
        if in_place and name not in writes.NAMES:
            return writes.in_place(tape, name, function, args, kwargs)
        y = HANDLERS[name](tape, function, *args, **kwargs) if name in HANDLERS else NotImplemented
    except (TypeError, ValueError, LookupError, AttributeError, ZeroDivisionError, RuntimeError) as error:
        if shortage.has_run_out(error):
            raise
        # The handler does not take these arguments. Torch says what is wrong with them, if anything.
        return NotImplemented
    return attention.on_scores(tape, name, function, args, kwargs) if y is NotImplemented else y
