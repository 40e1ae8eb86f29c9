"""Swap a model's layers for FastNorm's in place, and undo it."""

from . import families, replay, rules

__all__ = ["families", "replay", "rules"]
