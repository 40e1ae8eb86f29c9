"""Record a convolutional model's calls of torch, then compute them in our own order. See docs/record.md."""

from .bands import NotLocal
from .evaluation import GiveUp, Outcome
from .graph import Options, Rung
from .ladder import MARGIN
from .recorder import run, run_local

__all__ = ["MARGIN", "GiveUp", "NotLocal", "Options", "Outcome", "Rung", "run", "run_local"]
