"""The norms' nodes. For a group norm, each strip is measured as it is made, and then gets the whole's moments."""

from typing import Any

import torch
from torch import Tensor

from ..ops.group_norm import GROUP_NORM, parts
from ..ops.rms_norm import RMS_NORM
from ..runtime.operands import widened
from .graph import Node, Read
from .products import deferred_bias
from .weights import Held


class Norm(Node):
    """In strips, a pass gives it a second input: the `Moments` of the first, or of that before it was padded."""

    is_cheap = True
    silu = False

    def __init__(self, source: Node, groups: int, weight: Held | None, bias: Held | None, eps: float) -> None:
        super().__init__([source], source.shape)
        self.groups, self.weight, self.bias, self.eps = groups, weight, bias, eps

    def awaited(self) -> list[Node]:
        last = self.inputs[-1]
        return [last, *last.inputs] if type(last) is Moments else [last]

    def reads(self, start: int, stop: int) -> list[Read]:
        return [(self.inputs[0], start, stop)]

    def joins(self) -> bool:
        return False

    def workspace(self, rows: int) -> int:
        return 0 if self.has_kernel() else parts.workspace(self.size(rows) // self.dtype.itemsize)

    def run(self, start: int, stop: int, pieces: list[list[Tensor]]) -> Tensor:
        (strips,), moments = pieces, self.inputs[-1]
        if type(moments) is not Moments:
            if self.has_kernel():
                weight, bias, left_out, *settings = self.operands(moments)
                tensors = self.laid_out(strips[0].to(self.dtype)), weight, bias, None, left_out
                return GROUP_NORM.run("auto", tensors, tuple(settings))
            moments = Moments(self)
            moments.run(start, stop, pieces)
        strips = [_as_picture(strip) for strip in strips]
        heights = [strip.shape[2] for strip in strips]
        shape = len(strips[0]), self.shape[1], sum(heights), strips[0].shape[3]
        y = torch.empty(shape, dtype=self.dtype, device=self.device, memory_format=self.layout())
        for strip, rows in zip(strips, y.split(heights, 2), strict=True):
            for i, normalise in enumerate(moments.normalisers):
                normalise(moments.readable(_sample(strip, i)), _sample(rows, i))
        return y if len(self.shape) == 4 else y.reshape(*shape[:2], -1, *self.shape[3:])

    def operands(self, source: Node) -> tuple[Any, ...]:
        weight, bias = (None if held is None else held.get() for held in (self.weight, self.bias))
        return weight, bias, deferred_bias(source), self.groups, self.eps * source.scale**2, self.silu


class Moments(Node):
    """Takes in a norm's input strip by strip, and makes no tensor. After the last, it has the `normalisers`."""

    def __init__(self, norm: Norm) -> None:
        (source,) = norm.inputs
        super().__init__([source], source.shape, norm.dtype)
        self.axis, self.height, self.by_rows, self.options = source.axis, source.height, True, norm.options
        self._groups, self._operands = norm.groups, norm.operands
        self._module: Any = GROUP_NORM.kernels[self.device.type] if norm.has_kernel() else parts
        self._measured: list[list[Tensor]] = []
        self.normalisers: list[parts.Normalise] = []

    def size(self, rows: int | None = None) -> int:
        return 0

    def joins(self) -> bool:
        return False

    def workspace(self, rows: int) -> int:
        return parts.workspace(super().size(rows) // self.dtype.itemsize) if self._module is parts else 0

    def run(self, start: int, stop: int, pieces: list[list[Tensor]]) -> Any:
        (source,), strips = self.inputs, [_as_picture(strip) for strip in pieces[0]]
        if start == 0:
            self._measured = [[] for _ in range(len(strips[0]))]
        for i, measured in enumerate(self._measured):
            for strip in strips:
                measured.append(
                    self._module.measure(self.readable(_sample(strip, i)), deferred_bias(source), self._groups)
                )
            measured[:] = self._module.condensed(measured)
        if stop == self.height:
            like, operands = self.readable(strips[0][:1, :, :1]), self._operands(source)
            self.normalisers = [self._module.normaliser(measured, like, *operands) for measured in self._measured]
            self._measured = []

    def readable(self, strip: Tensor) -> Tensor:
        """The kernels take a strip that is dense and channels-last, and that begins on a multiple of 16 bytes."""
        if self._module is parts:
            return strip
        strip = strip.to(self.dtype).contiguous(memory_format=torch.channels_last)
        is_askew = strip.data_ptr() % 16 and not strip.shape[1] * strip.element_size() % 16
        return strip.clone() if is_askew else strip


def _as_picture(x: Tensor) -> Tensor:
    return x if x.dim() == 4 else x.flatten(2)[..., None]


def _sample(x: Tensor, index: int) -> Tensor:
    return x if x.shape[0] == 1 else x[index : index + 1]


class RmsNorm(Node):
    """Of each pixel, times a `factor`. A pass may give it a `weight` for each channel, and a SiLU."""

    weight: Tensor | None = None
    silu = False

    def __init__(self, source: Node, eps: float, factor: float) -> None:
        super().__init__([source], source.shape)
        self.eps, self.factor = eps, factor
        self._weights: Tensor | None = None

    def workspace(self, rows: int) -> int:
        return 0 if self.has_kernel() else 8 * self.size(rows) // self.dtype.itemsize

    def compute(self, start: int, stop: int, *inputs: Tensor) -> Tensor:
        if self._weights is None:
            weight = inputs[0].new_ones(self.shape[1]) if self.weight is None else self.weight.flatten()
            self._weights = weight.to(widened(self.dtype)) * self.factor
        x = inputs[0].to(self.dtype).contiguous(memory_format=self.layout())
        return RMS_NORM.run(self.options.backend, (x, self._weights), (self.eps, self.silu))
