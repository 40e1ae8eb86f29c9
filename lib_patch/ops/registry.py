"""Every operation that has a CUDA kernel. `doctor`, `compile`, the self-check, install.py and the tests follow it."""

from .geglu import GEGLU
from .group_norm import GROUP_NORM
from .residual import RESIDUAL
from .upfirdn2d import UPFIRDN2D
from .upsample import UPSAMPLE

OPERATIONS = {operation.name: operation for operation in (GROUP_NORM, RESIDUAL, UPSAMPLE, GEGLU, UPFIRDN2D)}
