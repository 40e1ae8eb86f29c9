"""Keep each layer's *pack*, a copy of its weight in the order that oneDNN reads fastest.

A pack is made again whenever the weight may have changed. Packs are kept out of the layers, since they can be neither
copied nor pickled.
"""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...runtime import notices


@dataclass
class _Pack:
    stamp: Hashable
    digest: Tensor
    packed: Tensor


_packs: "weakref.WeakKeyDictionary[object, _Pack]" = weakref.WeakKeyDictionary()
_has_room = True


def get(layer: object, weight: Tensor, purpose: Hashable, make: Callable[[], Tensor]) -> Tensor:
    """Return the layer's pack of its dense `weight`.

    A write through `.data` or NumPy leaves no trace, so every call reads the whole weight.
    """
    stamp, digest, pack = (purpose, weight.shape, weight.stride(), weight.dtype), _digest(weight), _packs.get(layer)
    if pack is None or pack.stamp != stamp or not torch.equal(pack.digest, digest):
        del pack
        drop(layer)  # first, so that two never take memory at once
        _packs[layer] = pack = _Pack(stamp, digest, make())
    return pack.packed


def have_room() -> bool:
    return _has_room


def give_way() -> None:
    """Free every pack, since memory has run out. No more are made until `try_again`."""
    global _has_room
    _has_room = False
    _packs.clear()
    notices.post("packs", "there is too little memory for packed weights, so the layers run more slowly without them.")


def try_again() -> None:
    global _has_room
    _has_room = True


def drop(layer: object) -> None:
    _packs.pop(layer, None)


def size(layer: object) -> int:
    """Return the bytes of the layer's pack, without oneDNN's padding."""
    pack = _packs.get(layer)
    return pack.packed.numel() * pack.packed.element_size() if pack else 0


def _digest(weight: Tensor) -> Tensor:
    """Return a fingerprint of the weight: each output's response to one fixed input."""
    width = weight[0].numel()
    rows = weight.detach().as_strided((len(weight), width), (width, 1)).float()
    return torch.mv(rows, torch.arange(width, dtype=torch.float32, device=rows.device).cos() + 2).view(torch.int32)
