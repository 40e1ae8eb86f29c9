"""Step in beneath a layer's forward, where it calls torch, without knowing what else that forward does.

Hosts merge LoRAs and cast weights in their wrappers on `forward`, so it has to run, and only once. It is handed a
`StandIn` for its input, and torch tells us of each call that this takes part in. The call that we wait for is answered
by a fused kernel, and the forward gets a second stand-in for the result. If that comes back untouched, the fused
answer counts. As soon as anything else touches either, they all take the values that stock would have given them.

A UNet step makes over a hundred such calls, and a fast card waits for them. So the usual path is short, and reuses
its objects: making a tensor costs as much as the rest of it.
"""

import weakref
from collections.abc import Callable
from sys import getrefcount
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..runtime import layout, torch_compat

Steps = tuple[Any, ...]
"""What the forward has done to a stand-in so far. Each is a dtype that it cast to, or a circular padding's sizes."""
_RESULT = "result"  # the first step of those that stand for the result
_NOTHING = torch.empty(0, device="cpu")  # backs a stand-in, so that native code cannot read a wrong value from it
_CIRCULAR = ({"mode": "circular", "value": None}, {"mode": "circular"})  # the second is torch 2.1's
_FUNCTIONALS = dict(vars(functional))


class Interception:
    """A subclass says what to do with one kind of call. An instance serves one call of a layer at a time."""

    __slots__ = ("answer", "derived", "input", "is_open", "request", "result", "spare", "terms", "x")
    idle: list[Any]
    x: Any
    terms: Any
    """Whatever the subclass needs to know of this call."""
    answer: Any
    request: Any
    """The call that was answered: the function, the steps of its input, and its other arguments."""

    def __init_subclass__(cls) -> None:
        cls.idle = []

    def __init__(self) -> None:
        self.input: Any = _stand_in(self, ())
        self.result: Any = _stand_in(self, (_RESULT,))
        self.spare: Any = _stand_in(self, ())  # its count of references is that of one which nobody has kept
        self.derived: list[weakref.ref[StandIn]] = []
        self.answer, self.is_open = None, True

    def fused(self, function: Any, steps: Steps, *args: Any, **kwargs: Any) -> Tensor | None:
        """What `function` makes of the input after `steps`, and more; or None. `args` are those after the input."""

    def plain(self, function: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        """Just what `function` makes of `x`; or None to leave it to torch."""

    def make_input(self) -> Tensor:
        """What stock would hand to the forward."""
        return self.x

    def pad(self, x: Tensor, sizes: tuple[int, ...]) -> Tensor:
        return layout.wrap_around(x, sizes)

    def after(self, steps: Steps, x: Tensor) -> Tensor:
        for step in steps:
            x = x.to(step) if isinstance(step, torch.dtype) else self.pad(x, step)
        return x

    @classmethod
    def run(cls, forward: Callable[[Tensor], Any], x: Tensor, terms: Any) -> tuple[Any, bool]:
        """Return the forward's result, and whether `fused` made it. No gradient may be wanted."""
        try:
            call = cls.idle.pop()
        except IndexError:
            call = cls()
        call.x, call.terms = x, terms
        y = forward(call.input)
        answer = call.answer
        if y is call.result and call.is_open and not call.derived:
            is_fused = True
        else:
            is_fused = type(y) is StandIn and y.call is call and y.is_answer()
        y = answer if is_fused else y.touch() if type(y) is StandIn else y
        is_free = getrefcount(call.input) == getrefcount(call.result) == getrefcount(call.spare)
        if (
            is_free
            and call.is_open
            and not (call.derived and any(reference() is not None for reference in call.derived))
        ):
            call.x = call.terms = call.answer = call.request = None
            call.derived.clear()
            cls.idle.append(call)
        else:
            call.settle()
        return y, is_fused

    @classmethod
    def alias(cls, x: Tensor, terms: Any) -> Tensor:
        """An input for a forward that someone else will call, or that autograd follows. Only `plain` is asked."""
        call = object.__new__(cls)
        call.terms, call.is_open = terms, False
        stand_in = _stand_in(call, (), x)
        stand_in.value = x
        return stand_in

    def settle(self) -> None:
        """Give every stand-in its value, now, before the forward can change what that is made from."""
        if not self.is_open:
            return
        self.is_open = False
        x = self.input.value = self.make_input()
        if self.answer is not None:
            function, steps, args, kwargs = self.request
            self.result.value = self.unfused(function, self.after(steps, x), args, kwargs)
        for stand_in in (reference() for reference in self.derived):
            if stand_in is not None:
                is_result = stand_in.steps[0] is _RESULT
                stand_in.value = self.after(stand_in.steps[is_result:], self.result.value if is_result else x)
        self.input = self.result = self.spare = self.x = self.answer = self.request = None  # which ends the cycle

    def unfused(self, function: Any, x: Tensor, args: Any, kwargs: Any) -> Any:
        y = self.plain(function, x, *args, **kwargs)
        return _on_real_values(function, (x, *args), kwargs) if y is None else y


class StandIn(Tensor):
    call: Interception
    steps: Steps
    value: Any = None

    @property
    def dtype(self) -> Any:  # type: ignore[override]
        """This and the device can be read without touching it."""
        if self.value is not None:
            return self.value.dtype
        is_result = self.steps[:1] == (_RESULT,)
        steps = (*self.call.request[1], *self.steps) if is_result else self.steps
        casts = [step for step in steps if isinstance(step, torch.dtype)]
        return casts[-1] if casts else (self.call.answer if is_result else self.call.x).dtype

    @property
    def device(self) -> Any:  # type: ignore[override]
        return (self.call.x if self.value is None else self.value).device

    def is_answer(self) -> bool:
        return self.call.is_open and self.steps[:1] == (_RESULT,) and self.dtype == self.call.answer.dtype

    def touch(self) -> Tensor:
        self.call.settle()
        return self.value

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
        if self.call.is_open and dtype is (self.call.answer.dtype if self is self.call.result else torch.float32):
            return self._derive(dtype)
        return None

    def _derive(self, step: Any) -> "StandIn":
        derived = _stand_in(self.call, (*self.steps, step))
        self.call.derived.append(weakref.ref(derived))
        return derived

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        x, kwargs = args[0] if args else None, kwargs or {}
        if type(x) is not StandIn:
            return _on_real_values(function, args, kwargs)
        call, rest = x.call, args[1:]
        if call.is_open and call.answer is None:
            answer = call.fused(function, x.steps, *rest, **kwargs)
            if answer is not None and call.is_open:
                call.answer, call.request = answer, (function, x.steps, rest, kwargs)
                return call.result
        if function is functional.pad and kwargs in _CIRCULAR and len(rest[0]) == 4:
            if call.is_open and call.answer is None:
                return x._derive(tuple(rest[0]))
            return call.alias(call.pad(x.touch(), rest[0]), call.terms)
        return call.unfused(function, x.touch(), rest, kwargs)


def _stand_in(call: Interception, steps: Steps, backing: Tensor = _NOTHING) -> StandIn:
    stand_in: Any = torch_compat.as_subclass(backing, StandIn)
    stand_in.call, stand_in.steps = call, steps
    return stand_in


def _on_real_values(function: Any, args: Any, kwargs: Any) -> Any:
    if isinstance(function, FunctionType) and function.__globals__ is not vars(functional):
        # Torch's function reports whatever now bears its name. If that is someone's wrapper, it is running already.
        names = (name for name in _FUNCTIONALS if vars(functional).get(name) is function)
        function = next(map(_FUNCTIONALS.get, names), function)
    args, kwargs = torch_compat.tree_map_only(StandIn, StandIn.touch, (args, kwargs))
    return function(*args, **kwargs)
