"""Swap a model's layers for FastNorm's in place, and undo that. `walk` has the entry points, `apply` and `remove`."""

from . import families, replay, rules

__all__ = ["families", "replay", "rules"]
