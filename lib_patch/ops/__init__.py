"""FastNorm's tensor operations. Each checks its input, picks a backend, and has a definition in plain torch."""

from .fused_leaky_relu import fused_leaky_relu
from .group_norm import group_norm
from .local_response_norm import local_response_norm
from .resample import resample
from .rms_norm import rms_norm
from .upfirdn2d import upfirdn2d

__all__ = ["fused_leaky_relu", "group_norm", "local_response_norm", "resample", "rms_norm", "upfirdn2d"]
