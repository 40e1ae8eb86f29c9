"""Answer a forward's call of torch, without knowing what else that forward does.

The forward gets an `Alias`, which has its input's memory and values. Torch tells us of each call that this takes part
in, and each is answered at once with just what was asked. So whatever the forward does before or after, it holds.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional

from ..runtime import torch_compat

Answer = Callable[..., Tensor | None]
"""Takes torch's function and its arguments. None leaves the call to torch."""
_CASTS = (Tensor.to, Tensor.type, Tensor.float, Tensor.half)


class Alias(Tensor):
    value: Tensor
    answer: Answer

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first: Any = args[0] if args else None
        args, kwargs = [*map(plain, args)], {name: plain(value) for name, value in (kwargs or {}).items()}
        y = first.answer(function, *args, **kwargs) if type(first) is Alias else None
        if y is None:
            y = torch_compat.own_function(function)(*args, **kwargs)
        is_still_the_input = type(first) is Alias and (function in _CASTS or function is functional.pad)
        return alias(y, first.answer) if is_still_the_input and isinstance(y, Tensor) else y

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value, name)


def alias(x: Tensor, answer: Answer) -> Tensor:
    made = torch_compat.as_subclass(x, Alias)
    made.value, made.answer = x, answer
    return made


def plain(thing: Any) -> Any:
    """With the tensors themselves in place of aliases."""
    if type(thing) is Alias:
        return thing.value
    return type(thing)(map(plain, thing)) if type(thing) in (list, tuple) else thing
