"""CLGroupNorm: a GroupNorm that runs the host's forward and ends in our kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import GroupNorm, functional  # by name, as Forge rebinds torch.nn's classes while it builds a model

from ...ops import checks
from ...ops.group_norm import GROUP_NORM
from ...ops.residual.reference import biased
from ...runtime import layout, torch_compat
from .. import edits, known
from ..stand_in import UPCAST, Interception, StandIn
from .widening import Widening

SMALL = 1 << 17
"""With fewer float32 elements, torch's CPU kernel is done before ours has started."""
_X_SIGMOID_X = "0f442ffe91cc9a1c"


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
        """Torch calls the argument `input`."""
        x = input if x is None else x
        if not isinstance(self, CLGroupNorm):  # an extension has kept this method past `remove`
            return type(self).forward(self, x)
        if torch_compat.is_recording():
            return super().forward(x)
        if type(x) is Widening:
            return CLGroupNorm.forward(self, x.as_subclass(Tensor)).as_subclass(Widening)
        found = _kernel_for(self, x) if type(x) is Tensor else None
        if found is None:
            return super().forward(x)
        return _run(super().forward, *found, None, None, False)[0]

    def edit_entries(self, entries: dict[str, Any], prefix: str) -> None:
        """Load (1, C, 1, 1) parameters too, as other channels-last norms save them."""
        for key in (prefix + "weight", prefix + "bias"):
            value = entries.get(key)
            if isinstance(value, Tensor) and value.dim() == 4 and value.shape == (1, value.numel(), 1, 1):
                entries[key] = value.flatten()  # `entries` is torch's copy of the caller's dict


CLGroupNorm.__module__ = "lib_patch"  # for pickles


def norm_silu(norm: Any, x: Tensor, add: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    """silu(norm(x + bias + add)), in one kernel if the norm's forward does nothing else.

    `add` has the shape (N, C), and `bias`, which a convolution has left out, (C,).
    """
    if add is not None and (type(add) is not Tensor or add.dtype != x.dtype or add.shape != x.shape[:2]):
        x, add, bias = _added(x, add, bias), None, None
    is_ours = type(x) is Tensor and type(norm).forward is CLGroupNorm.forward and torch_compat.is_unwatched(norm)
    if is_ours and (found := _kernel_for(norm, x)):
        y, is_fused = _run(super(CLGroupNorm, norm).forward, *found, add, bias, True)
        return y if is_fused else functional.silu(y)
    return functional.silu(norm(_added(x, add, bias)))


def is_silu(layer: Any) -> bool:
    return edits.is_plain(layer, nn.SiLU) and known.is_torchs(functional.silu, "silu")


def is_silu_function(function: Any) -> bool:
    """A1111 switches ldm's `nonlinearity` between two spellings of SiLU."""
    is_known = function is functional.silu or known.formula(function) == _X_SIGMOID_X
    return is_known and known.is_torchs(functional.silu, "silu")


def _added(x: Tensor, add: Tensor | None, bias: Tensor | None) -> Tensor:
    x = biased(x, bias)
    return x if add is None else x + layout.per_pixel(add, x)


def _kernel_for(norm: Any, x: Tensor) -> tuple[str, Tensor] | None:
    """The backend, and `x` in the layout that the result must have. None where the stock forward should run."""
    record = norm.__dict__.get(edits.RECORD)
    if edits.BUILT in norm.__dict__:
        return record["backend"] if record else "auto", x
    if record is None or x.is_nested:
        return None
    backend, on_cpu = record["backend"], x.is_cpu
    is_small = on_cpu and x.dtype == torch.float32 and x.numel() < SMALL
    if backend == "auto" and (is_small or not GROUP_NORM.suits(x)):
        return None
    if not (record["channels_last"] or x.is_contiguous()):
        x = x.contiguous(memory_format=torch_compat.suggest_memory_format(x) if on_cpu else torch.contiguous_format)
    return backend, x


def _run(forward: Callable[..., Any], backend: str, x: Tensor, add: Any, bias: Any, silu: bool) -> tuple[Any, bool]:
    def plain(function: Any, h: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        return _kernel(backend, h, None, None, False, *args, **kwargs) if _is_the_norm(function) else None

    def fused(function: Any, h: StandIn, *args: Any, **kwargs: Any) -> Tensor | None:
        if _is_the_norm(function) and (h.steps == (UPCAST,) or (silu and not h.steps)):
            return _kernel(backend, x, add, bias, silu, *args, **kwargs)
        return None

    return Interception(plain, fused).run(
        forward, x, None if add is None and bias is None else lambda: _added(x, add, bias)
    )


def _is_the_norm(function: Any) -> bool:
    return function is functional.group_norm and known.is_torchs(torch.group_norm, "group_norm")


def _kernel(
    backend: str, x: Tensor, add: Any, channel_add: Any, silu: bool, num_groups: int, weight: Any, bias: Any, eps: float
) -> Tensor:
    return GROUP_NORM(backend, (x, weight, bias, add, channel_add), (num_groups, eps, silu))


class _Rule(edits.Subclass):
    def of(self, stock: type) -> type:
        return CLGroupNorm if stock is GroupNorm else super().of(stock)

    def parts(self, stock: type) -> tuple[tuple[type, ...], dict[str, Any]]:
        return (CLGroupNorm, stock), {}


def _applies(module: Any, options: edits.Options) -> bool:
    """A plain GroupNorm, a GroupNorm32 or a fork's. Any other subclass may compute something else."""
    cls = edits.stock_class(module)
    return isinstance(module, GroupNorm) and (
        cls is GroupNorm or cls.__name__ == "GroupNorm32" or cls.__module__ in known.FORK_OPERATIONS
    )


RULE = _Rule("group norm", _applies)
