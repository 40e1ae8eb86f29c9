"""Send an operation's call to its backend: a kernel of ours, torch's own kernels, or the plain definition.

The checks, the choice and the launch plan are made once for each signature, which is a call's options and its tensors'
shapes, strides, dtypes and devices.
"""

import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..runtime import notices, torch_compat
from ..runtime.cuda.errors import CudaError
from ..runtime.cuda.kernels import Kernels
from ..runtime.operands import KINDS

BACKENDS = ("auto", "naive", "cpu", "cuda")
_PLAIN_TYPES = {Tensor, torch.nn.Parameter, type(None)}
_MOST_SHAPES, _MOST_PLANS = 1024, 8  # the second is for each shape

Tensors = tuple[Tensor | None, ...]
Function = Callable[..., Tensor]


@dataclass(eq=False)
class Operation:
    """An operation with all its backends.

    Each of its functions takes the call's tensors, then its options. The first tensor decides the backend.
    """

    name: str
    reference: Function
    """The definition in plain torch operations, which is the backend "naive"."""
    fallback: Function
    """The fastest way to compute the result without a kernel of ours."""
    kernels: dict[str, ModuleType]
    """A module for each type of device. `prepare(device, dtype)` returns None, or why the kernel cannot run.
    `plan(...)` returns the function that runs it, for any call with that signature.
    """
    try_on_card: Callable[[torch.device], None]
    """A function that runs the self-check's cases on a card, and raises if one fails."""
    check: Callable[..., None] = lambda *_: None
    dtypes: Collection[torch.dtype] = tuple(KINDS)
    _plans: dict[Any, list[Any]] = field(default_factory=dict, init=False)
    _choices: dict[Any, bool] = field(default_factory=dict, init=False)

    @property
    def on_cards(self) -> Kernels:
        return self.kernels["cuda"].KERNELS

    def __call__(self, backend: str, tensors: Tensors, options: tuple[object, ...] = ()) -> Tensor:
        """Run the operation for a caller that may be traced, or may want gradients."""
        if must_use_torch_ops(*tensors):
            return self.reference(*tensors, *options)
        if not needs_gradients(*tensors):
            return self.run(backend, tensors, options)
        launch = self._plan(backend, tensors, options)
        if launch in (self.reference, self.fallback):
            return launch(*tensors, *options)
        return _Differentiable.apply(self, backend, options, *tensors)

    def run(self, backend: str, tensors: Any, options: tuple[object, ...] = ()) -> Tensor:
        """Run the operation for a caller that has made sure that nothing is tracing, and that no gradient is wanted."""
        key, present = (backend, options, tensors[0].shape), [t for t in tensors if t is not None]
        gaps = len(present) < len(tensors) and [t is None for t in tensors]
        for known_gaps, matches, launch in self._plans.get(key, ()):  # noqa: B007 - `launch` is used below
            if gaps == known_gaps and matches(*present):
                break
        else:
            launch = self._plan(backend, tensors, options)
            if not must_use_torch_ops(*present):
                if len(self._plans) >= _MOST_SHAPES:
                    self.forget()
                plan = gaps, torch_compat.matcher(*present), launch
                self._plans[key] = [plan, *self._plans.get(key, ())][:_MOST_PLANS]
        try:
            return launch(*tensors, *options)
        except CudaError:  # the driver refused a launch, and the kernel has retired
            self.forget()
            return self._plan(backend, tensors, options)(*tensors, *options)

    def _plan(self, backend: str, tensors: Any, options: tuple[object, ...]) -> Function:
        self.check(*tensors, *options)
        x = tensors[0]
        chosen = self.resolve(backend, x.device, x.dtype)
        if chosen == "naive" or x.numel() == 0 or must_use_torch_ops(*tensors):
            return self.reference
        return self.fallback if chosen == "torch" else self.kernels[chosen].plan(*tensors, *options)

    def forget(self) -> None:
        self._plans.clear()
        self._choices.clear()

    def suits(self, x: Tensor) -> bool:
        """Return whether "auto" would take a kernel of ours."""
        key = x.device, x.dtype
        if (found := self._choices.get(key)) is None:
            is_for_cards = x.is_cpu and "cpu" not in self.kernels  # which is no news
            found = self._choices[key] = not is_for_cards and self.resolve("auto", *key) in self.kernels
        return found

    def resolve(self, backend: str, device: torch.device, dtype: torch.dtype) -> str:
        """Return "cpu", "cuda", "naive", or "torch" (its own kernels). `auto` falls back; a named backend raises."""
        if backend == "naive":
            return backend
        if backend not in ("auto", device.type):
            raise ValueError(f"backend {backend!r} cannot take a tensor on {device}")
        if device.type == "meta":
            return "torch"
        if dtype not in self.dtypes:
            if backend != "auto":
                raise TypeError(f"backend {backend!r} takes x in float16, bfloat16 or float32, not {dtype}")
            return "naive"
        reason = self.obstacle(device, dtype)
        if reason is None:
            return device.type
        if backend != "auto":
            raise RuntimeError(f"backend {backend!r} cannot run: {reason}")
        notices.post(reason, f"{reason}; using torch's own.")
        return "torch"

    def obstacle(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Get the device's kernel ready. Return None, or why it cannot run."""
        kernel = self.kernels.get(device.type)
        return kernel.prepare(device, dtype) if kernel else f"there is no fused kernel for {device.type} devices"


def must_use_torch_ops(*tensors: Tensor | None) -> bool:
    """Return whether a tracer, a transform or a tensor subclass is following torch's operations."""
    return torch_compat.is_tracing() or not _PLAIN_TYPES.issuperset(map(type, tensors))


def needs_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    try:
        return torch.autocast(x.device.type, enabled=False)
    except (RuntimeError, AssertionError):  # this kind of device has none
        return contextlib.nullcontext()


class _Differentiable(torch.autograd.Function):
    """An autograd function that runs the kernel forward, and the reference's derivative backward.

    It keeps only the inputs.
    """

    @staticmethod
    def forward(ctx: Any, operation: Operation, backend: str, options: tuple[object, ...], *tensors: Tensor) -> Tensor:
        ctx.reference, ctx.options = operation.reference, options
        ctx.save_for_backward(*tensors)
        return operation.run(backend, tensors, options)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        higher_order = torch.is_grad_enabled()
        with torch.enable_grad():
            # Fresh views keep the derivatives partial when one argument is, or came from, another.
            tensors = [t if t is None else t.view_as(t) for t in ctx.saved_tensors]
            wanted: Any = [t for t, needed in zip(tensors, ctx.needs_input_grad[3:], strict=True) if needed]
            y = ctx.reference(*tensors, *ctx.options)
            found = iter(torch.autograd.grad(y, wanted, upstream, create_graph=higher_order))
        return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)
