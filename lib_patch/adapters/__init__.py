"""Adapters that put FastNorm's operations where other packages expect a compiled extension."""
