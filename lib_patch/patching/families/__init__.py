"""One file for each host or library, with all that FastNorm knows of its code.

Each file defines a `known.Family`, and importing it fills the table of known code. docs/extending.md shows how to add
one.
"""

from . import a1111, comfy, diffusers, forge, ldm, neighbours, reforge, spandrel

__all__ = ["a1111", "comfy", "diffusers", "forge", "ldm", "neighbours", "reforge", "spandrel"]
