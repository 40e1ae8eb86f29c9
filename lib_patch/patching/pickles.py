"""`revive` is the one internal name that FastNorm puts into a pickle. It must never move."""

from typing import Any

RULES: dict[str, Any] = {}
"""Every rule, by name."""


def revive(rule: str, stock: type | None = None) -> Any:
    """A hook, or a blank instance of the rule's subclass of `stock`."""
    return RULES[rule] if stock is None else object.__new__(RULES[rule].of(stock))
