"""Replay a UNet's step from a CUDA graph, with exactly the result of a usual run.

Start with `rules`, which routes the model's calls here, and then read `steps` and `regions`. docs/replay.md says what
users see.
"""

from .regions import PREPARING_CALLS
from .rules import describe, last_step
from .steps import CHECK, TOPIC, Summary

__all__ = ["CHECK", "PREPARING_CALLS", "TOPIC", "Summary", "describe", "last_step"]
