"""Upsample, filter and downsample."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import layout
from ..cuda.errors import CudaError
from ..fir import Axis
from ..operands import widened
from . import backends, checks

_MOST_STUFFING = 4  # beyond this factor, gathering costs less than convolving zeros


def upfirdn2d(
    x: Tensor,
    kernel: Tensor,
    up: int | tuple[int, int] = 1,
    down: int | tuple[int, int] = 1,
    pad: tuple[int, int] | tuple[int, int, int, int] = (0, 0),
    *,
    backend: str = "auto",
) -> Tensor:
    """Resample `x`, of shape (N, C, H, W), and return it in the same dtype and layout.

    1. Put `up` - 1 zeros after each pixel. `up` and `down` are an int or (x, y).
    2. Pad with zeros, or crop where `pad` is negative. It is (before, after) or (x0, x1, y0, y1).
    3. Convolve with `kernel`. A 1-D one is applied along both axes.
    4. Keep every `down`-th pixel, which leaves (size * up + before + after - taps) // down + 1.

    `backend` is as in `group_norm`.
    """
    checks.images("x", x)
    checks.tensor("kernel", kernel)
    if kernel.dim() not in (1, 2) or kernel.numel() == 0:
        raise ValueError(f"kernel must have one or two dimensions, none empty, not the shape {tuple(kernel.shape)}")
    checks.companion("kernel", kernel, kernel.shape, x)
    (up_x, up_y), (down_x, down_y) = checks.factors("up", up), checks.factors("down", down)
    x0, x1, y0, y1 = checks.padding(pad)
    checks.choice("backend", backend, backends.BACKENDS)
    vertical = Axis(x.shape[2], kernel.shape[0], up_y, down_y, y0, y1)
    horizontal = Axis(x.shape[3], kernel.shape[-1], up_x, down_x, x0, x1)
    if vertical.out < 1 or horizontal.out < 1:
        raise ValueError(
            f"kernel ({vertical.taps} x {horizontal.taps}) is larger than "
            f"the padded input ({vertical.padded} x {horizontal.padded})"
        )
    return dispatch(x, kernel, vertical, horizontal, backend)


def dispatch(x: Tensor, kernel: Tensor, vertical: Axis, horizontal: Axis, backend: str) -> Tensor:
    """For checked arguments."""
    arguments = (x, kernel, vertical, horizontal)
    if backend == "naive":
        return naive(*arguments)
    if x.numel() and not backends.is_recorded(x, kernel):
        chosen = backends.resolve(backend, x.device, x.dtype, "upfirdn2d")
        if chosen != "torch" and not backends.needs_gradients(kernel):
            try:
                if backends.needs_gradients(x):
                    return _DifferentiableKernel.apply(*arguments, backend)
                return backends.KERNELS["upfirdn2d"][chosen].run(*arguments)
            except CudaError:  # the driver refused a launch, and the kernel has retired
                backends.resolve(backend, x.device, x.dtype, "upfirdn2d")  # raises, or says why
    factor = max(vertical.up, vertical.down, horizontal.up, horizontal.down)
    return _gathering(*arguments) if factor > _MOST_STUFFING and x.numel() else naive(*arguments)


def naive(x: Tensor, kernel: Tensor, vertical: Axis, horizontal: Axis) -> Tensor:
    """The definition, in float32 or better."""
    samples, channels, height, width = x.shape
    h = x.to(widened(x.dtype)).reshape(samples * channels, 1, height, 1, width, 1)
    h = functional.pad(h, (0, horizontal.up - 1, 0, 0, 0, vertical.up - 1)).flatten(4).flatten(2, 3)
    pads = (horizontal.before, horizontal.after, vertical.before, vertical.after)
    h = functional.pad(functional.pad(h, [max(pad, 0) for pad in pads]), [min(pad, 0) for pad in pads])
    flipped = kernel.to(h.dtype).flip(tuple(range(kernel.dim())))
    with backends.without_autocast(x):
        for weights in (flipped[None, :], flipped[:, None]) if kernel.dim() == 1 else (flipped,):
            h = functional.conv2d(h, weights[None, None])
    h = h[:, :, :: vertical.down, :: horizontal.down]
    return layout.match(h.to(x.dtype).reshape(samples, channels, vertical.out, horizontal.out), x)


def _gathering(x: Tensor, kernel: Tensor, vertical: Axis, horizontal: Axis) -> Tensor:
    """Plain torch operations that visit only the real pixels. `resample` has factors in the thousands."""
    h = functional.pad(x.to(widened(x.dtype)), (0, 1, 0, 1))  # a zero pixel, for what lies outside
    flipped = kernel.to(h.dtype).flip(tuple(range(kernel.dim())))
    flipped = functional.pad(torch.outer(flipped, flipped) if kernel.dim() == 1 else flipped, (0, 1, 0, 1))
    total: Any = 0
    for rows, taps_y in _reads(vertical, x.device):
        band = h.index_select(2, rows)
        for columns, taps_x in _reads(horizontal, x.device):
            total = total + band.index_select(3, columns) * flipped[taps_y[:, None], taps_x]
    return layout.match(total.to(x.dtype), x)


def _reads(axis: Axis, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """For each step of the axis's reach, every output's input and tap. One past the last stands for none."""
    inputs, taps = axis.first(torch.arange(axis.out, device=device))
    steps = torch.arange(axis.reach, device=device)[:, None]
    inputs, taps = inputs + steps, (taps + steps * axis.up).clamp(max=axis.taps)
    unused = (inputs < 0) | (inputs >= axis.size) | (taps == axis.taps)
    return list(zip(inputs.masked_fill(unused, axis.size), taps, strict=True))


class _DifferentiableKernel(torch.autograd.Function):
    """The derivative of an upfirdn2d is another, so every order runs on the kernel."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        _, kernel, *ctx.axes, ctx.backend = arguments
        ctx.save_for_backward(kernel)
        return dispatch(*arguments)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        (kernel,) = ctx.saved_tensors
        vertical, horizontal = (axis.transposed() for axis in ctx.axes)
        flipped = kernel.flip(tuple(range(kernel.dim())))
        return dispatch(upstream[0], flipped, vertical, horizontal, ctx.backend), None, None, None, None
