"""Every way in which `apply` changes a module. docs/extending.md shows how to add one."""

from ..edits import Rule
from . import channels_last, graph_module, layers, norm, resblock, response_norm, sequential, transformer, widening

NORMS = (norm.RULE, response_norm.RULE)
BLOCKS = (resblock.UNET_RULE, resblock.VAE_RULE)
RULES: tuple[Rule, ...] = (
    *NORMS,
    *BLOCKS,
    *transformer.RULES,
    *channels_last.RULES,
    layers.RULE,
    *widening.RULES,
    sequential.RULE,
    graph_module.RULE,
)
