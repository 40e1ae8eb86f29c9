"""Take an earlier release's patches off a layer, and give the layer today's for the same options."""

import dataclasses
from collections.abc import Callable

import torch
from torch import nn

from ...runtime import torch_compat
from .. import edits, filters, known, layout_guard
from ..rules.norm import CLGroupNorm
from ..walk import bring
from . import states

LOG, _OPTIONS = "_fastnorm_undo", "_fastnorm_options"
"""The attributes in which the first release kept a layer's undo log and its options."""
_ATTRIBUTES = (LOG, _OPTIONS, "_fastnorm_backend", "_fastnorm_pack", "_fastnorm_forward")


class OldFunction:
    """Stands for a function or method of the first release. Called as a hook, it runs `on_call`."""

    def __init__(self, on_call: Callable[..., object] = lambda *_: None) -> None:
        self.__name__, self._on_call = "", on_call

    def __call__(self, *args: object) -> object:
        return self._on_call(*args)

    def __reduce__(self) -> str:
        return self.__name__


def upgrade(module: nn.Module) -> None:
    """Make a module fit for a walk: convert its state, and take off the first release's patches."""
    states.convert(module)
    own = vars(module)
    if LOG not in own:
        return
    steps = {step.func.__name__ for step in own[LOG]._steps}
    for name in [name for name, value in own.items() if name in _ATTRIBUTES or isinstance(value, OldFunction)]:
        del own[name]
    drop_hooks(module)
    if "_lay_out" in steps:
        restore_layout(module)
    if isinstance(module, CLGroupNorm) and "_swap_back" not in steps:
        own[edits.BUILT] = True


def drop_hooks(module: nn.Module) -> None:
    for table in torch_compat.OLD_HOOK_TABLES:  # new tables, as torch may be running through the old
        hooks = getattr(module, table)
        kept = [(key, hook) for key, hook in hooks.items() if not isinstance(getattr(hook, "hook", hook), OldFunction)]
        setattr(module, table, type(hooks)(kept))


def restore_layout(conv: nn.Module, *_: object) -> None:
    """Make a weight contiguous again. Early releases stored weights channels-last."""
    if type(weight := filters.peek(conv)) is nn.Parameter:
        with torch.inference_mode(weight.is_inference()):
            weight.data = weight.data.contiguous()


def migrate(model: nn.Module) -> None:
    """Give a module today's rules for its old options. In a known model, all the layers get them at once."""
    is_known = bool(known.family_of(edits.stock_class(model), "models"))
    for module in reversed(edits.modules_of(model)) if is_known else [model]:
        own = vars(module)
        if options := own.get(_OPTIONS):
            own.setdefault(states.OLD_STATE, options | {"any_size": True})
        states.convert(module)
        state = own.get(edits.STATE)
        bring(module, state and dataclasses.replace(state.options, guarded=is_known))


def migrate_and_make_contiguous(model: nn.Module, _: object, output: object) -> object:
    """Stand in for the hook that made a model's output contiguous."""
    migrate(model)
    return layout_guard.contiguous(output)
