"""All that FastNorm knows of each host and library. docs/extending.md shows how to add one."""

from . import a1111, comfy, diffusers, forge, ldm, neighbours, reforge, spandrel

__all__ = ["a1111", "comfy", "diffusers", "forge", "ldm", "neighbours", "reforge", "spandrel"]
