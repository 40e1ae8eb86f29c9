"""Argument checks. Each raises a TypeError or ValueError that names the argument."""

import math
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_SIMPLE = (str, bool, type(None))


def tensor(name: str, value: Tensor) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.dtype not in _DTYPES:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, not {value.dtype}")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} must be an ordinary dense tensor")


def companion(name: str, value: Tensor | None, shape: tuple[int, ...], x: Tensor) -> None:
    """An optional tensor that goes with `x`."""
    if value is None:
        return
    tensor(name, value)
    if value.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, not {tuple(value.shape)}")
    if value.device != x.device:
        raise ValueError(f"{name} is on {value.device}, but x is on {x.device}")


def count(name: str, value: int) -> None:
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, Integral)):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")


def choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if not isinstance(value, _SIMPLE) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def eps(value: float) -> None:
    if type(value) is not float and not isinstance(value, Real):
        raise TypeError(f"eps must be a number, not {type(value).__name__}")
    if not 0 <= value < math.inf:
        raise ValueError(f"eps must be finite and not negative, not {value}")


def groups(num_groups: int, channels: int) -> None:
    count("num_groups", num_groups)
    if channels % num_groups:
        raise ValueError(f"num_groups ({num_groups}) must divide the number of channels ({channels})")


def norm_input(x: Tensor, num_groups: int) -> None:
    tensor("x", x)
    if x.dim() < 2:
        raise ValueError(f"x must have the shape (N, C, ...), not {tuple(x.shape)}")
    groups(num_groups, x.shape[1])
    if x.numel() == num_groups:
        raise ValueError(
            f"x of shape {tuple(x.shape)} is too small for {num_groups} groups: "
            "batch x channels per group x pixels must exceed 1"
        )
