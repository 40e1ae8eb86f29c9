"""Record the calls that give a view, a copy or a cast, and answer those that ask nothing of the values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..runtime import torch_compat
from . import looks
from .graph import Map
from .later import Handle, Later

Handler = Callable[..., Any]
"""Takes the recorder, torch's function and its arguments. NotImplemented leaves the call to torch."""
_MARKS = (2, 3, 5, 7, 11, 13, 17, 19)


def _viewed(recorder: Any, x: Later, look: Tensor, **facts: Any) -> Later:
    """`look` is what the call made of the tensor's own. Where that is a copy, so is ours."""
    buffer, before, views = x.fastnorm_handle
    handle = Handle(buffer, look, (*views, {"shape": look.shape, **facts}) if facts else views)
    if look is before:
        return x
    return recorder.later(handle) if torch_compat.share_memory(look, before) else recorder.new(handle.node(), look)


def _same(recorder: Any, function: Any, x: Later, *args: Any, **kwargs: Any) -> Any:
    return _viewed(recorder, x, function(x.fastnorm_handle.look, *args, **kwargs))


def _reshape(recorder: Any, function: Any, x: Later, *args: Any, **kwargs: Any) -> Any:
    before = x.fastnorm_handle.look
    look = function(before, *args, **kwargs)
    if look.dtype is not before.dtype:
        return NotImplemented
    if look.shape == before.shape:
        return _viewed(recorder, x, look)
    by_samples = look.dim() > 0 and look.shape[:1] == before.shape[:1]
    return _viewed(recorder, x, look, by_samples=by_samples)


def _permute(recorder: Any, function: Any, x: Later, *args: Any, **kwargs: Any) -> Any:
    before = x.fastnorm_handle.look
    look, marked = function(before, *args, **kwargs), torch.empty(_MARKS[: before.dim()], device=looks.META)
    order = tuple(map(_MARKS.index, function(marked, *args, **kwargs).shape))
    if len(order) != before.dim():
        return NotImplemented
    return _viewed(recorder, x, look, order=order, by_samples=order[:1] == (0,))


def _index(recorder: Any, _: Any, x: Later, index: Any) -> Any:
    items, before = index if type(index) is tuple else (index,), x.fastnorm_handle.look
    bounds = [
        bound for item in items for bound in ((item.start, item.stop, item.step) if type(item) is slice else (item,))
    ]
    if not all(bound is None or bound is ... or type(bound) is int for bound in bounds):
        return NotImplemented
    look = before[index]
    if not look.numel():
        return NotImplemented
    if (look.shape, look.stride()) == (before.shape, before.stride()):
        return _viewed(recorder, x, look)
    by_samples = look.shape[:1] == before.shape[:1] and all(item is ... or type(item) is slice for item in items)
    return _viewed(recorder, x, look, is_indexed=True, index=index, by_samples=by_samples)


def _narrow(recorder: Any, function: Any, x: Later, dim: int, start: int, length: int) -> Any:
    look = x.fastnorm_handle.look
    function(look, dim, start, length)  # which checks them
    start %= look.shape[dim]
    return _index(recorder, None, x, (*[slice(None)] * (dim % look.dim()), slice(start, start + length)))


def _split(recorder: Any, function: Any, x: Later, sizes: Any, dim: int = 0) -> Any:
    lengths = [part.shape[dim] for part in function(x.fastnorm_handle.look, sizes, dim)]
    if not all(lengths):
        return NotImplemented
    return tuple(_narrow(recorder, Tensor.narrow, x, dim, sum(lengths[:i]), n) for i, n in enumerate(lengths))


def _blank(thing: Any) -> Any:
    return thing.fastnorm_handle.blank() if type(thing) is Later else thing


def cast(recorder: Any, function: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """Trying the call on an empty tensor tells what it asks for."""
    blank = _blank(x)
    y = function(blank, *map(_blank, args), **{name: _blank(value) for name, value in kwargs.items()})
    if type(x) is not Later or not isinstance(y, Tensor):
        return y
    if "memory_format" in kwargs or y.device != blank.device or y.dtype not in recorder.DTYPES:
        return NotImplemented
    if y is blank:
        return x
    source = x.fastnorm_handle.node()
    node = Map(lambda y: y, [source], source.shape, name="cast", linear_in=(0,), dtype=y.dtype)
    return recorder.new(node, looks.cast(x.fastnorm_handle.look, y.dtype))


def _ask_form(_: Any, function: Any, x: Later, *args: Any, **kwargs: Any) -> Any:
    return function(x.fastnorm_handle.look, *args, **kwargs)


def _ask_place(_: Any, function: Any, x: Later, *args: Any, **kwargs: Any) -> Any:
    return function(x.fastnorm_handle.blank(), *args, **kwargs)


def _equals(_: Any, __: Any, x: Later, other: Any) -> Any:
    """A cache of frames may hold a word in place of a tensor."""
    return False if type(other) is str else NotImplemented


def _like(_: Any, function: Any, x: Later, *args: Any, **kwargs: Any) -> Any:
    """From a tensor with stock's strides, so that random numbers fall as they would in stock."""
    look = x.fastnorm_handle.look
    return function(x.fastnorm_handle.blank().new_empty_strided(look.shape, look.stride()), *args, **kwargs)


HANDLERS: dict[Handler, str] = {
    _same: "contiguous clone detach data",
    _reshape: "view reshape flatten unflatten squeeze unsqueeze",
    _permute: "permute transpose swapaxes movedim mT",
    _index: "__getitem__",
    _narrow: "narrow",
    _split: "split chunk",
    _ask_form: "shape size dim ndim ndimension numel nelement __len__ stride is_contiguous storage_offset dtype layout "
    "is_floating_point is_complex element_size itemsize nbytes requires_grad grad_fn is_sparse is_nested is_quantized",
    _ask_place: "device get_device is_cpu is_cuda is_meta is_mps is_xpu new_empty new_zeros new_ones new_full",
    _equals: "__eq__",
    _like: "empty_like zeros_like ones_like full_like rand_like randn_like",
}
