"""FastNorm: fused channels-last group norm for Stable Diffusion."""

from . import ops

__all__ = ["ops"]
