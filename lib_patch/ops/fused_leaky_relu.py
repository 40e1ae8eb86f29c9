"""StyleGAN2's activation: a bias, a leaky ReLU and a gain."""

from torch import Tensor
from torch.nn import functional

from ..runtime import layout
from . import checks


def fused_leaky_relu(x: Tensor, bias: Tensor | None, negative_slope: float = 0.2, scale: float = 2**0.5) -> Tensor:
    """Return leaky_relu(x + bias, negative_slope) * scale, for `x` of shape (N, C, ...) and `bias` of shape (C,)."""
    checks.channels_first(x)
    checks.companion("bias", bias, (x.shape[1],), x)
    checks.number("negative_slope", negative_slope)
    checks.number("scale", scale)
    h = x if bias is None else x + layout.per_pixel(bias.to(x.dtype)[None], x)
    return functional.leaky_relu(h, float(negative_slope)).mul_(float(scale))
