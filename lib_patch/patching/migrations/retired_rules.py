"""The rules that earlier releases' pickles name and that are gone. None applies, so the next walk undoes each."""

from collections.abc import Callable

from torch import nn

from .. import edits
from ..rules import layers, vae, widening
from .old_patches import migrate, migrate_and_make_contiguous, restore_layout


def _never(*_: object) -> bool:
    return False


def _hook(name: str, *tables: str, run: Callable[..., object] = lambda *_: None, key: str = edits.Hook.key) -> None:
    edits.Hook(name, applies=_never, tables=tables, run=run, key=key)


def _migrating(successor: edits.Hook) -> Callable[..., object]:
    """Return a hook that migrates its module, and then does for the running call what today's hook would."""

    def run(module: nn.Module, *args: object) -> object:
        migrate(module)
        return successor(module, *args)

    return run


class _ConvertedWeight(edits.Rule):
    def undo(self, module: nn.Module) -> None:
        restore_layout(module)


_ConvertedWeight("channels-last weight", applies=_never)
_hook("contiguous state dict", "state_dict", run=restore_layout)
_hook("contiguous output", "after", run=migrate_and_make_contiguous)
_hook("layer", "before", run=_migrating(layers.RULE))
_hook("widen attention", "before", "with keywords", run=_migrating(widening.RULE))
_hook("narrow attention", "after")
_hook("share the embedding", "before")
_hook("drop the embedding", "after", key="fastnorm embedding")
edits.Override("VAE block", applies=_never, method="forward", run=_never, is_known=_never)
for _rule in vae.RULES:
    vae.Rule(f"diffusers {_rule.name[4:]}", applies=_never, method="forward", run=_rule.run, is_known=_rule.is_known)
