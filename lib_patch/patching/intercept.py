"""Intercept a forward's calls of torch, without knowing what else that forward does.

Each call is answered at once, with just what was asked, so the answer is right whatever the forward does around it.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from ..runtime import torch_compat

Answers = Mapping[Any, Callable[..., object]]
"""A stand-in for each of torch's functions, by name. A stand-in takes the module, the function and its arguments, and
returns None to leave the call to torch.
"""


class Interceptor(TorchFunctionMode):
    """A function mode that sends the calls of torch inside one module's forward to stand-ins."""

    def __init__(self, module: nn.Module, answers: Answers) -> None:
        super().__init__()
        self.module, self._answers = module, answers

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: Iterable[type],
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> Any:
        function, kwargs, y = torch_compat.own_function(function), kwargs or {}, None
        answer = self._answers.get(getattr(function, "__name__", None))
        if answer and torch_compat.is_own(function) and torch_compat.are_plain(types):
            with torch_compat.without_function_modes():
                y = answer(self.module, function, *args, **kwargs)
        return function(*args, **kwargs) if y is None else y


class Arguments(tuple[Any, ...]):
    """A forward's arguments, as a pre-hook returns them.

    They keep an interceptor active until `end` runs, or until Ctrl+C has unwound the call and freed them.
    """

    mode: Interceptor

    def answered(self, module: nn.Module, answers: Answers) -> "Arguments":
        self.mode = Interceptor(module, answers).__enter__()
        return self

    def __del__(self) -> None:
        if torch_compat.function_mode() is self.mode:
            self.mode.__exit__(None, None, None)


def end(module: nn.Module, *_: object) -> None:
    """Stop intercepting the module's calls. This may serve as a forward hook."""
    if type(mode := torch_compat.function_mode()) is Interceptor and mode.module is module:
        mode.__exit__(None, None, None)
