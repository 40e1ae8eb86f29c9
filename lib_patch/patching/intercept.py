"""Answer a forward's calls of torch, without knowing what else that forward does.

Each call is answered at once, with just what was asked. So whatever the forward does before or after, it holds.
"""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from ..runtime import torch_compat


class Interceptor(TorchFunctionMode):
    def __init__(self, module: nn.Module, answers: dict[Any, Callable[..., Any]]) -> None:
        """By the function's name. Each takes the module, the function and its arguments. None leaves it to torch."""
        super().__init__()
        self.module, self._answers = module, answers

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function, kwargs, y = torch_compat.own_function(function), kwargs or {}, None
        answer = self._answers.get(getattr(function, "__name__", None))
        if answer and torch_compat.is_own(function) and torch_compat.are_plain(types):
            with torch_compat.without_function_modes():
                y = answer(self.module, function, *args, **kwargs)
        return function(*args, **kwargs) if y is None else y


class Arguments(tuple[Any, ...]):
    """For a hook before a forward to return. They hold a mode until `end`, or until Ctrl+C has unwound the call."""

    mode: Interceptor

    def answered(self, module: nn.Module, answers: dict[Any, Callable[..., Any]]) -> "Arguments":
        self.mode = Interceptor(module, answers).__enter__()
        return self

    def __del__(self) -> None:
        if torch_compat.function_mode() is self.mode:
            self.mode.__exit__(None, None, None)


def end(module: nn.Module, *_: Any) -> None:
    if type(mode := torch_compat.function_mode()) is Interceptor and mode.module is module:
        mode.__exit__(None, None, None)
