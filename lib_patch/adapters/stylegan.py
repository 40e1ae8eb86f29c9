"""Stand in for the compiled extensions that StyleGAN2's code wants, in BasicSR and spandrel, and speed up MAT.

Those packages' own Python still runs; it finds our operations where the extensions would be.
"""

import functools
import re
import threading
import weakref
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..ops.upfirdn2d import UPFIRDN2D
from ..runtime import layout, notices
from ..runtime.undo import UndoLog
from .imports import ImportWatcher

_PACKAGES = ("basicsr", "gfpgan", "spandrel", "spandrel_extra_arches")
_log = UndoLog()


def _filter_planes(x: Tensor, kernel: Tensor, *numbers: int) -> Tensor:
    """Stand in for `upfirdn2d_native`. Its callers use `.view`, so the result is contiguous."""
    factors: Any = numbers
    return ops.upfirdn2d(x.contiguous(), kernel, factors[:2], factors[2:4], factors[4:])


def _filter_pixels(x: Tensor, kernel: Tensor, *numbers: int) -> Tensor:
    """Stand in for `upfirdn2d_ext.upfirdn2d`, which takes pictures of the shape (N, H, W, C)."""
    return _filter_planes(x.permute(0, 3, 1, 2), kernel, *numbers).permute(0, 2, 3, 1).contiguous()


def _bias_act(x: Tensor, bias: Tensor, output: Tensor, act: int, order: int, slope: float, scale: float) -> Tensor:
    """Stand in for `fused_act_ext.fused_bias_act`, to which an empty tensor means none.

    Order 0 is the activation itself. Order 1 scales `x` by the activation's derivative where it gave `output`.
    """
    if act != 3 or order not in (0, 1):
        raise ValueError(f"act must be 3 (leaky ReLU), and its derivative's order 0 or 1, not {act} and {order}")
    x = x.contiguous()
    if order == 0:
        return ops.fused_leaky_relu(x, bias if bias.numel() else None, slope, scale)
    h = x + layout.per_pixel(bias.to(x.dtype)[None], x) if bias.numel() else x
    return (torch.where(output > 0, h, h * slope) * scale).contiguous()


def _filter_for_mat(
    original: Callable[..., Tensor],
    x: Tensor,
    f: Tensor | None,
    up: int | tuple[int, int] = 1,
    down: int | tuple[int, int] = 1,
    padding: Any = 0,
    flip_filter: bool = False,
    gain: float = 1,
    impl: str = "cuda",
) -> Tensor:
    """Stand in for MAT's `upfirdn2d` where we have a kernel. Elsewhere MAT's own code works."""
    if UPFIRDN2D.obstacle(x.device, x.dtype) or not hasattr(padding, "__len__") or len(padding) != 4:
        return original(x, f, up, down, padding, flip_filter, gain, impl)
    kernel = x.new_ones((1, 1), dtype=torch.float32) if f is None else f
    kernel = kernel * gain ** (kernel.dim() / 2)
    kernel = kernel.flip(tuple(range(kernel.dim()))) if flip_filter else kernel
    return ops.upfirdn2d(x.contiguous(), kernel, up, down, padding)


def _adapt_upfirdn2d(module: ModuleType) -> None:
    _supply(module, "upfirdn2d_ext", upfirdn2d=_filter_pixels)
    if hasattr(module, "upfirdn2d_native"):
        _log.replace(module, "upfirdn2d_native", _filter_planes)


def _supply(module: ModuleType, extension: str, **functions: Callable[..., Tensor]) -> None:
    if getattr(module, extension, None) is None:  # one that the user has compiled stays
        _log.replace(module, extension, SimpleNamespace(**functions))


_ADAPTERS: dict[str, Callable[[ModuleType], None]] = {  # spandrel 0.4 renamed `arch` to `__arch`
    r"(basicsr\.ops\.upfirdn2d|spandrel\.architectures\.GFPGAN\._*arch)\.upfirdn2d": _adapt_upfirdn2d,
    r"(basicsr\.ops\.fused_act|spandrel\.architectures\.GFPGAN\._*arch)\.fused_act": functools.partial(
        _supply, extension="fused_act_ext", fused_bias_act=_bias_act
    ),
    r"spandrel(_extra_arches)?\.architectures\.MAT\._*arch\.utils": lambda module: _log.wrap(
        module, "upfirdn2d", _filter_for_mat
    ),
}


def _adapter_for(name: str) -> Callable[[ModuleType], None] | None:
    if not name.startswith(_PACKAGES):
        return None
    return next((adapt for pattern, adapt in _ADAPTERS.items() if re.fullmatch(pattern, name)), None)


def _adapt(name: str, module: ModuleType) -> None:
    try:
        if _holders and (adapt := _adapter_for(name)):
            adapt(module)
    except Exception as error:  # it must not break someone else's import
        notices.post(name, f"{name} stays as it is ({notices.one_line(error)}).")


_watcher = ImportWatcher(lambda name: _adapter_for(name) is not None, _adapt)
_holders: "weakref.WeakSet[Any]" = weakref.WeakSet()
_lock = threading.Lock()


def are_for(model: nn.Module) -> bool:
    """Return whether the model has a layer from one of the packages that the adapters serve."""
    return any(type(module).__module__.partition(".")[0] in _PACKAGES for module in model.modules())


def hold(holder: object) -> None:
    """Keep the adapters in place until every holder has let go."""
    with _lock:
        _holders.add(holder)
        _watcher.start()


def release(holder: object) -> None:
    with _lock:
        _holders.discard(holder)
        if not _holders:
            _watcher.stop()
            _log.undo()
