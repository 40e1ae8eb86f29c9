"""Tell torch's own functions from those that someone has put in their place."""

from types import BuiltinFunctionType, FunctionType
from typing import Any

from torch.nn import Dropout, Identity, Sequential, SiLU, functional

_TORCH_PACKAGES = ("torch.nn", "torch.nn.modules")
_verified: list[Any] = [None]


def is_torchs(function: Any, name: str) -> bool:
    """Whether this is still the function that torch gave that name."""
    if type(function) is FunctionType:
        return function.__code__.co_name == name and function.__globals__.get("__package__") in _TORCH_PACKAGES
    return type(function) is BuiltinFunctionType and function.__name__ == name


def has_torchs_forward(cls: Any) -> bool:
    """For one of torch's layers. The name tells its forward from another layer's."""
    forward = cls.forward
    return is_torchs(forward, "forward") and forward.__qualname__[:-8] in (cls.__name__, cls.__base__.__name__)


def has_torchs_small_layers() -> bool:
    """Whether nobody has replaced the code of Sequential, SiLU, Dropout or Identity, which a fused block skips."""
    found = Sequential.forward, SiLU.forward, Dropout.forward, Identity.forward, functional.silu, functional.dropout
    if found != _verified[0]:
        if not all(map(has_torchs_forward, (Sequential, SiLU, Dropout, Identity))):
            return False
        if not (is_torchs(functional.silu, "silu") and is_torchs(functional.dropout, "dropout")):
            return False
        _verified[0] = found
    return True
