"""A stage's layers with their weights in hand, for a residual stream that is held at a scale.

A group norm ignores its input's scale. So if all that is added to the stream is multiplied by `scale`, and the `eps` of
each norm that reads it by the square, the result is the same. A power of two changes no digit, and ends the overflow.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Conv2d, GroupNorm, Linear, functional

from ...ops.convolution.call import Call, Epilogue
from ...ops.dispatch import is_recorded
from ...ops.group_norm import GROUP_NORM, parts
from ...ops.residual import RESIDUAL
from ...runtime import layout
from ...runtime.cuda import cards
from .. import edits, layer_calls
from ..rules import layers, upsample
from .stages import Declined

SCALE = 2.0**-6
"""SDXL's stream peaks at 4.6e5, and fp16 ends at 65504. Any power from -3 to -14 costs under 1 dB."""
QUERIES = 1024
"""So many attend at once where the scores may be built."""


class Arithmetic:
    """How one run computes. `like` has the dtype and the device of its products."""

    def __init__(self, like: Tensor, backend: str, is_cast: bool, is_encoder: bool) -> None:
        self.like, self.backend, self.is_cast = like, backend, is_cast
        self.scale = SCALE if like.dtype is torch.float16 else 1.0
        self.folds = backend != "naive" and RESIDUAL.suits(like)
        # An encoder's q . k reaches 2e6, so even q's rounding would move the scores. A CPU has no fast half products.
        is_wide = like.dtype is torch.float16 and (is_encoder or like.is_cpu)
        self.attention_dtype = torch.float32 if is_wide else like.dtype

    def read(self, layer: Any, kind: type) -> tuple[Any, Any]:
        """The weight and bias that the layer's forward would use now. An offloaded layer's are on the card so long."""
        found = layer_calls.reader(edits.stock_class(layer), kind)(layer, self.like)
        if not found or is_recorded(*found) or found[0].device != self.like.device:
            raise Declined("its weights come in a way that FastNorm does not follow")
        if kind is GroupNorm and found[0].element_size() > 1:
            return found[0], found[1]
        if not self.is_cast and found[0].dtype is not self.like.dtype:
            raise Declined("its layers differ in precision")
        weight, bias = (t if t is None else t.to(self.like.dtype) for t in found)
        return weight, bias


class Norm:
    def __init__(self, how: Arithmetic, layer: Any, scale: float) -> None:
        """`scale` is that of its input."""
        self.backend, self.groups, self.eps = how.backend, layer.num_groups, layer.eps * scale**2
        self.weight, self.bias = how.read(layer, GroupNorm)
        if scale != 1 and not GROUP_NORM.suits(how.like):  # torch's half kernel would round that `eps` to zero
            self.weight, self.bias = self.weight.float(), self.bias.float()
        self._parts = parts.module_for(GROUP_NORM, how.backend, how.like)

    def __call__(self, x: Tensor, bias: Tensor | None = None, silu: bool = True) -> Tensor:
        """`bias` is what the convolution before has left out."""
        return GROUP_NORM.run(self.backend, (x, self.weight, self.bias, None, bias), (self.groups, self.eps, silu))

    def over(self, strips: Any, bias: Tensor | None = None) -> parts.Normalise:
        """With SiLU, for any rows of the picture that these strips make up."""
        moments = [self._parts.measure(strip, bias, self.groups) for strip in strips]
        return self._parts.normaliser(moments, strips[0], self.weight, self.bias, bias, self.groups, self.eps)


class Conv:
    """In each method, `has_halo` means that the input brings the row above it and the row below."""

    def __init__(self, how: Arithmetic, layer: Any, scale: float = 1.0, scales_input: bool = False) -> None:
        """`scale` is that of its result. The input has it already, unless this layer `scales_input`."""
        layers.enter(layer, how.like)
        weight, bias = how.read(layer, Conv2d)
        self.layer, self.how, self.wraps = layer, how, layer.padding_mode == "circular" and layer.padding != (0, 0)
        self.gain = scale if scales_input and how.like.is_cpu else 1.0  # a CPU's pack is of the stored weight
        self.weight = weight * scale if scales_input and scale != self.gain else weight
        self.bias = bias * scale if bias is not None and scale != 1 else bias
        self.left_out = self.bias if how.folds else None
        """What `without_bias` leaves for the next kernel to add."""

    def __call__(self, x: Tensor, has_halo: bool = False) -> Tensor:
        return layers.compute(self.layer, self._call(x, has_halo, self.bias))[0]

    def without_bias(self, x: Tensor, has_halo: bool = False) -> Tensor:
        return layers.compute(self.layer, self._call(x, has_halo, None if self.how.folds else self.bias))[0]

    def plus(self, x: Tensor, other: Tensor, others_bias: Any, has_halo: bool = False) -> Tensor:
        """The end of a residual block. It may overwrite `x`."""
        x = x if self.gain == 1 else x.mul_(self.gain)
        if self.how.folds:
            return RESIDUAL.run("auto", (other, self.without_bias(x, has_halo), others_bias, self.left_out))
        y, is_added = layers.compute(self.layer, self._call(x, has_halo, self.bias), Epilogue("add", other))
        return y if is_added else y.add_(other)

    def doubled(self, x: Tensor, has_halo: bool = False) -> Tensor:
        call = self._call(x, has_halo, self.bias)
        return upsample.convolve(self.layer, call, self.how.backend != "naive" and layout.inspect(call.x)[0])

    def _call(self, x: Tensor, has_halo: bool, bias: Any) -> Call:
        rows, columns = (0, self.layer.padding[1]) if has_halo else self.layer.padding
        x = layers.enter(self.layer, x)
        if self.wraps:
            x, rows, columns = layout.wrap_around(x, (1, 1, rows, rows)), 0, 0
        return Call("conv2d", x, self.weight, bias, self.layer.stride, (rows, columns), (1, 1))


def attend(how: Arithmetic, x: Tensor, norm: Any, *projections: Any) -> Tensor:
    """The stream after an attention block, whose one head takes each pixel for a token."""

    def project(tokens: Tensor, layer: Any, scale: float = 1.0) -> Tensor:
        weight, bias = how.read(layer, Conv2d if isinstance(layer, Conv2d) else Linear)
        weight, bias = weight.flatten(1).to(tokens.dtype), bias if bias is None else bias.to(tokens.dtype)
        if scale != 1:
            tokens, bias = tokens * scale, bias if bias is None else bias * scale
        return functional.linear(tokens, weight, bias)

    h = Norm(how, norm, how.scale)(x.to(how.attention_dtype), silu=False)
    h = h.permute(0, 2, 3, 1).flatten(1, 2)
    q, k, v = (project(h, layer)[:, None] for layer in projections[:3])
    del h
    pieces = [q] if _builds_no_scores(q) else q.split(QUERIES, 2)
    pieces = [functional.scaled_dot_product_attention(piece, k, v)[:, 0] for piece in pieces]
    del q, k, v
    h = project(torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0], projections[3], how.scale)
    return (x + h.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)).to(x.dtype)


def _builds_no_scores(q: Tensor) -> bool:
    """NVIDIA's memory-efficient kernel takes any head of this kind, and needs many queries to fill the card."""
    return (
        cards.nvidia(q.device) is not None and torch.backends.cuda.mem_efficient_sdp_enabled() and not q.shape[-1] % 8
    )
