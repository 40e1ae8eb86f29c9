"""Tensor operations. Each checks its input, picks a backend, and holds its plain-torch form."""

from ._group_norm import group_norm

__all__ = ["group_norm"]
