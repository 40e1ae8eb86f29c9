"""Record a convolutional model's calls of torch, then compute them in our own order. See docs/record.md."""

from .errors import CannotWrap, GiveUp, NeedsValues, NotLocal, RecordError
from .options import Options, Rung
from .outcome import Outcome
from .recorder import run, run_local
from .rewind import Rewind

__all__ = [
    "CannotWrap",
    "GiveUp",
    "NeedsValues",
    "NotLocal",
    "Options",
    "Outcome",
    "RecordError",
    "Rewind",
    "Rung",
    "run",
    "run_local",
]
