"""Swap a model's layers for FastNorm's in place, and undo it."""
