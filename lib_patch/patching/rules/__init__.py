"""Every way in which `apply` changes a module. docs/extending.md shows how to add one."""

from ..edits import Rule
from . import (
    channels_last,
    geglu,
    graph_module,
    layers,
    norm,
    resblock,
    response_norm,
    sequential,
    transformer,
    upsample,
    vae,
    widening,
)

NORMS = (norm.RULE, response_norm.RULE)
BLOCKS = resblock.RULES
RULES: tuple[Rule, ...] = (
    *NORMS,
    *BLOCKS,
    *vae.RULES,
    *upsample.RULES,
    *geglu.RULES,
    transformer.RULE,
    transformer.DIFFUSERS_RULE,
    *channels_last.RULES,
    layers.RULE,
    *widening.RULES,
    sequential.RULE,
    graph_module.RULE,
)
