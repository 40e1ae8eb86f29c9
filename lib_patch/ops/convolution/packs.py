"""Packed weights: one for each layer, made again whenever the weight may have changed.

They are kept out of the layers, since they can be neither copied nor pickled.
"""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ...runtime import notices, torch_compat

_SAMPLES = 127


@dataclass
class _Pack:
    made: tuple[Hashable, Tensor]  # the purpose and the pack, which another thread must find together
    storage: StorageWeakRef  # keeps the storage's address from being reused, without keeping its memory
    stamp: Hashable
    samples: Tensor
    digest: Tensor
    checked: int  # the epoch in which the digest last matched


_packs: "weakref.WeakKeyDictionary[object, _Pack]" = weakref.WeakKeyDictionary()
_epoch, _gave_way = 0, -1


def get(layer: object, weight: Tensor, purpose: Hashable, make: Callable[[], Tensor]) -> Tensor:
    """The layer's pack of its dense `weight`.

    A write through `.data` changes neither version nor address. The samples catch one that touches the whole weight;
    the digest catches the rest, but reads it all, and so waits for `distrust`. Inference tensors have no version.
    """
    storage, versionless = StorageWeakRef(weight.untyped_storage()), weight.is_inference()
    version = None if versionless else torch_compat.version(weight)
    stamp = (storage.cdata, weight.data_ptr(), version, weight.shape, weight.stride(), weight.dtype)
    pack = _packs.get(layer)
    if (
        pack is not None
        and pack.stamp == stamp
        and torch.equal(pack.samples, _samples(weight))
        and ((pack.checked == _epoch and not versionless) or torch.equal(pack.digest, _digest(weight)))
    ):
        pack.checked = _epoch
        if (made := pack.made)[0] != purpose:
            made = pack.made = purpose, make()
        return made[1]
    del pack
    drop(layer)  # first, so that two never take memory at once
    made = purpose, make()
    _packs[layer] = _Pack(made, storage, stamp, _samples(weight).clone(), _digest(weight), _epoch)
    return made[1]


def have_room() -> bool:
    return _gave_way != _epoch


def give_way() -> None:
    """Free every pack, since memory has run out. No more are made until the next `distrust`."""
    global _gave_way
    _gave_way = _epoch
    _packs.clear()
    notices.post("packs", "there is too little memory for packed weights, so the layers run more slowly without them.")


def distrust() -> None:
    """Have each pack's next call check every element of its weight."""
    global _epoch
    _epoch += 1


def drop(layer: object) -> None:
    _packs.pop(layer, None)


def size(layer: object) -> int:
    """The bytes of the layer's pack, without oneDNN's padding."""
    pack = _packs.get(layer)
    return pack.made[1].numel() * pack.made[1].element_size() if pack else 0


def _samples(weight: Tensor) -> Tensor:
    step = weight.numel() // _SAMPLES | 1  # odd, so that it does not keep to one channel
    bits = weight.detach().as_strided(((weight.numel() - 1) // step + 1,), (step,))
    return bits.view(torch.int16 if weight.element_size() == 2 else torch.int32)


def _digest(weight: Tensor) -> Tensor:
    """Each output's response to one fixed input."""
    width = weight[0].numel()
    rows = weight.detach().as_strided((len(weight), width), (width, 1)).float()
    return torch.mv(rows, torch.arange(width, dtype=torch.float32, device=rows.device).cos() + 2).view(torch.int32)
