"""Park a GPU's tensors in RAM while a run has no room for them, and bring them back."""

import bisect
import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

BLOCK = 2**26
"""RAM is taken in blocks of this many bytes, as it is needed."""
MOST_PINNED = 2**32


class Lot:
    """A store in RAM for a device's tensors, each under a key.

    A copy that `store` or `load` has begun is complete after `wait`.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stored: dict[int, Any] = {}

    def store(self, key: int, x: Tensor) -> None:
        self.stored[key] = x.to("cpu", copy=True)

    def load(self, key: int) -> Tensor:
        return self.stored[key].to(self.device, copy=True)

    def wait(self, key: int) -> None:
        """Do nothing, since this class finishes each copy at once."""

    def forget(self, key: int) -> None:
        del self.stored[key]

    def close(self) -> None:
        self.stored.clear()


class _Span(NamedTuple):
    """A run of bytes within one block of RAM."""

    block: int
    start: int
    stop: int


class StreamedLot(Lot):
    """A lot that copies on a second CUDA stream, which overlaps with the computing where the RAM is pinned.

    That one stream makes every copy, so RAM can be handed on while a copy from it is still queued.
    A tensor may lie in several pieces, so no RAM is lost to gaps.
    """

    def __init__(self, device: torch.device, size: int, free_ram: float) -> None:
        """Prepare to hold `size` bytes. Pinned RAM cannot be swapped, so half of the free RAM stays unpinned."""
        super().__init__(device)
        self._block, self._may_pin = min(BLOCK, _aligned(size)), min(MOST_PINNED, free_ram / 2)
        self._stream, self._main = torch.cuda.Stream(device), torch.cuda.current_stream(device)
        self._blocks: list[Tensor] = []
        self._vacant: list[_Span] = []  # in order
        self._pinned: list[Tensor] = []
        self._moving: dict[int, tuple[Any, Tensor]] = {}  # or torch would give the tensor's memory to another

    def store(self, key: int, x: Tensor) -> None:
        if (like := torch.empty_like(x, device="meta")).stride() != x.stride():  # it has gaps
            x = x.new_empty_strided(x.shape, like.stride()).copy_(x)
        pieces, wanted = [], _aligned(x.nbytes)
        while wanted:
            pieces.append(span := self._take(wanted))
            wanted -= span.stop - span.start
        self.stored[key] = like, pieces
        self._copy(key, x, to_card=False)

    def load(self, key: int) -> Tensor:
        x = torch.empty_like(self.stored[key][0], device=self.device)
        self._copy(key, x, to_card=True)
        return x

    def _copy(self, key: int, x: Tensor, *, to_card: bool) -> None:
        rest = x.as_strided((x.numel(),), (1,))
        self._stream.wait_stream(self._main)  # which is making the tensor, or still using that memory for another
        self._moving[key] = None, x
        with torch.cuda.stream(self._stream):
            for block, start, stop in self.stored[key][1]:
                in_ram = self._blocks[block][start:stop].view(x.dtype)[: len(rest)]
                on_card, rest = rest[: len(in_ram)], rest[len(in_ram) :]
                (on_card if to_card else in_ram).copy_(in_ram if to_card else on_card, non_blocking=True)
        self._moving[key] = self._stream.record_event(), x

    def wait(self, key: int) -> None:
        self._main.wait_event(self._moving[key][0])
        del self._moving[key]

    def forget(self, key: int) -> None:
        """Free a tensor's spans and merge vacant neighbours, or a long video would crumble the RAM into tiny copies."""
        vacant = self._vacant
        for block, start, stop in self.stored.pop(key)[1]:
            low = high = bisect.bisect(vacant, (block, start, stop))
            if low and (vacant[low - 1].block, vacant[low - 1].stop) == (block, start):
                low, start = low - 1, vacant[low - 1].start
            if high < len(vacant) and vacant[high][:2] == (block, stop):
                high, stop = high + 1, vacant[high].stop
            vacant[low:high] = [_Span(block, start, stop)]

    def _take(self, wanted: int) -> _Span:
        """Return as many of those bytes as lie together: from the smallest span that has all, or else the largest."""
        if not self._vacant:
            self._vacant.append(_Span(len(self._blocks), 0, self._block))
            self._blocks.append(self._new_block())
        sizes = [span.stop - span.start for span in self._vacant]
        place = sizes.index(min((size for size in sizes if size >= wanted), default=max(sizes)))
        block, start, stop = self._vacant[place]
        self._vacant[place : place + 1] = [_Span(block, start + wanted, stop)] if start + wanted < stop else []
        return _Span(block, start, min(start + wanted, stop))

    def _new_block(self) -> Tensor:
        """Allocate and pin a block.

        Torch's own pinned tensors are rounded up to a power of two, and older versions never give them back.
        """
        block = torch.empty(self._block, dtype=torch.uint8, device="cpu")
        if (len(self._pinned) + 1) * self._block <= self._may_pin:
            if int(torch.cuda.cudart().cudaHostRegister(block.data_ptr(), self._block, 0)) == 0:
                self._pinned.append(block)
            else:
                self._may_pin = 0
                with contextlib.suppress(RuntimeError):  # CUDA reports that failure again at the next launch
                    torch.ones(1, device=self.device)
        return block

    def close(self) -> None:
        self._stream.synchronize()
        for block in self._pinned:
            torch.cuda.cudart().cudaHostUnregister(block.data_ptr())
        for holder in (self._blocks, self._pinned, self._vacant, self._moving, self.stored):
            holder.clear()


def _aligned(size: int) -> int:
    return -(-size // 256) * 256
