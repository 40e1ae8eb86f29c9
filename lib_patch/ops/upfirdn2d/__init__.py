"""StyleGAN2's upfirdn2d, which upsamples a picture, applies an FIR filter, and downsamples it."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.operands import ALL_KINDS
from .. import checks
from ..dispatch import BACKENDS, Operation, must_use_torch_ops, needs_gradients
from . import cases, cpu, cuda, reference
from .axis import Axis

UPFIRDN2D = Operation(
    "upfirdn2d", reference.naive, reference.fastest, {"cpu": cpu, "cuda": cuda}, cases.try_on, dtypes=ALL_KINDS
)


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
    checks.choice("backend", backend, BACKENDS)
    vertical = Axis(int(x.shape[2]), int(kernel.shape[0]), up_y, down_y, y0, y1)
    horizontal = Axis(int(x.shape[3]), int(kernel.shape[-1]), up_x, down_x, x0, x1)
    if vertical.out < 1 or horizontal.out < 1:
        raise ValueError(
            f"kernel ({vertical.taps} x {horizontal.taps}) is larger than "
            f"the padded input ({vertical.padded} x {horizontal.padded})"
        )
    return dispatch(x, kernel, vertical, horizontal, backend)


def dispatch(x: Tensor, kernel: Tensor, vertical: Axis, horizontal: Axis, backend: str) -> Tensor:
    """Run upfirdn2d on arguments that are already checked."""
    arguments = (x, kernel, vertical, horizontal)
    if vertical.is_mostly_padding or horizontal.is_mostly_padding:  # the other ways would build it
        return reference.gathering(*arguments)
    if backend == "naive":
        return reference.naive(*arguments)
    if must_use_torch_ops(x, kernel) or x.numel() == 0:
        return reference.fastest(*arguments)
    if not needs_gradients(x, kernel):
        return UPFIRDN2D.run(backend, (x, kernel), (vertical, horizontal))
    if UPFIRDN2D.resolve(backend, x.device, x.dtype) == "torch" or kernel.requires_grad:
        return reference.fastest(*arguments)
    return _DifferentiableKernel.apply(*arguments, backend)


class _DifferentiableKernel(torch.autograd.Function):
    """The derivative of an upfirdn2d is another upfirdn2d, so derivatives of every order run on the kernel."""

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
