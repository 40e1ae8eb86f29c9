"""Layers whose call a fused block leaves out. The block has checked `edits.may_fuse`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Dropout, LayerNorm, Linear, Sequential, functional

from ...runtime import torch_compat
from .. import edits, known, layer_calls

_LAYER_NORM = known.is_torchs(functional.layer_norm, "layer_norm") and functional.layer_norm


def steps_of(sequence: Any) -> tuple[Any, ...]:
    """The layers of an `nn.Sequential`, and of nothing else."""
    is_one = type(sequence) is Sequential or vars(type(sequence)).get(edits.STOCK) is Sequential
    return (*torch_compat.children(sequence).values(),) if is_one else ()


def is_idle(dropout: Any) -> bool:
    return type(dropout) is Dropout and not dropout.training and torch_compat.is_unwatched(dropout)


class Calls(dict[tuple[type, type], layer_calls.Reader]):
    """Each method is `layer(x)`. An instance serves one call of a block, and keeps the readers for that long."""

    __slots__ = ()

    def __missing__(self, key: tuple[type, type]) -> layer_calls.Reader:
        return self.setdefault(key, layer_calls.reader(*key))

    def linear(self, layer: Any, x: Tensor) -> Any:
        found = torch_compat.is_bare(layer) and self[type(layer), Linear](layer, x)
        return functional.linear(x, *found) if found else layer(x)

    def layer_norm(self, layer: Any, x: Tensor, readers: tuple[Any, ...] = ()) -> Any:
        """`readers` are all the layers that read the result, if the caller knows them.

        Autocast would copy the input and the weights to float32, and each linear layer would round the result back.
        Torch's half-precision kernel computes in float32 too and rounds once, so it gives the same with no copy.
        """
        found = torch_compat.is_bare(layer) and self[type(layer), LayerNorm](layer, x)
        if not found:
            return layer(x)
        weight, bias = found
        normalise: Any = functional.layer_norm
        if normalise is _LAYER_NORM:  # which only looks up a flag that torch ignores
            normalise = torch.layer_norm
        dtype = readers and torch_compat.autocast_dtype()
        is_half = dtype is x.dtype and weight is not None and weight.dtype is dtype and x.is_cuda
        if is_half and (bias is None or bias.dtype is dtype) and all(map(self._is_plain, readers)):
            with torch_compat.without_autocast():
                return normalise(x, layer.normalized_shape, weight, bias, layer.eps)
        return normalise(x, layer.normalized_shape, weight, bias, layer.eps)

    def _is_plain(self, layer: Any) -> bool:
        return torch_compat.is_bare(layer) and type(self[type(layer), Linear]) is not layer_calls.Unknown
