"""Resize a tensor by any ratio, with an upfirdn2d (upsample, filter, downsample) along each axis."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ...runtime import layout
from ...runtime.operands import widened
from .. import checks
from ..dispatch import must_use_torch_ops
from ..upfirdn2d import dispatch
from ..upfirdn2d.axis import Axis

MAX_SIDE, MAX_PIXELS = 1 << 20, 1 << 31


def _lanczos3(d: np.ndarray) -> np.ndarray:
    return np.sinc(d) * np.sinc(d / 3)


def _mitchell(d: np.ndarray) -> np.ndarray:
    """Evaluate Mitchell and Netravali's cubic, with B = C = 1/3."""
    return np.where(d < 1, np.polyval([21, -36, 0, 16], d), np.polyval([-7, 36, -60, 32], d))


def _kaiser(d: np.ndarray) -> np.ndarray:
    return np.sinc(d) * np.i0(5 * np.sqrt(1 - (d / 4) ** 2))


# Each with its radius in pixels. They need no scale, as every output's weights are made to sum to one.
FILTERS: dict[str, tuple[Callable[[np.ndarray], np.ndarray], int]] = {
    "lanczos3": (_lanczos3, 3),
    "mitchell": (_mitchell, 2),
    "kaiser": (_kaiser, 4),
}


def resample(x: Tensor, scale: float | tuple[float, float], filter: str = "lanczos3", edges: str = "cut") -> Tensor:  # noqa: A002
    """Resize `x`, of shape (N, C, H, W), by `scale` or (x, y), to the nearest whole size. Keeps its dtype and layout.

    The two pictures' edges line up, and shrinking is antialiased. `filter` is "lanczos3", "mitchell" or "kaiser".
    With `edges` "cut", the filter ends at an edge, and the weights that remain are scaled up to sum to one.
    With "wrap", it reads on from the opposite edge, so a texture that tiles still does.
    """
    checks.images("x", x)
    checks.choice("filter", filter, tuple(FILTERS))
    checks.choice("edges", edges, ("cut", "wrap"))
    if 0 in x.shape[2:]:
        raise ValueError(f"x of shape {tuple(x.shape)} has no pixels")
    scale_x, scale_y = checks.scales(scale)
    height, width = map(int, x.shape[2:])  # a tracer's sizes are tensors
    check_size("scale", width * scale_x, height * scale_y)
    new_height, new_width = (max(1, int(size + 0.5)) for size in (height * scale_y, width * scale_x))
    across, down = (
        resizer(*sizes, filter, wraps=edges == "wrap") for sizes in ((width, new_width), (height, new_height))
    )
    h = both_ways(x.to(widened(x.dtype)), across, down)
    return x.clone() if h is x else layout.match(h.to(x.dtype), x)


def both_ways(x: Tensor, across: "Resizer", down: "Resizer", rows: range | None = None) -> Tensor:
    if is_down_first(across, down):
        return across.apply(down.apply(x, 2, rows), 3)
    return down.apply(across.apply(x, 3), 2, rows)


def is_down_first(across: "Resizer", down: "Resizer") -> bool:
    """Return whether to resize the height first.

    Widening before the height shrinks would make a picture larger than both the input and the result.
    """
    return across.axis.up > across.axis.down and down.axis.up < down.axis.down


def check_size(name: str, width: float, height: float) -> None:
    if max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
        raise ValueError(
            f"{name} asks for {width:.0f} x {height:.0f} pixels; the limit is {MAX_PIXELS:,}, and {MAX_SIDE:,} a side"
        )


class Resizer:
    """The filter for one axis. It holds arrays, since a tensor made in inference mode would spoil later training."""

    def __init__(self, size: int, new_size: int, name: str, *, wraps: bool) -> None:
        self._wraps = wraps
        function, radius = FILTERS[name] if size != new_size else (np.ones_like, 1)
        up, down = (length // math.gcd(size, new_size) for length in (new_size, size))
        unit = max(up, down)  # a pixel of the coarser picture, among the stuffed samples
        # Output o lies at stuffed sample o * down + (down - up) / 2, so the taps are centred there.
        before = math.ceil(radius * unit - (down - up) / 2) - 1
        taps = 2 * before + down - up + 1
        self.axis = Axis(size, taps, up, down, before, before - up + 1)

        by_phase = np.zeros((self.axis.reach, up))
        by_phase.flat[:taps] = function(abs(np.arange(taps) - (taps - 1) / 2) / unit)
        by_phase /= by_phase.sum(0)
        self._weights = by_phase.ravel()[:taps][::-1].copy()

        # How much of each output's weight falls on the picture.
        inputs, phases = self.axis.first(np.arange(new_size, dtype=np.int64))
        running = np.pad(by_phase.cumsum(0), ((1, 0), (0, 0)))
        start, stop = (np.clip(edge - inputs, 0, self.axis.reach) for edge in (0, size))
        self._gains = 1 / (running[stop, phases] - running[start, phases])
        self._borders = int((start > 0).sum()), int((stop == self.axis.reach).sum())

    def inputs(self, outputs: range) -> range:
        """Return the range that must be read to make `outputs`. If the axis wraps, the range goes on past the edges."""
        first, last = (self.axis.first(output)[0] for output in (outputs[0], outputs[-1]))
        stop = last + self.axis.reach
        return range(first, stop) if self._wraps else range(max(first, 0), min(stop, self.axis.size))

    def apply(self, x: Tensor, dim: int, outputs: range | None = None) -> Tensor:
        """Resize along `dim`, which is 2 or 3. To make only some `outputs`, pass only their `inputs` as `x`."""
        whole = self.axis
        if whole.up == whole.down:
            return x
        if self._wraps and outputs is None:
            inputs = self.inputs(range(whole.out))
            x = x.index_select(dim, torch.arange(inputs.start, inputs.stop, device=x.device) % whole.size)
        outputs = outputs or range(whole.out)
        size, other = int(x.shape[dim]), Axis(int(x.shape[5 - dim]), 1)
        before = whole.before - outputs.start * whole.down + self.inputs(outputs).start * whole.up
        after = (len(outputs) - 1) * whole.down + whole.taps - size * whole.up - before
        part = whole._replace(size=size, before=before, after=after)
        weights = torch.as_tensor(self._weights, dtype=x.dtype, device=x.device)
        y = (
            dispatch(x, weights[:, None], part, other, "auto")
            if dim == 2
            else dispatch(x, weights[None], other, part, "auto")
        )

        if self._wraps:
            return y
        if must_use_torch_ops(y):  # ONNX loses a write into a view
            gains = torch.as_tensor(self._gains[outputs.start : outputs.stop], dtype=x.dtype, device=x.device)
            return y * (gains[:, None] if dim == 2 else gains)
        head, tail = self._borders
        for start, stop in ((outputs.start, min(head, outputs.stop)), (max(head, tail, outputs.start), outputs.stop)):
            if start < stop:
                gains = torch.as_tensor(self._gains[start:stop], dtype=x.dtype, device=x.device)
                y.narrow(dim, start - outputs.start, stop - start).mul_(gains[:, None] if dim == 2 else gains)
        return y


resizer = functools.lru_cache(maxsize=16)(Resizer)
