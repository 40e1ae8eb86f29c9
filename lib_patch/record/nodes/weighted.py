"""The nodes that multiply by weights, but for the 2-D convolution, and the nodes that add a bias in their place."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...ops import widening
from ...ops.convolution import engines
from ...ops.convolution.call import Call, Epilogue
from ...ops.leaky import LEAKY
from ...ops.residual import RESIDUAL
from ...runtime import torch_compat
from .graph import Node
from .weights import Weight

MOST_KEPT = 2**23
"""The bytes of a weight's copy that is worth keeping between strips. A video VAE's larger ones add up to a gigabyte."""


class Weighted(Node):
    linear_in = (0,)  # because the bias is given the result's scale
    defers_bias = False
    """Whether the node's one consumer adds the bias. On a card, cuDNN would give the bias a pass of its own."""
    factor = 1.0
    """A factor of the result, which goes into the weight and the bias."""
    _weight: Tensor | None = None
    _bias: Tensor | None = None

    def __init__(
        self, source: Node, shape: Sequence[int], dtype: torch.dtype, weight: Weight, bias: Weight | None
    ) -> None:
        super().__init__([source], shape, dtype)
        self.weight, self.bias = weight, bias

    def is_pointwise(self) -> bool:
        """Return whether each pixel or token comes from that same one alone."""
        raise NotImplementedError

    def weight_bytes(self) -> int:
        return self.weight.shape.numel() * self.dtype.itemsize

    def scaled_bias(self) -> Tensor | None:
        if self._bias is None and self.bias:
            self._bias = self.bias.get(self.dtype, self.factor * self.scale)
        return self._bias

    def operands(self, is_final: bool) -> tuple[Tensor, Tensor | None]:
        """Return the weight and the bias for one strip. A weight that had to be copied is kept until the final one."""
        if (weight := self._weight) is None:
            weight = self.weight.get(self.dtype, self.factor * self.scale / self.inputs[0].scale)
            weight = weight if weight.is_cpu else self.laid_out(weight)
        self._weight = None if is_final or weight.nbytes > MOST_KEPT else weight
        return weight, None if self.defers_bias else self.scaled_bias()

    def on_engine(self, call: Call, epilogue: Epilogue) -> Tensor | None:
        """Return the result from one of the CPU's engines, or None if none takes the call."""
        packer = self.weight.packer if call.weight is self.weight.tensor else None
        return engines.run(call._replace(may_round=self.options.may_round), epilogue, packer) if call.x.is_cpu else None


def deferred_bias(node: Node) -> Tensor | None:
    return node.scaled_bias() if isinstance(node, Weighted) and node.defers_bias else None


class Linear(Weighted):
    is_row_wise = False

    def is_pointwise(self) -> bool:
        return True

    def compute(self, start: int, stop: int, *inputs: Tensor) -> Tensor:
        call = Call("linear", inputs[0].to(self.dtype), *self.operands(stop == self.height))
        y = self.on_engine(call, Epilogue())
        return widening.widened(torch_compat.LINEAR, call.x, call.weight, call.bias) if y is None else y


class Conv3d(Weighted):
    """A convolution of a video. It runs only on the rung `whole_video`: the others turn it into 2-D ones."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    function: Callable[..., Tensor]
    """Takes the arguments of `torch.conv3d`. A host may have chosen another, to get round a fault in that one."""

    def is_pointwise(self) -> bool:
        return {*self.weight.shape[2:], *self.stride} == {1} and not any(self.padding)

    def workspace(self, rows: int) -> int:
        return self.weight_bytes()

    def compute(self, start: int, stop: int, *inputs: Tensor) -> Tensor:
        x = self.laid_out(inputs[0].to(self.dtype))
        return self.function(x, *self.operands(True), self.stride, self.padding, self.dilation)


class Residual(Node):
    """The sum of two pictures, with the biases that their convolutions have left out."""

    def compute(self, start: int, stop: int, *inputs: Tensor) -> Tensor:
        return RESIDUAL.run("auto", (*map(self.laid_out, inputs), *map(deferred_bias, self.inputs)))


class Leaky(Node):
    """A leaky ReLU, with the bias that its convolution has left out. A PReLU's slopes are a second input."""

    slope: float

    def compute(self, start: int, stop: int, *inputs: Tensor) -> Tensor:
        slopes = inputs[1].flatten().float() if inputs[1:] else constants(self.slope, self.shape[1], self.device)
        return LEAKY.run("auto", (self.laid_out(inputs[0]), deferred_bias(self.inputs[0]), slopes))


@functools.lru_cache(32)
def constants(value: float, channels: int, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return one number for each channel, as the kernels take them."""
    return torch.full((channels,), value, dtype=dtype, device=device)
