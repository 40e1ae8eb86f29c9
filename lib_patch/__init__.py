"""FastNorm: fused channels-last group norm for Stable Diffusion."""

from . import ops
from .patching.model import Report, apply, remove
from .patching.norm import CLGroupNorm

__all__ = ["CLGroupNorm", "Report", "apply", "ops", "remove"]
