"""CLGroupNorm: a GroupNorm that runs the host's forward chain and ends in our kernel."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import GroupNorm, functional  # by name, as Forge rebinds torch.nn's classes while it builds a model

from .. import layout, ops
from ..ops import backends, checks
from . import classes, forks, redirect, state_dict, undo

# Forwards seen to hand the kernel another shape than they were given, as AnimateDiff's does.
_regrouping: "weakref.WeakSet[Callable[..., Any]]" = weakref.WeakSet()


class CLGroupNorm(GroupNorm):
    """A drop-in `nn.GroupNorm` on FastNorm's kernels. The output keeps the input's dtype and layout."""

    _fastnorm_stock = GroupNorm
    _fastnorm_backend = "auto"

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
        state_dict.accept_4d_parameters(self)

    @classes.override
    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, torch.fx.Proxy) or backends.is_tracing():
            return super().forward(x)
        checks.norm_input(x, self.num_groups)
        kernel = functools.partial(ops.group_norm, backend=self._fastnorm_backend)
        return redirect.call(super().forward, self._without_upcast(x), kernel)

    def _without_upcast(self, x: Tensor) -> Tensor:
        """GroupNorm32 wraps its norm in two copies, to float32 and back. The kernel needs neither.

        Skipping that class's forward would skip extensions' wrappers on it too. So it runs, on a
        view of `x` whose `.float()` copies nothing.
        """
        if type(self).__name__ != "GroupNorm32":
            return x
        view = x.view_as(x)
        vars(view)["float"] = lambda: x
        return view

    def _norm_silu(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        """silu(self(x + add)) in one kernel, if the forward chain turns out to do nothing but normalise.

        A chain that changes the tensor on the way in or out (`lora_functional` adds a second norm's
        result) makes the fused result wrong. It is then thrown away, and the steps run one by one.
        """
        stock_forward = super().forward
        chain = getattr(stock_forward, "__func__", stock_forward)
        if chain not in _regrouping:
            given = self._without_upcast(x)
            fused: list[tuple[Tensor, int]] = []

            def kernel(h: Tensor, *arguments: Any) -> Tensor:
                if h is not x and h is not given:
                    if h.shape != x.shape:
                        _regrouping.add(chain)
                    return ops.group_norm(h, *arguments, backend=self._fastnorm_backend)
                with _counting_edits() if torch.is_inference_mode_enabled() else contextlib.nullcontext():
                    y = ops.group_norm(h, *arguments, add=add, act="silu", backend=self._fastnorm_backend)
                fused.append((y, y._version))
                return y

            y = redirect.call(stock_forward, given, kernel)
            if len(fused) == 1 and y is fused[0][0] and y._version == fused[0][1]:
                return y
        return functional.silu(self(x if add is None else x + layout.per_pixel(add, x)))


@contextlib.contextmanager
def _counting_edits() -> Iterator[None]:
    """Tensors made in inference mode have no version counter, so leave that mode."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def patch(norm: GroupNorm, backend: str) -> None:
    """Swap a plain GroupNorm, a GroupNorm32 or a fork's. Any other subclass may compute something else, and stays."""
    cls = type(norm)
    if not isinstance(norm, CLGroupNorm):
        if not (cls is GroupNorm or cls.__name__ == "GroupNorm32" or forks.is_norm(cls)):
            return
        classes.swap(norm, CLGroupNorm)
        undo.keep_hook(norm, state_dict.accept_4d_parameters(norm))
    undo.set_attribute(norm, "_fastnorm_backend", backend)
