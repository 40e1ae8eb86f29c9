"""FastNorm: fused channels-last group norm for Stable Diffusion."""

from . import ops
from .patching.rules.norm import CLGroupNorm
from .patching.walk import Report, apply, remove

__version__ = "0.5.0"
__all__ = ["CLGroupNorm", "Report", "apply", "ops", "remove"]
