"""The rules are the ways in which `apply` changes a module, in any host. docs/extending.md shows how to add one."""

from . import (
    geglu,
    graph_module,
    layers,
    norm,
    resblock,
    response_norm,
    sequential,
    transformer,
    untiled,
    upsample,
    vae,
    widening,
)

__all__ = ["geglu", "graph_module", "layers", "sequential", "transformer", "untiled", "upsample", "vae", "widening"]
NORMS, BLOCKS = (norm.RULE, response_norm.RULE), resblock.RULES
