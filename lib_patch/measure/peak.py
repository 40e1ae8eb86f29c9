"""Measure the most memory that a call takes at once, beyond what was in use before it."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ..runtime.torch_compat import TorchDispatchMode, tree_flatten


def on_device(call: Callable[[], object], device: torch.device) -> int:
    """Return the call's peak in bytes. A card's allocator knows the figure, and elsewhere the tensors are counted."""
    if device.type != "cuda":
        return in_tensors(call)
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    call()
    return torch.cuda.max_memory_allocated(device) - before


def reserved(call: Callable[[], object], device: torch.device) -> int:
    """Return the call's peak on a card, including the cache and the gaps of torch's allocator."""
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved(device)
    torch.cuda.reset_peak_memory_stats(device)
    call()
    return torch.cuda.max_memory_reserved(device) - before


def in_tensors(call: Callable[[], object]) -> int:
    """Return the peak bytes of the call's tensors. This misses the scratch memory inside torch's operations."""
    with _Tally() as tally:
        call()
    return tally.peak


class _Tally(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._alive: dict[StorageWeakRef, int] = {}
        self.peak = 0

    def __torch_dispatch__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = function(*args, **kwargs or {})
        given = _storages((args, kwargs))
        self._alive = {storage: size for storage, size in self._alive.items() if not storage.expired()}
        self._alive |= {storage: size for storage, size in _storages(result).items() if storage not in given}
        self.peak = max(self.peak, sum(self._alive.values()))
        return result


def _storages(values: object) -> dict[StorageWeakRef, int]:
    tensors = [
        v for v in tree_flatten(values)[0] if isinstance(v, Tensor) and v.layout == torch.strided and not v.is_meta
    ]
    return {StorageWeakRef(tensor.untyped_storage()): tensor.untyped_storage().nbytes() for tensor in tensors}
