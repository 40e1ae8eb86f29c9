"""Give one module a forward of ours and leave its class alone, as A1111's LoRA and Tiling compare exact types."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

from ..ops import backends
from . import undo

_RUN = "_fastnorm_forward"


class Method:
    """A callable kept on a module. It holds the module weakly, as a cycle would keep an unloaded model in memory.

    Subclasses declare `__slots__`: only then does torch 2.1's compiler read `_module` and not fail to trace it.
    """

    def __init__(self, module: nn.Module) -> None:
        self._reference = weakref.ref(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._module,)

    @property
    def _module(self) -> Any:
        return self._reference()


class _Forward(Method):
    """An extension may keep it past `remove`; the class's forward then runs."""

    __slots__ = ()

    @property
    def __wrapped__(self) -> Callable[..., Any]:  # also gives `inspect` the real signature
        return type(self._module).forward.__get__(self._module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module
        run = None if backends.is_tracing() else vars(module).get(_RUN)
        return (run or type(module).forward)(module, *args, **kwargs)


def install(module: nn.Module, run: Callable[..., Any]) -> None:
    """Have `run(module, ...)` stand in for the forward.

    An extension's own forward there stays. If it wraps an earlier one of ours, as Hypertile's does, `run` still runs.
    """
    if "forward" not in vars(module):
        undo.set_attribute(module, "forward", _Forward(module))
    undo.set_attribute(module, _RUN, run)


def installed(module: nn.Module) -> Callable[..., Any] | None:
    return vars(module).get(_RUN) if isinstance(vars(module).get("forward"), _Forward) else None


def is_eager() -> bool:
    """No tracer is recording, and no hook watches every module."""
    return not (backends.is_tracing() or torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def is_unwatched(layer: nn.Module) -> bool:
    """Fusing skips this layer's call, which nobody must be waiting for."""
    hooked = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks
    return not hooked and ("forward" not in vars(layer) or isinstance(layer.forward, _Forward))
