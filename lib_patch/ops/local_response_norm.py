"""Local response normalisation across channels."""

import torch
from torch import Tensor
from torch.nn import functional

from ..runtime.cpu import memory
from ..runtime.operands import widened
from . import checks
from .dispatch import must_use_torch_ops, needs_gradients

_FORMATS = {3: ("NCL", "NLC"), 4: ("NCHW", "NHWC"), 5: ("NCDHW", "NDHWC")}
_PIECE_ELEMENTS = 1 << 18  # its temporaries stay in a CPU's cache


def local_response_norm(
    x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0, data_format: str | None = None
) -> Tensor:
    """Return x / (k + alpha * mean of x^2 over `size` neighbouring channels) ^ beta, in the dtype and layout of `x`.

    The window reaches size // 2 channels back and (size - 1) // 2 on, and counts missing ones as zero.
    `data_format` names the axes of a 3-D, 4-D or 5-D `x`; by default the channels come second.
    """
    checks.tensor("x", x)
    if x.dim() not in _FORMATS:
        raise ValueError(f"x must have 3, 4 or 5 dimensions, not the shape {tuple(x.shape)}")
    checks.count("size", size)
    for name, value in {"alpha": alpha, "beta": beta, "k": k}.items():
        checks.number(name, value)
    checks.choice("data_format", data_format, (None, *_FORMATS[x.dim()]))
    axis = x.dim() - 1 if data_format and data_format.endswith("C") else 1
    arguments = (axis, int(size), float(alpha), float(beta), float(k))
    if must_use_torch_ops(x) or needs_gradients(x) or not x.is_cpu:
        return _normalise(x, *arguments).to(x.dtype)
    y = torch.empty_like(x)
    memory.prefer_huge_pages(y)
    _in_pieces(x, y, arguments)
    return y


def _in_pieces(x: Tensor, y: Tensor, arguments: tuple[int, int, float, float, float]) -> None:
    """Halve along the outermost axis that is not the channels', until a piece is small."""
    axes = [axis for axis in range(x.dim()) if axis != arguments[0] and x.shape[axis] > 1]
    if x.numel() <= 2 * _PIECE_ELEMENTS or not axes:
        y.copy_(_normalise(x, *arguments))
        return
    axis = max(axes, key=y.stride)
    for part, result in zip(x.chunk(2, axis), y.chunk(2, axis), strict=True):
        _in_pieces(part, result, arguments)


def _normalise(x: Tensor, axis: int, size: int, alpha: float, beta: float, k: float) -> Tensor:
    """Compute the result in float32 or better, since a square overflows float16 from 256."""
    h = x.to(widened(x.dtype))
    base = _window_sums(h * h, axis, size // 2, (size - 1) // 2).mul_(alpha / size).add_(k)
    if beta == 0.75:  # the usual value; roots cost far less than a power
        root = base.rsqrt()
        return h * root * root.sqrt()
    return h * base.pow(-beta)


def _window_sums(values: Tensor, axis: int, back: int, on: int) -> Tensor:
    """Sum each channel's window. In a running sum, one large value would swamp the channels after it."""
    channels = int(values.shape[axis])
    shifts = [shift for shift in range(-min(on, channels - 1), min(back, channels - 1) + 1) if shift]
    sums = values.clone()
    for shift in shifts:
        part = values.narrow(axis, max(-shift, 0), channels - abs(shift))
        if must_use_torch_ops(values):  # ONNX loses a write into a view
            sums = sums + functional.pad(part, [0, 0] * (values.dim() - 1 - axis) + [max(shift, 0), max(-shift, 0)])
        else:
            sums.narrow(axis, max(shift, 0), channels - abs(shift)).add_(part)
    return sums
