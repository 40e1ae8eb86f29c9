"""Replay a UNet's step from a CUDA graph, with the bits of a usual run. docs/replay.md describes how."""

from .regions import PREPARING_CALLS
from .rules import describe, last_step
from .steps import CHECK, TOPIC, Summary

__all__ = ["CHECK", "PREPARING_CALLS", "TOPIC", "Summary", "describe", "last_step"]
