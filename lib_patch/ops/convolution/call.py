"""Describe one call of a convolution or linear layer to the CPU's engines."""

import math
from typing import NamedTuple

from torch import Tensor

from .geometry import convolved_size, spans_of, transposed_size


class Activation(NamedTuple):
    """An activation function, named as oneDNN names it."""

    name: str = "none"
    scalars: tuple[float, ...] = ()
    algorithm: str = ""


class Epilogue(NamedTuple):
    """The work that is fused after a layer: `join` ("add" or "sub") with `other`, and then the activation."""

    join: str | None = None
    other: Tensor | None = None
    activation: Activation = Activation()
    gates: bool = False
    """Whether GEGLU's gate follows instead, which halves a linear layer's outputs. Only our own kernel can do this."""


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
    """Whether each pixel of `x` stands for 2 x 2 of the layer's input. Only the Winograd kernel takes such a call."""
    beside: tuple[Tensor, ...] = ()
    """Pictures of the size of `x` that hold the input's further channels. Only the Winograd kernel takes them."""
    may_round: bool = True
    """Whether fp16 operands may be multiplied as 16-bit integers, which rounds them once more."""

    def input_shape(self) -> tuple[int, ...]:
        shape: tuple[int, ...] = self.x.shape
        if self.beside:
            shape = shape[0], shape[1] + sum(part.shape[1] for part in self.beside), *shape[2:]
        return (*shape[:2], *(2 * side for side in shape[2:])) if self.doubled else shape

    def output_shape(self) -> tuple[int, ...] | None:
        """Return the result's shape, or None for sizes that torch should handle, or refuse in its own words."""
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
        """Return whether the call is one product of matrices, as a 1 x 1 convolution of channels-last pixels is too."""
        geometry = self.kind, *self.weight.shape[2:], self.stride, self.padding, self.groups
        return self.kind == "linear" or geometry == ("conv2d", 1, 1, (1, 1), (0, 0), 1)

    def reuse(self) -> int:
        """Return about how many times the call reads each weight."""
        shape = self.input_shape()
        return math.prod(shape) // shape[-1 if self.kind == "linear" else 1] // math.prod(self.stride)


def pieces(total: int, size: int) -> int:
    """Return how many pieces of this size it takes to cover the total."""
    return -(-total // size)
