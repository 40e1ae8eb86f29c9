"""The norms' nodes. For a group norm, each strip is measured as it is made, and then gets the moments of the whole."""

from types import ModuleType

import torch
from torch import Tensor

from ...ops.group_norm import GROUP_NORM, parts
from ...ops.rms_norm import RMS_NORM
from ...runtime.operands import widened
from .graph import Node, Read, on_frames
from .weighted import constants, deferred_bias
from .weights import Weight


class Moments(Node):
    """Measures a group norm's input strip by strip, and makes no tensor.

    Where a norm spans a video, each frame has such a node, whose second input is the node of the frame before.
    """

    def __init__(self, source: Node, norm: "GroupNorm", before: "Moments | None" = None, *, is_frame: bool = False):
        super().__init__([source, before] if before else [source], source.shape, norm.dtype)
        self.axis, self.height, self.by_rows, self.options = source.axis, source.height, True, norm.options
        self._groups, self._is_frame = norm.groups, is_frame
        self.measured: list[list[Tensor]] = []
        """For each sample, the moments of the strips so far."""
        self.normalisers: list[parts.Normalise] = []
        """For each sample, the function that normalises a strip, once the norm has worked it out."""

    def kernels(self) -> ModuleType:
        """Return the module that measures and normalises strips on this device."""
        return GROUP_NORM.kernels[self.device.type] if self.has_kernel() else parts

    def made_apart(self) -> list[Node]:
        return [self] if self._is_frame else []

    def reads(self, start: int, stop: int) -> list[Read]:
        return [(self.inputs[0], start, stop)]

    def size(self, rows: int | None = None) -> int:
        return 0

    def joins(self) -> bool:
        return False

    def workspace(self, rows: int) -> int:
        return 0 if self.has_kernel() else parts.workspace(super().size(rows) // self.dtype.itemsize)

    def run(self, start: int, stop: int, pieces: list[list[Tensor]]) -> None:
        source, before, strips = self.inputs[0], self.inputs[-1], [_as_picture(strip) for strip in pieces[0]]
        if start == 0:
            self.normalisers = []
            self.measured = before.measured if type(before) is Moments else [[] for _ in range(len(strips[0]))]
        kernels, bias = self.kernels(), deferred_bias(source)
        for i, measured in enumerate(self.measured):
            measured += [kernels.measure(self.readable(_sample(strip, i)), bias, self._groups) for strip in strips]
            measured[:] = kernels.condensed(measured)

    def readable(self, strip: Tensor) -> Tensor:
        """Return the strip in a form that the norm's kernel can read.

        The kernels take a strip that is dense and channels-last, and that begins on a multiple of 16 bytes.
        """
        if not self.has_kernel():
            return strip
        strip = strip.to(self.dtype).contiguous(memory_format=torch.channels_last)
        is_askew = strip.data_ptr() % 16 and not strip.shape[1] * strip.element_size() % 16
        return strip.clone() if is_askew else strip


class GroupNorm(Node):
    """In strips or frames, a pass gives it a second input: the `Moments` of the first, or of that before padding."""

    is_cheap = True
    silu = False

    def __init__(self, source: Node, groups: int, weight: Weight | None, bias: Weight | None, eps: float) -> None:
        super().__init__([source], source.shape)
        self.groups, self.weight, self.bias, self.eps = groups, weight, bias, eps

    def moments(self) -> Moments | None:
        return last if type(last := self.inputs[-1]) is Moments else None

    def awaited(self) -> list[Node]:
        return [moments, moments.inputs[0]] if (moments := self.moments()) else self.inputs

    def reads(self, start: int, stop: int) -> list[Read]:
        return [(self.inputs[0], start, stop) if self.by_rows else (self.inputs[0], 0, self.inputs[0].height)]

    def joins(self) -> bool:
        return False

    def workspace(self, rows: int) -> int:
        return 0 if self.has_kernel() else parts.workspace(self.size(rows) // self.dtype.itemsize)

    def run(self, start: int, stop: int, pieces: list[list[Tensor]]) -> Tensor:
        (strips,), moments = pieces, self.moments()
        if not moments:
            if self.has_kernel():
                weight, bias, left_out, eps = self._operands(self.inputs[0])
                tensors = self.laid_out(strips[0].to(self.dtype)), weight, bias, None, left_out
                return GROUP_NORM.run("auto", tensors, (self.groups, eps, self.silu))
            moments = Moments(self.inputs[0], self)
            moments.run(start, stop, pieces)
        strips = [_as_picture(strip) for strip in strips]
        heights = [strip.shape[2] for strip in strips]
        shape = len(strips[0]), self.shape[1], sum(heights), strips[0].shape[3]
        y = torch.empty(shape, dtype=self.dtype, device=self.device, memory_format=self.layout())
        for i, normalise in enumerate(self._for_each_sample(moments, strips[0])):
            for strip, rows in zip(strips, y.split(heights, 2), strict=True):
                normalise(moments.readable(_sample(strip, i)), _sample(rows, i))
        return y if len(self.shape) == 4 else y.reshape(*shape[:2], -1, *self.shape[3:])

    def _for_each_sample(self, moments: Moments, strip: Tensor) -> list[parts.Normalise]:
        """Return the functions that normalise a strip. They are worked out once for each measurement."""
        if not moments.normalisers:
            like, (*tensors, eps) = moments.readable(strip[:1, :, :1]), self._operands(moments.inputs[0])
            for measured in moments.measured:
                moments.normalisers.append(
                    moments.kernels().normaliser(measured, like, *tensors, self.groups, eps, self.silu)
                )
                measured.clear()  # a deep net's would add up to 100 MB
        return moments.normalisers

    def _operands(self, source: Node) -> tuple[Tensor | None, Tensor | None, Tensor | None, float]:
        weight, bias = (None if each is None else each.get() for each in (self.weight, self.bias))
        return weight, bias, deferred_bias(source), self.eps * source.scale**2


def _as_picture(x: Tensor) -> Tensor:
    return x if x.dim() == 4 else x.flatten(2)[..., None]


def _sample(x: Tensor, index: int) -> Tensor:
    return x if x.shape[0] == 1 else x[index : index + 1]


class RmsNorm(Node):
    """Divides each pixel by the root of its channels' mean square, and multiplies it by `factor` or by `weight`."""

    weight: Tensor | None = None
    """A factor for each channel, in float32 or wider. It includes `factor`."""
    silu = False

    def __init__(self, source: Node, eps: float, factor: float = 1.0, dtype: torch.dtype | None = None) -> None:
        super().__init__([source], source.shape, dtype)
        self.eps, self.factor = eps, factor

    def workspace(self, rows: int) -> int:
        return 0 if self.has_kernel() else 8 * self.size(rows) // self.dtype.itemsize

    def compute(self, start: int, stop: int, *inputs: Tensor) -> Tensor:
        if (weight := self.weight) is None:
            weight = constants(self.factor, self.shape[1], self.device, widened(self.dtype))

        def normalise(x: Tensor) -> Tensor:
            x = x.contiguous(memory_format=self.layout())
            return RMS_NORM.run(self.options.backend, (x, weight), (self.eps, self.silu))

        return on_frames(normalise, inputs[0].to(self.dtype))
