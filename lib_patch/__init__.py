"""FastNorm speeds up Stable Diffusion's models in place: `apply` patches a model, and `remove` undoes that."""

from . import ops
from .patching.rules.norm import CLGroupNorm
from .patching.walk import Report, apply, remove

__version__ = "0.5.0"
__all__ = ["CLGroupNorm", "Report", "apply", "ops", "remove"]
