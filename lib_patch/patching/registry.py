"""The table of rules. A *rule* is one way to change a module, with a test of where it applies and a way to undo it."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from torch import nn

from .state import STATE, Options

Applies = Callable[[Any, Options], bool]
"""A test of whether a rule is meant for a module under the given options."""


@dataclass(eq=False)
class Rule:
    """A rule enters `RULES` as it is constructed."""

    name: str
    """Pickles hold the name, so it never changes."""
    _: KW_ONLY
    applies: Applies
    fusions: Callable[[Any], list[str]] = field(default=lambda _: [])
    """Lists what the rule has fused in a module, such as "conv1 + LeakyReLU", for the report."""

    def __post_init__(self) -> None:
        RULES[self.name] = self

    def make(self, module: nn.Module) -> None:
        """Change the module. Doing so twice equals doing so once."""

    def undo(self, module: nn.Module) -> None:
        """Take back what `make` did."""

    def is_on(self, module: nn.Module) -> bool:
        state = module.__dict__.get(STATE)
        return state is not None and self.name in state.rules


RULES: dict[str, Rule] = {}
"""Every rule by its name, in the order in which a walk makes them."""
