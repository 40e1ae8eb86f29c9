"""Rewrite a graph before it runs. Each pass takes the graph's outputs, and returns those of a new graph."""

from ..nodes.graph import ordered, rewrite
from ..nodes.output import Output
from ..options import Options
from . import bands, frames, fusion, strips


def simplified(outputs: list[Output], options: Options, whole_video: bool) -> list[Output]:
    """Do the rewrites that all rungs share, or all that are not `whole_video`."""
    if not whole_video and any(len(node.shape) > 4 for node in ordered(outputs)):
        outputs = frames.into_pictures(outputs, options)
    return fusion.fused(outputs, options)


def for_rung(outputs: list[Output], options: Options) -> list[Output]:
    """Return a graph of its own for one attempt on `options.rung`. Its nodes keep that attempt's state."""
    outputs = rewrite(outputs, lambda node, _: node.replace(options=options))
    if options.rung and options.rung.has_strips():
        outputs = strips.prepared(outputs, options)
    return bands.cut(outputs) if options.rung and options.rung.pixels else outputs
