"""The geometry of upfirdn2d along one axis."""

from typing import Any, NamedTuple


class Axis(NamedTuple):
    """out[o] = sum of flipped_kernel[t] * stuffed[o * down + t - before], where stuffed[i * up] is x[i]."""

    size: int
    taps: int
    up: int = 1
    down: int = 1
    before: int = 0
    after: int = 0

    @property
    def padded(self) -> int:
        return self.size * self.up + self.before + self.after

    @property
    def out(self) -> int:
        return (self.padded - self.taps) // self.down + 1

    @property
    def reach(self) -> int:
        """Return the most inputs that one output reads."""
        return -(-self.taps // self.up)

    @property
    def is_mostly_padding(self) -> bool:
        """Return whether the padding dwarfs both input and output, as when `down` and the pads are in the millions."""
        return max(self.before, 0) + max(self.after, 0) > 64 * (self.size * self.up + self.taps + self.out)

    def first(self, output: Any) -> tuple[Any, Any]:
        """Return the first input that an output reads, which may lie outside, and its tap. `output` may be an array."""
        position = output * self.down - self.before
        return -(-position // self.up), -position % self.up

    def transposed(self) -> "Axis":
        """Return the axis that, with the flipped kernel, takes the output's gradient to the input's."""
        before = self.taps - 1 - self.before
        after = (self.size - 1) * self.up + self.taps - self.out * self.down - before
        return Axis(self.out, self.taps, self.down, self.up, before, after)
