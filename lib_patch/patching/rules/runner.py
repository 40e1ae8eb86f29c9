"""Hand one call of an encoder or a decoder to `record`, and note how that went."""

import contextlib
import functools
import inspect
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ... import record
from ...ops.dispatch import is_recorded
from ...ops.registry import OPERATIONS
from ...runtime import notices, shortage, torch_compat
from ...runtime.cuda import self_check
from .. import edits, filters
from . import channels_last

CHECK, WIDE_CHECK, STREAM_CHECK = "vae", "vae in float32", "parking"
"""The names of its parts of the self-check. The second runs only on a card that fails the first, as a GTX 16 may."""
PROGRESS: "weakref.WeakKeyDictionary[nn.Module, Callable[[float], object]]" = weakref.WeakKeyDictionary()
"""Not on the model, which may be pickled."""
MAKE_ROOM: "weakref.WeakKeyDictionary[nn.Module, Callable[[], object]]" = weakref.WeakKeyDictionary()
"""From a host that kept other models on the card, because of our `estimate`."""
LAST_RUNS: "weakref.WeakKeyDictionary[nn.Module, dict[str, Any]]" = weakref.WeakKeyDictionary()
"""As the status route's `last_decode`, but `by` is a file."""


def run(is_encoder: bool, model: Any, stock: Any, *args: Any, **kwargs: Any) -> Any:
    """The result of a patched model's own forward, or NotImplemented."""
    tensors, layers = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)], edits.modules_of(model)
    forward, options = functools.partial(stock, model, *args, **kwargs), functools.partial(_options, layers, is_encoder)
    try:
        return attempt(model, forward, tensors, options, MAKE_ROOM.get(model))
    finally:
        for layer in layers:
            filters.give_back(layer)


def run_video(vae: Any, part: Any, forward: Any, inputs: list[Tensor]) -> Any:
    """The same for a call of a whole video VAE, which runs that part."""

    def options() -> record.Options:
        is_last = channels_last.pays_on(inputs[0].device, inputs[0].dtype)
        progress = PROGRESS.get(part) or PROGRESS.get(vae)
        return _options([vae], part is vae.encoder)._replace(channels_last=is_last, progress=progress)

    return attempt(part, forward, inputs, options, MAKE_ROOM.get(part))


def attempt(
    model: Any, forward: Any, inputs: list[Tensor], options: Callable[[], record.Options], make_room: Any
) -> Any:
    """`forward()`, which runs that encoder or decoder, from a record; or NotImplemented."""
    reason: str | None = "its input is not a usual one, or is followed for gradients"
    if inputs and not (torch.is_grad_enabled() or is_recorded(*inputs)):
        device = inputs[0].device
        reason = obstacle(model, device, torch_compat.autocast_on(device) or inputs[0].dtype)
    if reason:
        LAST_RUNS[model] = {"why_not": reason}
        return NotImplemented
    try:
        if make_room:
            with contextlib.suppress(torch.cuda.OutOfMemoryError):
                return _recorded(model, forward, options(), device)
            make_room()
        return _recorded(model, forward, options(), device)
    except Stopped as stop:
        LAST_RUNS[model] = {"why_not": "it was stopped"}
        raise stop.args[0] from None
    except BaseException as error:
        LAST_RUNS[model] = {"why_not": f"the picture failed ({notices.one_line(error)})"}
        raise


def obstacle(model: Any, device: torch.device, dtype: torch.dtype) -> str | None:
    if any(map(torch_compat.is_compiled, edits.modules_of(model))):
        return "some of its layers are compiled"
    reason = self_check.obstacle(device, CHECK)
    return self_check.obstacle(device, WIDE_CHECK) if reason and dtype is torch.float32 else reason


def estimate(
    model: Any, shape: Any, ratio: int, device: torch.device, dtype: torch.dtype, low_memory: bool | None
) -> float:
    """The free memory in which one sample needs no parking. Infinite if the model will run its own steps.

    Its pictures are `ratio` times as wide as the input. Strips hold two pictures as wide as the outermost block at
    once, and the whole holds five. The figures for a video VAE are fitted to counts of Wan's.
    """
    if obstacle(model, device, dtype):
        return math.inf
    pixels = shape[-2] * shape[-1] * ratio**2
    if len(shape) == 5 and shape[2] > 1:
        return record.MARGIN * (3000 + 12 * shape[2]) * pixels * dtype.itemsize
    if len(shape) == 5:
        elements = 400 * pixels if low_memory is False else 40 * pixels + 6e4 * math.sqrt(pixels)
        return record.MARGIN * (elements + 32e6) * dtype.itemsize
    channels = min(model.conv_in.out_channels, model.conv_out.in_channels)
    pictures = 5.1 if low_memory is False else 2.1
    return record.MARGIN * (pictures * channels * pixels + 64e6) * dtype.itemsize


class Stopped(BaseException):
    """Carries the error of a caller's `progress` past the code that would try again."""


def _tell(progress: Callable[[float], object], done: float) -> None:
    try:
        progress(done)
    except record.GiveUp:
        raise
    except Exception as error:
        raise Stopped(error) from None


def for_a_run(options: record.Options, device: torch.device) -> record.Options:
    progress = options.progress and functools.partial(_tell, options.progress)
    return options._replace(progress=progress, streams=not self_check.obstacle(device, STREAM_CHECK))


def _recorded(model: Any, forward: Any, options: record.Options, device: torch.device) -> Any:
    outcome, options = record.Outcome(), for_a_run(options, device)._replace(name="the VAE")
    try:
        y = record.run(forward, options, outcome)
    except (RuntimeError, TypeError, AssertionError) as error:  # a refused launch, or code that needs a real tensor
        if shortage.has_run_out(error, surely=True):
            raise
        reason = notices.one_line(error)
    else:
        LAST_RUNS[model] = _described(outcome) | _loss(model, outcome, y)
        notices.post(CHECK, None)
        return y
    for operation in OPERATIONS.values():
        operation.forget()  # a kernel may have retired
    y = forward()  # if the input was at fault, this raises stock's own error
    LAST_RUNS[model] = {"why_not": reason}
    notices.post(CHECK, f"the VAE runs its own steps ({reason}).")
    return y


def _options(layers: list[Any], is_encoder: bool) -> record.Options:
    """The layers' own hooks are idle while a model is recorded, so this does their part."""
    chosen = vars(layers[0])[edits.RECORD]
    packers = {id(filters.peek(layer)): layer for layer in layers if layer.__dict__.get(edits.RECORD, {}).get("pack")}
    is_converted = chosen["channels_last"] and channels_last.is_new_to(layers[0])
    for conv in filter(channels_last.is_spatial, layers) if is_converted else ():
        channels_last.borrow(conv)
    backend = "naive" if chosen["backend"] == "naive" else "auto"
    progress = PROGRESS.get(layers[0])
    return record.Options(backend, chosen.get("low_memory"), is_converted, is_encoder, packers, progress=progress)


def _described(outcome: record.Outcome) -> dict[str, Any]:
    if outcome.dtype is None:
        return {"why_not": "its weights are of a kind that FastNorm cannot compute with"}
    if outcome.has_given_up:
        return {"why_not": "it was stopped"}
    facts = {
        name: getattr(outcome, name) for name in ("width", "height", "scaled", "strips", "bytes", "parked", "moved")
    }
    rung = "parked" if outcome.parked else "strips" if outcome.strips else "whole"
    return facts | {"rung": rung, "dtype": str(outcome.dtype).removeprefix("torch."), "why_not": None}


def _loss(model: Any, outcome: record.Outcome, y: Any) -> dict[str, Any]:
    """Which gain other code has cost, if any. Attention's small pictures cost nothing."""
    scaled = [file for _, is_scaled, file in outcome.shown if is_scaled]
    large = [file for size, _, file in outcome.shown if 4 * size > outcome.largest]
    if scaled and isinstance(y, Tensor) and y.isnan().any():
        return {"lost": "range", "by": scaled[0] or _hooks_file(model)}
    return {"lost": "memory", "by": large[0] or _hooks_file(model)} if large else {}


def _hooks_file(model: Any) -> str | None:
    """Code that only keeps a tensor makes no call that would give it away. It is taken to be a layer's hook."""
    hooks = (hook for layer in model.modules() for hook in torch_compat.hooks_of(layer))
    return next((file_of(hook) for hook in hooks if not isinstance(hook, edits.Hook)), None)


def file_of(function: Any) -> str | None:
    """Where a function, a method or a callable object was written."""
    function = function.func if isinstance(function, functools.partial) else function
    code = getattr(function if inspect.isroutine(function) else type(function).__call__, "__code__", None)
    return code and code.co_filename
