"""Serve FastNorm's panel in Settings: its routes, its advice, and "Measure on this machine"."""
