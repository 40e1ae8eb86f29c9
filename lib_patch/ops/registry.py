"""Every operation that has a CUDA kernel. `doctor`, `compile`, the self-check, install.py and the tests follow it."""

from .group_norm import GROUP_NORM
from .upfirdn2d import UPFIRDN2D

OPERATIONS = {operation.name: operation for operation in (GROUP_NORM, UPFIRDN2D)}
