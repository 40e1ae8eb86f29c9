"""One call of a convolution or linear layer, as the CPU's engines see it."""

import math
from typing import NamedTuple

from torch import Tensor

from .geometry import convolved_size, spans_of, transposed_size


class Activation(NamedTuple):
    """In oneDNN's terms."""

    name: str = "none"
    scalars: tuple[float, ...] = ()
    algorithm: str = ""


class Epilogue(NamedTuple):
    """What follows the layer in the same call: `join` ("add" or "sub") with `other`, then the activation."""

    join: str | None = None
    other: Tensor | None = None
    activation: Activation = Activation()
    gates: bool = False
    """Instead of those, GEGLU's gate, which halves a linear layer's outputs. Only our own kernel takes that."""


class Call(NamedTuple):
    kind: str  # "linear", "conv2d" or "conv_transpose2d"
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    groups: int = 1
    output_padding: tuple[int, ...] = ()
    doubled: bool = False
    """Each pixel of `x` stands for 2 x 2 of the layer's input. Only the Winograd kernel takes that."""
    beside: tuple[Tensor, ...] = ()
    """Pictures of the size of `x`, with the input's further channels. Only the Winograd kernel takes those."""
    may_round: bool = True
    """Whether fp16 operands may be multiplied as 16-bit integers, which rounds them once more."""

    def input_shape(self) -> tuple[int, ...]:
        shape: tuple[int, ...] = self.x.shape
        if self.beside:
            shape = shape[0], shape[1] + sum(part.shape[1] for part in self.beside), *shape[2:]
        return (*shape[:2], *(2 * side for side in shape[2:])) if self.doubled else shape

    def output_shape(self) -> tuple[int, ...] | None:
        """None for sizes that torch should handle, or refuse in its own words."""
        x, weight = self.input_shape(), self.weight.shape
        if self.kind == "linear":
            fits = len(x) > 1 and len(weight) == 2 and x[-1] == weight[1]
            shape, channels = (*x[:-1], weight[0]), weight[0]
        elif len(x) == len(weight) == 4 and min(*self.stride, *self.dilation) > 0 <= min(self.padding):
            spans = spans_of(weight[2:], self.dilation)
            size: list[int] | None
            if self.kind == "conv2d":
                fits, channels = x[1] == weight[1] * self.groups, weight[0]
                size = convolved_size(x[2:], spans, self.stride, self.padding)
            else:
                fits, channels = x[1] == weight[0], weight[1] * self.groups
                size = transposed_size(x[2:], spans, self.stride, self.padding, self.output_padding or (0, 0))
            if size is None:  # oneDNN takes no negative padding
                return None
            # torch 2.7's oneDNN crashes on some kernels that lie wholly in the padding.
            fits = fits and min(x[2:]) > 1 and all(pad < span for pad, span in zip(self.padding, spans, strict=True))
            shape = (x[0], channels, *size)
        else:
            return None
        fits = fits and (self.bias is None or self.bias.shape == (channels,))
        return shape if fits and min(*shape, *x) > 0 else None

    def is_product(self) -> bool:
        """Whether it is one product of matrices, as a 1 x 1 convolution of channels-last pixels is too."""
        geometry = self.kind, *self.weight.shape[2:], self.stride, self.padding, self.groups
        return self.kind == "linear" or geometry == ("conv2d", 1, 1, (1, 1), (0, 0), 1)

    def reuse(self) -> int:
        """About how many times the call reads each weight."""
        shape = self.input_shape()
        return math.prod(shape) // shape[-1 if self.kind == "linear" else 1] // math.prod(self.stride)


def pieces(total: int, size: int) -> int:
    return -(-total // size)
