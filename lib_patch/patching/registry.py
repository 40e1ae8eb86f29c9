"""The table of rules."""

from typing import Any

RULES: dict[str, Any] = {}
"""Every rule, by name."""
