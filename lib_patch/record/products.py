"""The nodes that multiply by weights, and those that take in their biases."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..ops import widening
from ..ops.convolution import engines
from ..ops.convolution.call import Activation, Call, Epilogue
from ..ops.leaky import LEAKY
from ..ops.residual import RESIDUAL
from ..ops.upsample import double_and_convolve, doubling_pays
from ..runtime import layout, torch_compat
from . import pieces as cut
from .borders import cropped, enlarged
from .graph import Map, Node, Read
from .weights import Held


class Weighted(Node):
    linear_in = (0,)  # as the bias is given the result's scale
    defers_bias = False
    """Its one reader adds the bias. On a card, cuDNN would give the bias a pass of its own."""
    factor = 1.0
    """Of its result. It goes into the weight and the bias."""
    _weight: Tensor | None = None
    _bias: Tensor | None = None

    def __init__(self, source: Node, shape: Sequence[int], dtype: torch.dtype, weight: Held, bias: Held | None) -> None:
        super().__init__([source], shape, dtype)
        self.weight, self.bias = weight, bias

    def scaled_bias(self) -> Tensor | None:
        if self._bias is None and self.bias:
            self._bias = self.bias.get(self.dtype, self.factor * self.scale)
        return self._bias

    def operands(self, is_last: bool) -> tuple[Tensor, Tensor | None]:
        """A weight that had to be moved, cast or scaled is kept from the first strip to the last."""
        if (weight := self._weight) is None:
            weight = self.weight.get(self.dtype, self.factor * self.scale / self.inputs[0].scale)
            weight = weight if weight.is_cpu else self.laid_out(weight)
        self._weight = None if is_last else weight
        return weight, None if self.defers_bias else self.scaled_bias()

    def on_engine(self, call: Call, epilogue: Epilogue) -> Tensor | None:
        packer = self.weight.packer if call.weight is self.weight.tensor else None
        return engines.run(call, epilogue, packer) if call.x.is_cpu else None


def deferred_bias(node: Node) -> Tensor | None:
    return node.scaled_bias() if isinstance(node, Weighted) and node.defers_bias else None


class Linear(Weighted):
    by_rows = False

    def compute(self, start: int, stop: int, *inputs: Tensor) -> Tensor:
        call = Call("linear", inputs[0].to(self.dtype), *self.operands(stop == self.height))
        y = self.on_engine(call, Epilogue())
        return widening.widened(torch_compat.LINEAR, *call[1:4]) if y is None else y


class Conv(Weighted):
    """A further input, which a pass gives it, is added to its result."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    doubles = False
    """Its input is to be doubled first. It is 3 x 3, and with no padding the input has its border already."""
    parts = 1
    """So many inputs hold its channels, side by side. Only on the CPU's engines can it have more than one."""
    slope: float | None = None
    """Of a leaky ReLU that comes last."""
    pace = 0
    """The rows that it makes in each turn of a sweep, as a power of two. The plan sets it."""

    def is_pointwise(self) -> bool:
        return (self.weight.shape[2:], self.stride, self.padding, self.groups) == ((1, 1), (1, 1), (0, 0), 1)

    def _window(self, start: int, stop: int) -> tuple[int, int, int, int]:
        """The input's rows, the padding to give them above and below, and the first row that this makes.

        A strip inside the picture brings its neighbours' rows. One at an edge is padded on both sides and cropped
        afterwards, which saves a copy.
        """
        step, padding, height = self.stride[0], self.padding[0], self.inputs[0].height
        if stop - start == self.height:
            return 0, height, padding, 0
        if self.doubles:
            low, high = start // 2 - padding, (stop + 1) // 2 + 2 - padding
            if low >= 0 and high <= height:
                return low, high, 0, 2 * (low + padding)
            return max(low, 0), min(high, height), padding, 2 * max(low, 0)
        low = start * step - padding
        high = (stop - 1) * step - padding + self.dilation[0] * (self.weight.shape[2] - 1) + 1
        if low >= 0 and high <= height:
            return low, high, 0, start
        low = min(max(low, 0), height - 1) // step * step
        return low, min(max(high, low + 1), height), padding, low // step

    def reads(self, start: int, stop: int) -> list[Read]:
        low, high, _, _ = self._window(start, stop)
        return [(node, low, high) if i < self.parts else (node, start, stop) for i, node in enumerate(self.inputs)]

    def is_on_engines(self) -> bool:
        return self.device.type == "cpu" and self.options.backend != "naive"

    def _piece_rows(self) -> int:
        """0 where it takes a strip in one call. The CPU's engines do, as they have nothing to tune."""
        if not self.is_in_strips() or self.is_on_engines() or self.is_pointwise():
            return 0
        if self.options.is_local:  # its strips are tall and few, and cuDNN is quick to plan
            return 0 if self.has_kernel() else 32
        return max(self.pace, 1 + self.doubles)

    def joins(self) -> bool:
        return not self._piece_rows()

    def workspace(self, rows: int) -> int:
        samples, outputs, _, width = self.shape
        channels, piece_rows = self.inputs[0].shape[1], self._piece_rows()
        if piece_rows:
            rows, width = piece_rows, next(cut.across(width))[1]
        each = (outputs + channels * math.prod(self.stride) / (4 if self.doubles else 1)) * bool(piece_rows)
        if self.doubles and (self.device.type != "cpu" or not self.has_kernel()):
            each += outputs if self.has_kernel() else channels  # the four phases, or the enlarged input
        return int(each * samples * (rows + 2) * (width + 2) * self.dtype.itemsize)

    def run(self, start: int, stop: int, pieces: list[list[Tensor]]) -> Tensor:
        if not (rows := self._piece_rows()):
            return super().run(start, stop, pieces)
        (strips, *others), operands = pieces, self.operands(stop == self.height)
        spans = (step * (taps - 1) + 1 for step, taps in zip(self.dilation, self.weight.shape[2:], strict=True))
        axes = [cut.Axis(*each, self.doubles) for each in zip(self.stride, self.padding, spans, strict=True)]

        def convolve(x: Tensor) -> Tensor:
            call = Call("conv2d", x, *operands, self.stride, (0, 0), self.dilation, self.groups)
            return self._doubled(call) if self.doubles else self._convolved(call)

        shape = len(strips[0]), self.shape[1], stop - start, self.shape[3]
        y = torch.empty(shape, dtype=self.dtype, device=self.device, memory_format=self.layout())
        as_weights = torch.channels_last if self.options.channels_last else torch.contiguous_format
        cut.fill(y, start, rows, strips, self._window(start, stop)[0], axes, as_weights, convolve)
        for other in others:
            for part, strip in zip(y.split([strip.shape[2] for strip in other], 2), other, strict=True):
                part.add_(strip)
        return self._activated(y)

    def compute(self, start: int, stop: int, *inputs: Tensor) -> Tensor:
        _, _, padding, first = self._window(start, stop)
        x, *beside = [self.laid_out(part.to(self.dtype)) for part in inputs[: self.parts]]
        weight, bias = self.operands(stop == self.height)
        geometry = self.stride, (padding, self.padding[1]), self.dilation, self.groups
        call = Call("conv2d", x, weight, bias, *geometry, beside=tuple(beside))
        other = inputs[-1] if inputs[self.parts :] else None
        activation = Activation() if self.slope is None else Activation("leaky_relu", (self.slope,))
        epilogue = Epilogue(None if other is None else "add", other, activation)
        has_epilogue = (other is not None or activation.scalars) and not self.doubles
        if has_epilogue and (y := self.on_engine(call, epilogue)) is not None:
            return cropped(y, first, start, stop)
        y = cropped(self._doubled(call) if self.doubles else self._convolved(call), first, start, stop)
        return self._activated(y if other is None else y.add_(other))

    def _activated(self, y: Tensor) -> Tensor:
        return y if self.slope is None else torch.nn.functional.leaky_relu_(y, self.slope)

    def _convolved(self, call: Call) -> Tensor:
        if call.x.is_cpu:
            if (y := self.on_engine(call, Epilogue())) is not None:
                return y
            if call.beside:
                return self._convolved(call._replace(x=torch.cat([call.x, *call.beside], 1), beside=()))
            return widening.widened(torch_compat.CONV2D, *call[1:8])
        if self.is_pointwise() and (call.bias is not None or self.is_in_strips()):
            # A matrix product adds its bias as it goes, and is not tuned for each shape.
            y = torch_compat.LINEAR(call.x.movedim(1, 3), call.weight.flatten(1), call.bias).movedim(3, 1)
            return y.contiguous(memory_format=self.layout())
        return torch_compat.CONV2D(*call[1:8])

    def _doubled(self, call: Call) -> Tensor:
        may_rewrite = self.options.backend != "naive" and layout.inspect(call.x)[0]
        if may_rewrite and doubling_pays(call.x):
            return double_and_convolve(call.x, call.weight, call.bias, call.padding)
        inside = (..., *(slice(None) if pad else slice(1, -1) for pad in call.padding))  # the border is doubled too
        y = self.on_engine(call._replace(doubled=True), Epilogue()) if may_rewrite else None
        if y is None:
            return self._convolved(call._replace(x=enlarged(call.x, (2, 2))[inside]))
        return y if all(call.padding) else layout.match(y[inside], y)


class Residual(Map):
    """The sum of two pictures, with the biases that their convolutions have left out."""

    def compute(self, start: int, stop: int, *inputs: Tensor) -> Tensor:
        return RESIDUAL.run("auto", (*map(self.laid_out, inputs), *map(deferred_bias, self.inputs)))


class Leaky(Map):
    """A leaky ReLU or a PReLU, with the bias that its convolution has left out."""

    def compute(self, start: int, stop: int, *inputs: Tensor) -> Tensor:
        slopes = inputs[1].flatten().float() if inputs[1:] else _slopes(self.slope, self.shape[1], self.device)
        return LEAKY.run("auto", (self.laid_out(inputs[0]), deferred_bias(self.inputs[0]), slopes))


@functools.lru_cache(16)
def _slopes(slope: float, channels: int, device: torch.device) -> Tensor:
    return torch.full((channels,), slope, dtype=torch.float32, device=device)
