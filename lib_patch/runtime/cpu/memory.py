"""Ask Linux for huge pages, which make a large new tensor cheap to touch for the first time."""

import ctypes
import sys

from torch import Tensor

_HUGE_PAGE = 2 << 20
_LEAST = 2 * _HUGE_PAGE  # a block of this size holds a whole huge page, wherever it starts
_MADV_HUGEPAGE = 14

if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def gains_from_huge_pages(size: int) -> bool:
    return sys.platform == "linux" and size >= _LEAST


def prefer_huge_pages(fresh: Tensor) -> None:
    """Ask Linux for 2 MB pages: faulting in 4 kB ones takes longer than the kernel's arithmetic."""
    if sys.platform == "linux" and gains_from_huge_pages(fresh.nbytes):
        skipped = -fresh.data_ptr() % _HUGE_PAGE
        length = (fresh.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
        _madvise(fresh.data_ptr() + skipped, length, _MADV_HUGEPAGE)  # only advice, so a refusal is fine
