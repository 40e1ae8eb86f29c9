"""Tell torch's own functions from those that an extension has put in their place."""

from types import BuiltinFunctionType, FunctionType
from typing import Any

from torch.nn import Dropout, Identity, Sequential, SiLU, functional

_TORCH_PACKAGES = ("torch.nn", "torch.nn.modules")
_verified: list[Any] = [None]


def is_torchs(function: object, name: str) -> bool:
    """Return whether this is still the function to which torch gave that name."""
    if type(function) is FunctionType:
        return function.__code__.co_name == name and function.__globals__.get("__package__") in _TORCH_PACKAGES
    return type(function) is BuiltinFunctionType and function.__name__ == name


def has_torchs_forward(cls: Any) -> bool:
    """Return whether one of torch's layer classes still has its own forward, and not another layer's."""
    forward = cls.forward
    return is_torchs(forward, "forward") and forward.__qualname__[:-8] in (cls.__name__, cls.__base__.__name__)


def has_torchs_small_layers() -> bool:
    """Return whether Sequential, SiLU, Dropout and Identity, which a fused block skips, still run torch's code."""
    found = Sequential.forward, SiLU.forward, Dropout.forward, Identity.forward, functional.silu, functional.dropout
    if found != _verified[0]:
        if not all(map(has_torchs_forward, (Sequential, SiLU, Dropout, Identity))):
            return False
        if not (is_torchs(functional.silu, "silu") and is_torchs(functional.dropout, "dropout")):
            return False
        _verified[0] = found
    return True
