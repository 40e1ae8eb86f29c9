"""Record a convolutional model's calls of torch, then compute them in our own order. See docs/record.md."""

from .evaluation import GiveUp, Outcome
from .graph import Options, Rung
from .ladder import MARGIN
from .recorder import run

__all__ = ["MARGIN", "GiveUp", "Options", "Outcome", "Rung", "run"]
