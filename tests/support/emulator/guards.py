"""Tensors that touch a page which cannot be read or written."""

import ctypes
import mmap

import torch


def guarded(tensor, at_end=True):
    """A copy, with its strides and offset, whose storage ends (or starts) at a guard page."""
    original = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    room = -(-len(original) // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = torch.frombuffer(memory := mmap.mmap(-1, room + 2 * mmap.PAGESIZE), dtype=torch.uint8)
    for guard in (pages.data_ptr(), pages.data_ptr() + mmap.PAGESIZE + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = mmap.PAGESIZE + (room - len(original) if at_end else 0)
    storage = torch.frombuffer(memory, dtype=torch.uint8, count=len(original), offset=start).copy_(original)
    copy = tensor.new_empty(0).set_(storage.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    return copy._neg_view() if tensor.is_neg() else copy


class GuardedAllocations(torch.overrides.TorchFunctionMode):
    """New tensors come guarded, and uninitialised ones full of NaN."""

    def __init__(self, at_end=True):
        super().__init__()
        self.at_end = at_end

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        if "empty" in name:
            result.untyped_storage().fill_(0xFF)
        elif name != "new_zeros":
            return result
        return guarded(result, self.at_end)
