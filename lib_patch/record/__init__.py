"""Record a convolutional model's calls of torch, then compute them in our own order. See docs/record.md."""

from .evaluation import Outcome
from .graph import Options
from .recorder import run

__all__ = ["Options", "Outcome", "run"]
