"""The adapter for Forge, which needs nothing beyond what it shares with its forks."""

import sys

from .forge_family import ForgeFamily


class Forge(ForgeFamily):
    name = "Forge"

    @staticmethod
    def is_running() -> bool:
        return "modules_forge" in sys.modules and "backend.operations" in sys.modules  # an extension may bring either
