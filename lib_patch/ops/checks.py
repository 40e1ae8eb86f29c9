"""Check the arguments of the public operations. Each check raises a TypeError or ValueError that names the argument."""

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
    """Check that an optional tensor has this shape, and is on the device of `x`."""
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


def choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if not isinstance(value, _SIMPLE) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def number(name: str, value: float) -> None:
    if type(value) is not float and not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, not {value}")


def eps(value: float) -> None:
    number("eps", value)
    if value < 0:
        raise ValueError(f"eps must not be negative, not {value}")


def _pair(name: str, value: object) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list):
        return value, value
    if len(value) != 2:
        raise ValueError(f"{name} must be one number or (x, y), not {value}")
    return value[0], value[1]


def factors(name: str, value: object) -> tuple[int, int]:
    x, y = _pair(name, value)
    for factor in (x, y):
        count(name, factor)
        if factor >= 2**31:
            raise ValueError(f"{name} must be below 2^31, not {factor}")
    return int(x), int(y)


def scales(value: object) -> tuple[float, float]:
    x, y = _pair("scale", value)
    for scale in (x, y):
        number("scale", scale)
        if scale <= 0:
            raise ValueError(f"scale must be above 0, not {scale}")
    return float(x), float(y)


def padding(value: object) -> tuple[int, ...]:
    """Return (x0, x1, y0, y1)."""
    if not isinstance(value, tuple | list) or not all(type(pad) is int or isinstance(pad, Integral) for pad in value):
        raise TypeError(f"pad must be a tuple of ints, not {value!r}")
    if len(value) not in (2, 4) or max(map(abs, value)) >= 2**31:
        raise ValueError(f"pad must be (before, after) or (x0, x1, y0, y1), each below 2^31, not {value}")
    return tuple(map(int, value)) * (4 // len(value))


def groups(num_groups: int, channels: int) -> None:
    count("num_groups", num_groups)
    if channels % num_groups:
        raise ValueError(f"num_groups ({num_groups}) must divide the number of channels ({channels})")


def images(name: str, value: Tensor) -> None:
    tensor(name, value)
    if value.dim() != 4:
        raise ValueError(f"{name} must have the shape (N, C, H, W), not {tuple(value.shape)}")


def channels_first(x: Tensor) -> None:
    tensor("x", x)
    if x.dim() < 2:
        raise ValueError(f"x must have the shape (N, C, ...), not {tuple(x.shape)}")
