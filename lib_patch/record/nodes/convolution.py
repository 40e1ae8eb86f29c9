"""The node of a 2-D convolution, with all that a pass may fuse into it."""

import math

import torch
from torch import Tensor

from ...ops import widening
from ...ops.convolution.call import Activation, Call, Epilogue
from ...ops.upsample import convolve_doubled, trim_border
from ...runtime import layout, torch_compat
from . import pieces as cut
from .graph import Read
from .sizes import cropped, enlarged
from .weighted import MOST_KEPT, Weighted


def tunes_each_shape(device: torch.device) -> bool:
    """Return whether the device's library tries its algorithms out on each new shape, which takes up to seconds."""
    return device.type == "cuda" and bool(torch.version.hip or torch.backends.cudnn.benchmark)


class Conv(Weighted):
    """An input beyond its `parts`, which a pass gives it, is added to its result."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    doubles = False
    """Whether the input is doubled first. The filter is 3 x 3, and with no padding the input has its border already."""
    parts = 1
    """The number of inputs that hold the channels, side by side. Only the CPU's engines take more than one."""
    activation = Activation()
    """The ReLU, leaky ReLU or Mish that comes last, if any does."""
    pace = 0
    """The rows that the node makes in each turn of a sweep, rounded to a power of two. The plan sets this."""

    def is_pointwise(self) -> bool:
        return (self.weight.shape[2:], self.stride, self.padding, self.groups) == ((1, 1), (1, 1), (0, 0), 1)

    def _window(self, start: int, stop: int) -> tuple[int, int, int, int]:
        """Return the input's rows, the padding to give them above and below, and the first row that this makes.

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
        """Return the height of a piece, or 0 if a strip takes one call. The CPU's engines have nothing to tune."""
        rung = self.options.rung
        if not (rung and rung.has_strips()) or self.is_on_engines() or self.is_pointwise():
            return 0
        if not rung.few_shapes and self.has_kernel() and not tunes_each_shape(self.device):
            return 0
        return 32 if rung.pixels else max(self.pace, 1 + self.doubles)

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
        each = samples * each + self._in_the_library(samples * (outputs + channels * math.prod(self.stride)), channels)
        copy_of_weight = self.weight_bytes() * (self.weight is not self.weight.original())
        return int(each * (rows + 2) * (width + 2) * self.dtype.itemsize) + copy_of_weight * (
            copy_of_weight > MOST_KEPT
        )

    def _in_the_library(self, operands: float, channels: int) -> float:
        """Return the numbers that a card's library takes for each pixel, if the input and the result have so many."""
        if self.device.type != "cuda" or self.is_pointwise():
            return 0
        if torch.version.hip or not torch.backends.cudnn.enabled:  # each window of one sample is written out
            return channels * math.prod(self.weight.shape[2:])
        return 0 if self.options.channels_last else operands  # cuDNN transposes both

    def run(self, start: int, stop: int, pieces: list[list[Tensor]]) -> Tensor | None:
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
        epilogue = Epilogue(None if other is None else "add", other, self.activation)
        has_epilogue = (other is not None or self.activation != Activation()) and not self.doubles
        if has_epilogue and (y := self.on_engine(call, epilogue)) is not None:
            return cropped(y, first, start, stop)
        y = cropped(self._doubled(call) if self.doubles else self._convolved(call), first, start, stop)
        return self._activated(y if other is None else y.add_(other))

    def _activated(self, y: Tensor) -> Tensor:
        name, scalars, _ = self.activation
        return y if name == "none" else getattr(torch.nn.functional, name)(y, *scalars, inplace=True)

    def _convolved(self, call: Call) -> Tensor:
        if call.x.is_cpu:
            if (y := self.on_engine(call, Epilogue())) is not None:
                return y
            if call.beside:
                return self._convolved(call._replace(x=torch.cat([call.x, *call.beside], 1), beside=()))
            return widening.widened(torch_compat.CONV2D, *call[1:8])
        sums_in_fp16 = getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False)  # since torch 2.7
        if self.is_pointwise() and (call.bias is not None or self.is_in_strips()) and not sums_in_fp16:
            # A matrix product adds its bias as it goes, and is not tuned for each shape.
            y = torch_compat.LINEAR(call.x.movedim(1, 3), call.weight.flatten(1), call.bias).movedim(3, 1)
            return y.contiguous(memory_format=self.layout())
        return torch_compat.CONV2D(*call[1:8])

    def _doubled(self, call: Call) -> Tensor:
        may_rewrite = self.options.backend != "naive" and layout.inspect(call.x)[0]
        y = convolve_doubled(call, lambda doubled: self.on_engine(doubled, Epilogue())) if may_rewrite else None
        if y is None:
            return self._convolved(call._replace(x=trim_border(enlarged(call.x, (2, 2)), call.padding)))
        return y
