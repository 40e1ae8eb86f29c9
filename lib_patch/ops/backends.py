"""Decide which backend runs a call."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import notices
from ..cpu import group_norm as cpu_group_norm
from ..cpu import upfirdn2d as cpu_upfirdn2d
from ..cuda import group_norm as cuda_group_norm
from ..cuda import upfirdn2d as cuda_upfirdn2d
from ..operands import KINDS

BACKENDS = ("auto", "naive", "cpu", "cuda")
KERNELS: dict[str, dict[str, Any]] = {  # by operation and device type; each has `prepare` and `run`
    "group_norm": {"cpu": cpu_group_norm, "cuda": cuda_group_norm},
    "upfirdn2d": {"cpu": cpu_upfirdn2d, "cuda": cuda_upfirdn2d},
}
_PLAIN_TYPES = {Tensor, torch.nn.Parameter, type(None)}

_is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling  # public since torch 2.3


def is_tracing() -> bool:
    """Whether torch.compile, torch.export or torch.jit.trace is building a graph."""
    return _is_compiling() or torch._C._is_tracing()


def is_recorded(*tensors: Tensor | None) -> bool:
    """Whether a tracer, compiler or transform is following torch's operations, and would miss a raw kernel."""
    return (
        is_tracing()
        or not _PLAIN_TYPES.issuperset(map(type, tensors))
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def needs_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    try:
        return torch.autocast(x.device.type, enabled=False)
    except (RuntimeError, AssertionError):  # this kind of device has none
        return contextlib.nullcontext()


def resolve(backend: str, device: torch.device, dtype: torch.dtype, operation: str = "group_norm") -> str:
    """Return "cpu", "cuda", "naive", or "torch" (its own kernels). `auto` falls back; a named backend raises."""
    if backend == "naive":
        return backend
    native = device.type
    if backend not in ("auto", native):
        raise ValueError(f"backend {backend!r} cannot take a tensor on {device}")
    if native == "meta":
        return "torch"
    if operation == "group_norm" and dtype not in KINDS:
        if backend != "auto":
            raise TypeError(f"backend {backend!r} takes x in float16, bfloat16 or float32, not {dtype}")
        return "naive"
    reason = obstacle(device, dtype, operation)
    if reason is None:
        return native
    if backend != "auto":
        raise RuntimeError(f"backend {backend!r} cannot run: {reason}")
    notices.post(reason, f"{reason}; using torch's own.")
    return "torch"


def obstacle(device: torch.device, dtype: torch.dtype, operation: str = "group_norm") -> str | None:
    """Get the device's fused kernel ready. Return None, or why it cannot run."""
    kernel = KERNELS[operation].get(device.type)
    return kernel.prepare(device, dtype) if kernel else f"there is no fused kernel for {device.type} devices"
