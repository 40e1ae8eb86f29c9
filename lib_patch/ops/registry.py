"""List every kernel. `doctor`, `compile`, the self-check, install.py and the tests all follow these lists."""

from .attention import ATTENTION
from .convolution import linear, winograd
from .geglu import GEGLU
from .group_norm import GROUP_NORM
from .leaky import LEAKY
from .residual import RESIDUAL
from .rms_norm import RMS_NORM
from .upfirdn2d import UPFIRDN2D
from .upsample import UPSAMPLE

OPERATIONS = {op.name: op for op in (GROUP_NORM, RESIDUAL, UPSAMPLE, GEGLU, UPFIRDN2D, RMS_NORM, LEAKY)}
"""The operations that have a CUDA kernel, by name."""
CPU_KERNELS = {
    **{op.name: op.kernels["cpu"].prepare for op in (*OPERATIONS.values(), ATTENTION) if "cpu" in op.kernels},
    "convolution": winograd.KERNEL.prepare,
    "linear": linear.KERNEL.prepare,
}
"""The function `prepare(device, dtype)` of each CPU kernel, by name."""
