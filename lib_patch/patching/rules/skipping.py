"""Layers whose call a fused block leaves out. The block has checked `edits.may_fuse`."""

from typing import Any

from torch import Tensor
from torch.nn import Dropout, LayerNorm, Linear, Sequential, functional

from ...runtime import torch_compat
from .. import edits, layer_calls


def steps_of(sequence: Any) -> tuple[Any, ...]:
    """The layers of an `nn.Sequential`, and of nothing else."""
    return (*torch_compat.children(sequence).values(),) if edits.is_exactly(sequence, Sequential) else ()


def is_idle(dropout: Any) -> bool:
    return type(dropout) is Dropout and not dropout.training and torch_compat.is_unwatched(dropout)


class Calls(dict[tuple[type, type], layer_calls.Reader]):
    """Each method is `layer(x)`. An instance serves one call of a block, and keeps the readers for that long."""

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
        dtype = readers and x.is_cuda and torch_compat.autocast_dtype()
        if dtype is x.dtype and all(t is None or t.dtype is dtype for t in found) and all(map(self._is_plain, readers)):
            with torch_compat.without_autocast():
                return functional.layer_norm(x, layer.normalized_shape, weight, bias, layer.eps)
        return functional.layer_norm(x, layer.normalized_shape, weight, bias, layer.eps)

    def _is_plain(self, layer: Any) -> bool:
        return torch_compat.is_bare(layer) and type(self[type(layer), Linear]) is not layer_calls.Unknown
