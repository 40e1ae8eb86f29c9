"""What is noted about one recorded call, and whether the record gained by it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

MANY_BREAKS, FEW_CONVOLUTIONS, FEW_RESTARTS = 8, 4, 4
"""A record has lost after so many breaks with so few convolutions for each. See `Outcome.keeps_range` for the last."""


class Shown(NamedTuple):
    """A picture or a video that other code took whole."""

    bytes: int
    was_scaled: bool
    file: str | None
    """The file of that code, or None if it only kept the tensor."""


@dataclass
class Outcome:
    """How a recorded call went, over all the parts in which its graph was computed."""

    width: int = 0
    height: int = 0
    dtype: torch.dtype | None = None
    """The size and the dtype are those of the convolution with the most pixels."""
    scaled: bool = False
    strips: int = 0
    bytes: int = 0
    """The most bytes on the device."""
    parked: int = 0
    """The most bytes in RAM."""
    moved: int = 0
    """All the bytes that went between the device and RAM."""
    has_given_up: bool = False
    has_stepped_aside: bool = False

    convolutions: int = 0
    restarts: int = 0
    """The convolutions whose input was no placeholder, but a tensor that other code had made."""
    breaks: int = 0
    """The times that convolutions had to be computed before the model had ended."""
    has_fp16_norm: bool = False
    largest: int = 0
    """The bytes of the largest result of a convolution."""
    stock_bytes: int = 0
    """The most bytes that the model was seen to hold at once. Stock needs at least so many."""
    shown: list[Shown] = field(default_factory=list)

    def large_shown(self) -> list[Shown]:
        """Return what other code took, but for small pictures such as attention's, which cost nothing."""
        return [each for each in self.shown if 4 * each.bytes > self.largest]

    def keeps_range(self) -> bool:
        """Return whether the graph could carry numbers that overflow fp16, as it does if other code only reads."""
        return self.has_fp16_norm and self.restarts < FEW_RESTARTS

    def is_losing(self) -> bool:
        """Return whether other code forces whole tensors so often that the model had better go on as it is."""
        is_broken_up = self.breaks >= MANY_BREAKS and self.convolutions < FEW_CONVOLUTIONS * self.breaks
        return is_broken_up and not self.keeps_range()

    def has_gained(self) -> bool:
        """Return whether the model's next call should be recorded too."""
        if self.has_stepped_aside or not self.convolutions:
            return False
        return len(self.large_shown()) < 2 or (self.scaled and self.keeps_range())
