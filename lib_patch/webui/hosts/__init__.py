"""Adapt FastNorm to each WebUI, with one file for each. The rest of FastNorm knows only the base class `Host`."""

from .a1111 import A1111
from .base import Host
from .forge import Forge
from .neo import Neo
from .reforge import ReForge
from .sdnext import SDNext

ADAPTERS: tuple[type[Host], ...] = (SDNext, Neo, Forge, ReForge, A1111)
"""A fork comes before the WebUI that it grew from."""


def detect() -> Host:
    return next(adapter for adapter in ADAPTERS if adapter.is_running())()
