"""Decide which backend runs a call."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import notices
from ..cpu import group_norm as cpu_kernel

BACKENDS = ("auto", "naive", "cpu")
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


def resolve(backend: str, device: torch.device, dtype: torch.dtype) -> str:
    """Return "cpu", "naive" or "torch" (torch's own kernel). `auto` falls back; a named backend raises."""
    if backend == "naive":
        return backend
    if device.type != "cpu":
        if backend == "cpu":
            raise ValueError(f"backend 'cpu' cannot take a tensor on {device}")
        if device.type != "meta":
            notices.post("kernel", f"there is no fused kernel for {device.type} devices; using torch's own.")
        return "torch"
    if dtype not in cpu_kernel.KINDS:
        if backend == "cpu":
            raise TypeError(f"backend 'cpu' takes x in float16, bfloat16 or float32, not {dtype}")
        return "naive"
    failure = cpu_kernel.prepare(dtype)
    if failure is None:
        return "cpu"
    if backend == "cpu":
        raise RuntimeError(f"backend 'cpu' cannot run: {failure}")
    notices.post("kernel", f"{failure}; using torch's own.")
    return "torch"
