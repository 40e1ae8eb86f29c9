"""Run a stage on whole pictures. Each function takes its input out of a list, so that it can free it early."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from .arithmetic import Arithmetic, Conv, Norm, attend


def first(how: Arithmetic, held: list[Tensor], conv: Any) -> Tensor:
    x = held.pop()
    return Conv(how, conv, how.scale)(x if how.scale == 1 else x * how.scale)


def block(how: Arithmetic, held: list[Tensor], norm1: Any, conv1: Any, norm2: Any, conv2: Any, shortcut: Any) -> Tensor:
    x, inner, skip = held.pop(), Conv(how, conv1), shortcut and Conv(how, shortcut, how.scale)
    h = Norm(how, norm1, how.scale)(x)
    x = skip.without_bias(x) if skip else x
    h = inner.without_bias(h)
    h = Norm(how, norm2, 1)(h, inner.left_out)
    return Conv(how, conv2, how.scale, scales_input=True).plus(h, x, skip and skip.left_out)


def attention(how: Arithmetic, held: list[Tensor], *layers: Any) -> Tensor:
    return attend(how, held.pop(), *layers)


def double(how: Arithmetic, held: list[Tensor], conv: Any) -> Tensor:
    return Conv(how, conv, how.scale).doubled(held.pop())


def halve(how: Arithmetic, held: list[Tensor], conv: Any) -> Tensor:
    return Conv(how, conv, how.scale)(functional.pad(held.pop(), (0, 1, 0, 1)))


def last(how: Arithmetic, held: list[Tensor], norm: Any, conv: Any) -> Tensor:
    return Conv(how, conv)(Norm(how, norm, how.scale)(held.pop()))
