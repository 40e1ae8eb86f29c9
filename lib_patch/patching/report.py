"""Report how many of a model's modules each rule took, and why it left the rest."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypedDict

from torch import nn
from torch.nn import Conv2d, GroupNorm, Linear

from ..runtime import notices, torch_compat
from . import edits, known, layer_calls, layout_guard, registry
from .rules import transformer, vae

TOPIC = "unknown code"
_WATCHED = "another extension has hooked or replaced them"
_KINDS: dict[str, type] = {"group norm": GroupNorm, "convolution": Conv2d, "linear layer": Linear}


class Row(TypedDict):
    """How many modules one rule took, of how many, and the reasons why it left the rest."""

    rule: str
    taken: int
    total: int
    why_not: list[str]


@dataclass(frozen=True)
class Report:
    """The state that `apply` left a model in."""

    norms: int
    """The number of group norms and local response norms on FastNorm's operations."""
    fused_blocks: int
    """The number of residual blocks that fuse their norms, on every call where that is safe."""
    channels_last: bool
    packed_layers: int = 0
    """The number of convolution and linear layers that pack their weight when they first run, if that pays."""
    fused: tuple[str, ...] = ()
    """Names each layer that takes in what follows it, where that is safe, as "body.conv1 + LeakyReLU"."""
    rules: tuple[Row, ...] = field(default=(), compare=False)
    """Has a row for each rule that the model has a use for."""


Report.__module__ = "lib_patch"  # for pickles


def coverage(*models: nn.Module) -> list[Row]:
    """Return a row for each rule, for patched models as they are now.

    Convolution and linear layers count only inside the models that we know.
    """
    found, everything = defaultdict(list), nn.ModuleList(models)
    inside = {id(layer) for part in edits.known_parts(everything) for layer in part.modules()}
    recorded: set[int] = set()
    for module in everything.modules():
        if rule := vae.rule_for(module):
            reason = None if vae.is_reached(module) else _WATCHED if rule.is_on(module) else "the rule needs fusing"
            found[rule.name].append(reason)
            recorded.update(() if reason else map(id, module.modules()))
        recorded.update(map(id, module.modules()) if vae.WHOLE_VAE.is_on(module) else ())
        for name, reason in _verdicts(module, id(module) in inside):
            found[name].append(None if id(module) in recorded else reason)  # the runner takes any code
    return [
        Row(rule=name, taken=reasons.count(None), total=len(reasons), why_not=sorted(set(filter(None, reasons))))
        for name, reasons in sorted(found.items(), key=lambda item: item[0].lower())
    ]


def describe(row: Row) -> str:
    return "; ".join([f"{row['taken']} of {row['total']}", *row["why_not"]])


def tell(rows: list[Row]) -> None:
    """Log one line if unknown code has cost a fast path. A loss that the user chose is not logged."""
    reasons = {row["rule"]: [why for why in row["why_not"] if why.startswith(known.UNKNOWN)] for row in rows}
    missed = ", ".join(
        f"{row['rule']} ({row['total'] - row['taken']} of {row['total']})" for row in rows if reasons[row["rule"]]
    )
    causes = "; ".join(sorted({why for found in reasons.values() for why in found}))
    notices.post(TOPIC, f"these run their own, slower code: {missed}. {causes}." if missed else None)


def _verdicts(module: Any, is_in_known_model: bool) -> Iterator[tuple[str, str | None]]:
    """Yield the name of each rule that is meant for the module, with the reason why it is not in effect, or None."""
    cls = edits.stock_class(module)
    is_guarded = (
        layout_guard.RULE.is_on(module) and vars(module)[edits.STATE].options.channels_last and not vae.rule_for(module)
    )
    if is_guarded and (function := layout_guard.unknown_code_in(module, {})):
        yield "channels-last layout", f"{known.named(function)} gets the usual one"
    for name, kind in _KINDS.items():
        if (issubclass(cls, kind) or known.kind_of(cls) is kind) and (is_in_known_model or kind is GroupNorm):
            getter = layer_calls.weight_getter(module, kind)
            if type(getter) is layer_calls.Unknown:
                yield name, known.unknown(*getter)
            else:
                yield name, None if torch_compat.is_unwatched(module) else _WATCHED
    for rule in _rules_for(cls):
        own = getattr(cls, rule.method)
        if not rule.is_known(own):
            yield rule.name, known.unknown(own)
        elif not rule.is_on(module) and rule.method in vars(cls):
            yield rule.name, f"the rule needs {rule.needs}"
        else:
            is_ours = rule.would_run(module) and rule.method not in vars(module)
            yield rule.name, None if is_ours else _WATCHED
    for block in module.transformer_blocks if transformer.RULE.would_run(module) else ():
        if not vars(module)[edits.STATE].options.fuse:
            yield "transformer block", "the rule needs fusing"
        elif function := transformer.unknown_in(type(block)):
            yield "transformer block", known.unknown(function)
        else:
            yield "transformer block", None if transformer.is_usual(block) else f"{_WATCHED}, or they checkpoint"


@functools.lru_cache(256)
def _rules_for(cls: type) -> list[edits.Override]:
    """Return the rules meant for a class, going by the module and the name that `known.TABLE` gives for each."""
    lineage = {(base.__module__, base.__name__) for base in cls.__mro__}
    return [
        rule
        for rule in registry.RULES.values()
        if isinstance(rule, edits.Override)
        and hasattr(cls, rule.method)
        and any(
            (module, entry.name.partition(".")[0]) in lineage
            for entry in known.TABLE.get(rule.name, {}).values()
            for *_, module in entry.places
        )
    ]
