"""Timing, peak memory, and what this machine has."""
