"""The group norm's node. In strips it measures all of its input first, so every strip gets the whole's moments."""

from typing import Any

import torch
from torch import Tensor

from ..ops.group_norm import GROUP_NORM, parts
from .graph import Node, Read
from .products import deferred_bias
from .weights import Held

_LAST = torch.channels_last


class Norm(Node):
    """It measures its last input and normalises its first. They differ where a pass has moved a padding before it."""

    is_barrier = is_cheap = True
    silu = False

    def __init__(self, source: Node, groups: int, weight: Held | None, bias: Held | None, eps: float) -> None:
        super().__init__([source], source.shape)
        self.groups, self.weight, self.bias, self.eps = groups, weight, bias, eps
        self._normalisers: list[parts.Normalise] = []

    def reads(self, start: int, stop: int) -> list[Read]:
        return [(self.inputs[0], start, stop)]

    def run(self, start: int, stop: int, pieces: list[list[Tensor]]) -> Tensor:
        """With its first rows, the schedule also gives it all the strips that it measures."""
        strips, *measured = pieces
        if measured:
            x, source = measured[0][0], self.inputs[-1]
            weight, bias = (None if held is None else held.get() for held in (self.weight, self.bias))
            if source.scale != 1 and not GROUP_NORM.suits(x):  # torch's half kernel would round that `eps` to zero
                weight = x.new_ones(x.shape[1], dtype=torch.float32) if weight is None else weight.float()
            left_out, settings = deferred_bias(source), (self.groups, self.eps * source.scale**2, self.silu)
            if len(self.inputs) == len(strips) == 1 and stop - start == self.height:
                tensors = self.laid_out(x.to(self.dtype)), weight, bias, None, left_out
                return GROUP_NORM.run(self.options.backend, tensors, settings)
            self._normalisers = [
                self._measure([_sample(strip, i) for strip in measured[0]], weight, bias, left_out, *settings)
                for i in range(len(x))
            ]
        shape = len(strips[0]), self.shape[1], stop - start, self.shape[3]
        y = torch.empty(shape, dtype=self.dtype, device=self.device, memory_format=_LAST)
        for strip, rows in zip(strips, y.split([strip.shape[2] for strip in strips], 2), strict=True):
            for i, normalise in enumerate(self._normalisers):
                normalise(self._dense(_sample(strip, i)), _sample(rows, i))
        return y

    def _measure(self, strips: list[Tensor], weight: Any, bias: Any, left_out: Any, *settings: Any) -> parts.Normalise:
        like = self._dense(strips[0][:, :, :1])
        module = parts.module_for(GROUP_NORM, self.options.backend, like)
        moments = [module.measure(self._dense(strip), left_out, self.groups) for strip in strips]
        return module.normaliser(moments, like, weight, bias, left_out, *settings)

    def _dense(self, strip: Tensor) -> Tensor:
        """The kernels take a strip that is dense and channels-last, and that begins on a multiple of 16 bytes."""
        strip = strip.to(self.dtype).contiguous(memory_format=_LAST)
        is_askew = strip.data_ptr() % 16 and not strip.shape[1] * strip.element_size() % 16
        return strip.clone() if is_askew else strip


def _sample(x: Tensor, index: int) -> Tensor:
    return x if x.shape[0] == 1 else x[index : index + 1]
