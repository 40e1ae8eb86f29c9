"""Group normalisation, with a fused add before it and a fused SiLU after it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import layout
from ..cuda.errors import CudaError
from ..operands import widened
from . import backends, checks


def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    add: Tensor | None = None,
    act: str | None = None,
    backend: str = "auto",
) -> Tensor:
    """Normalise `x`, of shape (N, C, ...), and return it in the same dtype and layout.

    1. Add `add`, of shape (N, C), to every pixel.
    2. Split each sample's channels into `num_groups` runs. From each, subtract its mean and divide
       by sqrt(biased variance + `eps`).
    3. Multiply by `weight` and add `bias`, both of shape (C,).
    4. Apply `act`: None or "silu".

    `backend` is "auto", "naive" (plain torch operations), "cpu" (the Numba kernel) or "cuda".
    "auto" falls back and says why once; a named backend that cannot run raises.
    """
    checks.norm_input(x, num_groups)
    samples, channels = x.shape[:2]
    checks.companion("weight", weight, (channels,), x)
    checks.companion("bias", bias, (channels,), x)
    checks.companion("add", add, (samples, channels), x)
    checks.eps(eps)
    checks.choice("act", act, (None, "silu"))
    checks.choice("backend", backend, backends.BACKENDS)
    arguments = (x, int(num_groups), weight, bias, float(eps), add, act == "silu")

    if backends.is_recorded(x, weight, bias, add):
        return naive(*arguments)
    chosen = backends.resolve(backend, x.device, x.dtype)
    if chosen == "naive" or x.numel() == 0:
        return naive(*arguments)
    if chosen == "torch":
        return _torch_kernel(*arguments)
    kernel = backends.KERNELS["group_norm"][chosen].run
    try:
        if backends.needs_gradients(x, weight, bias, add):
            return _DifferentiableKernel.apply(kernel, *arguments)
        return kernel(*arguments)
    except CudaError:  # the driver refused a launch, and the kernel has retired
        backends.resolve(backend, x.device, x.dtype)  # raises, or says why
        return _torch_kernel(*arguments)


def naive(
    x: Tensor, num_groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, add: Tensor | None, silu: bool
) -> Tensor:
    """The definition, in float32 or better: a variance overflows float16 from |x| = 256."""
    samples, channels = x.shape[:2]
    width = channels // num_groups
    h = x.to(widened(x.dtype)).reshape(samples, num_groups, width, math.prod(x.shape[2:]))
    if add is not None:
        h = h + add.to(h.dtype).reshape(samples, num_groups, width, 1)
    # The first mean is rounded at the size of x; the second takes out what that left.
    h = h - _group_mean(h.detach())
    h = h - _group_mean(h)
    variance = _group_mean(h.square())
    h = h * torch.rsqrt(variance + 0 * variance + eps)  # an overflow must show as NaN, not as a group of zeros
    if weight is not None:
        h = h * weight.to(h.dtype).reshape(num_groups, width, 1)
    if bias is not None:
        h = h + bias.to(h.dtype).reshape(num_groups, width, 1)
    if silu:
        h = functional.silu(h)
    return layout.match(h.to(x.dtype).reshape(x.shape), x)


def _group_mean(h: Tensor) -> Tensor:
    return h.mean(3, keepdim=True).mean(2, keepdim=True)  # both axes at once loses digits when channels-last


def _torch_kernel(
    x: Tensor, num_groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, add: Tensor | None, silu: bool
) -> Tensor:
    # Torch's CPU kernels lose digits on channels-last or half input, and its GPU ones refuse mixed dtypes.
    mixed = any(t is not None and t.dtype != x.dtype for t in (weight, bias, add))
    dtype = widened(x.dtype) if mixed or x.is_cpu else x.dtype
    h = x.to(dtype)
    if add is not None:
        h = h + layout.per_pixel(add.to(dtype), x)
    if weight is None and bias is not None:  # torch's backward fails on a bias alone
        weight = torch.ones_like(bias)
    weight, bias = (t if t is None else t.to(dtype) for t in (weight, bias))
    h = torch.group_norm(h.contiguous(), num_groups, weight, bias, eps)
    return layout.match((functional.silu(h) if silu else h).to(x.dtype), x)


class _DifferentiableKernel(torch.autograd.Function):
    """The kernel going forward; going back, the derivative of `naive`. Only the inputs are kept."""

    @staticmethod
    def forward(ctx: Any, kernel: Callable[..., Tensor], *arguments: Any) -> Tensor:
        x, ctx.num_groups, weight, bias, ctx.eps, add, ctx.silu = arguments
        ctx.save_for_backward(x, weight, bias, add)
        return kernel(*arguments)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        higher_order = torch.is_grad_enabled()
        with torch.enable_grad():
            # Fresh views keep the derivatives partial when one argument is, or came from, another.
            x, weight, bias, add = (t if t is None else t.view_as(t) for t in ctx.saved_tensors)
            arguments: Any = (x, ctx.num_groups, weight, bias, ctx.eps, add, ctx.silu)
            wanted = [a for a, needed in zip(arguments, ctx.needs_input_grad[1:], strict=True) if needed]
            found = iter(torch.autograd.grad(naive(*arguments), wanted, upstream, create_graph=higher_order))
        return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)
