"""Group norms become `CLGroupNorm`, which does what the host's forward does and ends in FastNorm's kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import GroupNorm, functional  # by name, as Forge rebinds torch.nn's classes while it builds a model

from ...ops import checks
from ...ops.group_norm import GROUP_NORM
from ...ops.residual.reference import biased
from ...runtime import layout, torch_compat
from .. import edits, known, layer_calls, layout_guard, pickles
from ..intercept import Interceptor

SMALL = 1 << 19
"""Torch's CPU kernel is as fast below this many contiguous float32 elements, or a sixteenth as many channels-last."""
_TORCHS = torch_compat.GROUP_NORM


class CLGroupNorm(torch_compat.EditsWhatItLoads, GroupNorm):
    """A drop-in `nn.GroupNorm` on FastNorm's kernels. The output keeps the input's dtype and layout."""

    _fastnorm_stock = GroupNorm

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        checks.count("num_channels", num_channels)
        checks.groups(num_groups, num_channels)
        checks.eps(eps)
        super().__init__(num_groups, num_channels, eps, affine, device, dtype)
        vars(self)[edits.BUILT] = True

    def forward(self, x: Any = None, input: Any = None) -> Tensor:  # type: ignore[override]  # noqa: A002
        """Normalise `x`, which may also be passed under torch's name for it, `input`."""
        x = input if x is None else x
        if not isinstance(self, CLGroupNorm):  # an extension has kept this method past `remove`
            return type(self).forward(self, x)
        if torch_compat.is_tracing():
            return super().forward(x)
        found = _kernel_for(self, x) if type(x) is Tensor else None
        if found is None:
            return super().forward(x)
        if not torch.is_grad_enabled() and (y := _run(self, *found, None, None, False)) is not None:
            return y
        with Interceptor(self, {"group_norm": _answer}):
            return super().forward(x)

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        if not pickles.OLD_KEYS.isdisjoint(state):
            pickles.migrations().convert_all(self)

    def edit_entries(self, entries: dict[str, Any], prefix: str) -> None:
        """Load (1, C, 1, 1) parameters too, as other channels-last norms save them."""
        for key in (prefix + "weight", prefix + "bias"):
            value = entries.get(key)
            if isinstance(value, Tensor) and value.dim() == 4 and value.shape == (1, value.numel(), 1, 1):
                entries[key] = value.flatten()  # `entries` is torch's copy of the caller's dict


CLGroupNorm.__module__ = "lib_patch"  # for pickles


def norm_silu(norm: nn.Module, x: Tensor, add: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    """Return silu(norm(x + bias + add)), from one kernel if we know the norm's whole forward.

    `add` has the shape (N, C). `bias`, which a convolution has left out, has the shape (C,).
    """
    if add is not None and (type(add) is not Tensor or add.dtype != x.dtype or add.shape != x.shape[:2]):
        x, add, bias = _added(x, add, bias), None, None
    is_ours = type(x) is Tensor and type(norm).forward is CLGroupNorm.forward and torch_compat.is_unwatched(norm)
    y = _run(norm, *found, add, bias, True) if is_ours and (found := _kernel_for(norm, x)) else None
    return functional.silu(norm(_added(x, add, bias))) if y is None else y


def is_silu(layer: object) -> bool:
    """Return whether the layer is a plain SiLU whose call may be skipped. Check `edits.may_fuse` first."""
    return type(layer) is nn.SiLU and torch_compat.is_unwatched(layer)


def _added(x: Tensor, add: Tensor | None, bias: Tensor | None) -> Tensor:
    x = biased(x, bias)
    return x if add is None else x + layout.per_pixel(add, x)


def _kernel_for(norm: nn.Module, x: Tensor) -> tuple[str, Tensor] | None:
    """Return the backend, and `x` in the layout that the result must have, or None if the stock forward should run."""
    own = norm.__dict__
    state = own.get(edits.STATE)
    if edits.BUILT in own:
        return state.options.backend if state else "auto", x
    if state is None or x.is_nested:
        return None
    backend, on_cpu = state.options.backend, x.is_cpu
    is_small = on_cpu and x.dtype is torch.float32 and x.numel() < (SMALL if x.is_contiguous() else SMALL >> 4)
    if backend == "auto" and (is_small or not GROUP_NORM.suits(x)):
        return None
    if not (x.is_contiguous() or layout_guard.is_channels_last(norm)):
        x = x.contiguous(memory_format=torch_compat.suggest_memory_format(x) if on_cpu else torch.contiguous_format)
    return backend, x


def _run(norm: Any, backend: str, x: Tensor, add: Tensor | None, bias: Tensor | None, silu: bool) -> Tensor | None:
    """Return the kernel's result, or None unless we know the norm's whole forward."""
    if type(norm) is CLGroupNorm and _is_seen_in_float32(x):  # a host's class would cast the result back
        return None
    is_torchs = torch.group_norm is _TORCHS and known.is_torchs(functional.group_norm, "group_norm")
    found = is_torchs and layer_calls.weight_getter(norm, GroupNorm)(norm, x)
    if not found:
        return None
    return _unless_refused(norm, GROUP_NORM.run, backend, (x, *found, add, bias), (norm.num_groups, norm.eps, silu))


def _answer(norm: nn.Module, function: object, x: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    """Answer the call of `functional.group_norm` inside a forward that we do not know."""
    found = function is not _TORCHS and torch.group_norm is _TORCHS and _kernel_for(norm, x)
    if not found:
        return None
    tensors = (found[1], kwargs["weight"], kwargs["bias"], None, None)
    y = _unless_refused(norm, GROUP_NORM, found[0], tensors, (args[0], kwargs["eps"], False))
    return y.float() if y is not None and _is_seen_in_float32(y) else y


def _is_seen_in_float32(x: Tensor) -> bool:
    """Return whether the result must be float32, as stock's is under a card's autocast and unknown code could tell."""
    return layout_guard.has_unknown_code() and x.is_cuda and torch_compat.autocast_dtype() is not None


def _unless_refused(norm: nn.Module, operation: Callable[..., Tensor], *arguments: object) -> Tensor | None:
    """Run the operation, or return None if our checks refuse its arguments.

    Torch may still take them, as it takes FP8 weights under autocast. If not, torch says why.
    """
    try:
        return operation(*arguments)
    except (TypeError, ValueError):
        if edits.BUILT in norm.__dict__:
            raise
        return None


class _Rule(edits.Subclass):
    def of(self, stock: type) -> type:
        return CLGroupNorm if stock is GroupNorm else super().of(stock)

    def parts(self, stock: type) -> tuple[tuple[type, ...], dict[str, Any]]:
        return (CLGroupNorm, stock), {}


def _applies(module: nn.Module, options: edits.Options) -> bool:
    return isinstance(module, GroupNorm) and known.kind_of(edits.stock_class(module)) is GroupNorm


RULE = _Rule("group norm", applies=_applies)
