"""Step in beneath a layer's forward, where it calls torch, without knowing what else that forward does.

Hosts merge LoRAs and cast weights in their wrappers on `forward`, so it has to run, and only once. It is handed a
`StandIn` for its input, and torch tells us of each call that this takes part in. The call that we wait for is answered
by a fused kernel, and the forward gets a second stand-in for the result. If that comes back untouched, the fused
answer counts. As soon as anything else touches either, they all take the values that stock would have given them.
"""

import functools
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..runtime import layout, torch_compat

Handler = Callable[..., Tensor | None]
UPCAST = "upcast"
_NOTHING = torch.empty(0, device="cpu")  # backs a value yet to be made, so that native code cannot read a wrong one
_FUNCTIONALS = dict(vars(functional))


class Interception:
    """One call of a layer. Both handlers take torch's function and its arguments, and return None to pass.

    `plain` gets the real input, and computes what the function does. `fused` gets the stand-in, and computes more.
    With `keeps_layout`, a circular padding on the way leaves a channels-last input so.
    """

    __slots__ = ("deferred", "fused", "is_touched", "keeps_layout", "plain")

    def __init__(self, plain: Handler | None, fused: Handler | None = None, keeps_layout: bool = False) -> None:
        self.plain, self.fused, self.keeps_layout, self.is_touched = plain, fused, keeps_layout, False
        self.deferred: list[weakref.ref[StandIn]] = []

    def alias(self, x: Tensor) -> "StandIn":
        stand_in: Any = x.as_subclass(StandIn)
        stand_in.call, stand_in.value, stand_in.dtype, stand_in.device = self, x, x.dtype, x.device
        return stand_in

    def defer(self, make: Callable[[], Tensor], dtype: torch.dtype, device: torch.device) -> "StandIn":
        stand_in: Any = _NOTHING.as_subclass(StandIn)
        stand_in.call, stand_in.make, stand_in.dtype, stand_in.device = self, make, dtype, device
        self.deferred.append(weakref.ref(stand_in))
        return stand_in

    def run(
        self, forward: Callable[[Tensor], Any], x: Tensor, before: Callable[[], Tensor] | None = None
    ) -> tuple[Any, bool]:
        """Return the forward's result, and whether `fused` made it. Its input is `x`, or what `before` makes of it."""
        y: Any = forward(self.alias(x) if before is None else self.defer(before, x.dtype, x.device))
        is_fused = False
        if type(y) is StandIn:
            is_fused = y.call is self and not self.is_touched and y.answer is not None and y.answer.dtype == y.dtype
            y = y.answer if is_fused else y.touch()
        self.settle()  # any that the forward has kept
        self.plain = None
        return y, is_fused

    def settle(self) -> None:
        self.fused, self.is_touched = None, True
        while self.deferred:
            if (stand_in := self.deferred.pop(0)()) is not None:
                stand_in.resolve()


class StandIn(Tensor):
    dtype: Any = None  # these two can be read without touching it
    device: Any = None
    call: Interception
    make: Any = None
    value: Any = None
    answer: Any = None
    """For a result: what the fused kernel gave."""
    steps: tuple[Any, ...] = ()
    """For an input: what the forward has done to it so far. Each is UPCAST, or the sizes of a circular padding."""

    def resolve(self) -> Tensor:
        if self.value is None:
            self.value, self.make = self.make(), None
        return self.value

    def touch(self) -> Tensor:
        self.call.settle()
        return self.resolve()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.touch(), name)

    def float(self, *args: Any, **kwargs: Any) -> Any:
        return self.to(torch.float32, *args, **kwargs)

    def type(self, *args: Any, **kwargs: Any) -> Any:
        cast = self._cast(*args) if len(args) == 1 and not kwargs else None
        return self.touch().type(*args, **kwargs) if cast is None else cast

    def to(self, *args: Any, **kwargs: Any) -> Any:
        cast = self._cast(*args) if len(args) == 1 and not kwargs else None
        return super().to(*args, **kwargs) if cast is None else cast

    def _cast(self, dtype: Any) -> "StandIn | None":
        """GroupNorm32 wraps its norm in two copies, to float32 and back. The kernel needs neither."""
        if dtype is self.dtype:
            return self
        wanted = (self.call.fused and torch.float32) if self.answer is None else self.answer.dtype
        if self.call.is_touched or dtype is not wanted or dtype is None:
            return None
        return self._derive(lambda: self.resolve().to(dtype), dtype, UPCAST)

    def _derive(self, make: Callable[[], Tensor], dtype: torch.dtype, step: Any) -> "StandIn":
        derived = self.call.defer(make, dtype, self.device)
        derived.answer, derived.steps = self.answer, (*self.steps, step)
        return derived

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        x, kwargs = args[0] if args else None, kwargs or {}
        if not isinstance(x, StandIn) or x.answer is not None:
            return _on_real_values(function, args, kwargs)
        call = x.call
        if call.fused is not None and (answer := call.fused(function, *args, **kwargs)) is not None:
            dtype = x.dtype if UPCAST in x.steps else answer.dtype
            result = call.defer(lambda: _unfused(function, args, kwargs), dtype, x.device)
            call.fused, result.answer = None, answer
            return result
        wraps_around = function is functional.pad and kwargs == {"mode": "circular", "value": None}
        if wraps_around and len(args[1]) == 4 and not call.is_touched:
            pad = layout.wrap_around if call.keeps_layout else functools.partial(torch_compat.PAD, mode="circular")
            return x._derive(lambda: pad(x.resolve(), args[1]), x.dtype, tuple(args[1]))
        return _unfused(function, args, kwargs)


def _unfused(function: Any, args: Any, kwargs: Any) -> Any:
    x, plain = args[0].touch(), args[0].call.plain
    y = None if plain is None else plain(function, x, *args[1:], **kwargs)
    return _on_real_values(function, args, kwargs) if y is None else y


def _on_real_values(function: Any, args: Any, kwargs: Any) -> Any:
    if isinstance(function, FunctionType) and function.__globals__ is not vars(functional):
        # Torch's function reports whatever now bears its name. If that is someone's wrapper, it is running already.
        names = (name for name in _FUNCTIONALS if vars(functional).get(name) is function)
        function = next(map(_FUNCTIONALS.get, names), function)
    args, kwargs = torch_compat.tree_map_only(StandIn, StandIn.touch, (args, kwargs))
    return function(*args, **kwargs)
