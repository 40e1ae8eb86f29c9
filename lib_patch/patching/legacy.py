"""Open models that earlier releases pickled.

The first release's pickles name modules that are gone, so stand-ins take the names. Each layer loses the old patches as
it is loaded, and gets today's for the same options.
"""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import nn

from .. import ops
from ..runtime import torch_compat
from . import edits
from .rules import channels_last, vae
from .rules.norm import RULE, CLGroupNorm

_HOOKS = tuple(
    edits.Hook(name, lambda *_: False, (table,), lambda *_: None, key)
    for name, table, key in (
        ("share the embedding", "before", "fastnorm"),
        ("drop the embedding", "after", "fastnorm embedding"),
    )
)
RETIRED = (
    *_HOOKS,
    edits.Override("VAE block", lambda *_: False, "forward", lambda *_: NotImplemented, lambda _: False),
    *(
        vae.Rule(f"diffusers {rule.name[4:]}", lambda *_: False, "forward", rule.run, rule.is_known)
        for rule in vae.RULES
    ),
)
"""Later releases' pickles name these rules. The next `apply` or `remove` takes them off."""
_LOG, _OPTIONS = "_fastnorm_undo", "_fastnorm_options"
_ATTRIBUTES = (_LOG, _OPTIONS, "_fastnorm_backend", "_fastnorm_pack", "_fastnorm_forward")
_INERT = {  # old names that need only exist
    "cpu.packs": "drop",
    "patching.blocks": "FusedResBlock FusedResnetBlock",
    "patching.channels_last": "_lay_out",
    "patching.classes": "_swap_back",
    "patching.graphs": "_forward",
    "patching.layers": "_forward _attention_forward",
    "patching.response_norm": "FastLocalResponseNorm",
    "patching.spatial_transformer": "ChannelsLastTransformer ChannelsLastForkTransformer",
    "patching.state_dict": "_flatten",
    "patching.undo": "_put_back _remove_hook",
}


class _Old:
    """An old function or method. As a hook, it runs `on_call`."""

    def __init__(self, on_call: Callable[..., Any] = lambda *_: None) -> None:
        self.__name__, self._on_call = "", on_call

    def __call__(self, *args: Any) -> Any:
        return self._on_call(*args)

    def __reduce__(self) -> str:
        return self.__name__


class _OldLog:
    pass


def strip(module: nn.Module) -> None:
    """Return a layer with the old patches to stock."""
    own = vars(module)
    if _LOG not in own:
        return
    steps = {step.func.__name__ for step in own[_LOG]._steps}
    for name in [name for name, value in own.items() if name in _ATTRIBUTES or isinstance(value, _Old)]:
        del own[name]
    _drop_hooks(module)
    if "_lay_out" in steps:
        channels_last.lay_out(module, torch.contiguous_format)
    if isinstance(module, CLGroupNorm) and "_swap_back" not in steps:
        own[edits.BUILT] = True


def _drop_hooks(module: nn.Module) -> None:
    for table in torch_compat.OLD_HOOK_TABLES:  # new tables, as torch may be running through the old
        hooks = getattr(module, table)
        kept = [(key, hook) for key, hook in hooks.items() if not isinstance(getattr(hook, "hook", hook), _Old)]
        setattr(module, table, type(hooks)(kept))


def register(bring: Callable[[nn.Module, edits.Options | None], None], **public: Any) -> None:
    def migrate(module: nn.Module) -> None:
        options = vars(module).get(_OPTIONS)
        bring(module, options and options._replace(any_size=True))

    def set_state(module: nn.Module, state: dict[str, Any]) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__(state)
        if _LOG not in state:  # a CLGroupNorm that was constructed, and never patched
            vars(module)[edits.BUILT] = True
            _drop_hooks(module)
        migrate(module)

    def migrating(module: Any) -> Any:
        """Pickle looks for `__setstate__` on the instance, once it has loaded the state."""
        vars(module)["__setstate__"] = functools.partial(set_state, module)
        return module

    def old_method(module: nn.Module) -> _Old:
        migrating(module)
        return _Old()

    class OldNorm(CLGroupNorm):
        def __new__(cls) -> Any:
            return migrating(object.__new__(CLGroupNorm))

    def blank(mixin: Any, stock: type) -> Any:
        return migrating(object.__new__(RULE.of(stock) if mixin is OldNorm else stock))

    # A module that had only a hook gives no sign while it loads, so it migrates when that first runs.
    def contiguous_output(model: nn.Module, inputs: Any, output: Any) -> Any:
        migrate(model)
        return channels_last.contiguous_output(model, inputs, output)

    def copy_weight(conv: Any, entries: dict[str, Any], prefix: str, _: Any) -> None:
        migrate(conv)
        channels_last.lay_out(conv, torch.contiguous_format)
        if not isinstance(entries[prefix + "weight"], nn.Parameter):
            entries[prefix + "weight"] = conv.weight.detach()

    names: dict[str, dict[str, Any]] = {
        "cpu": {},
        "patching.model": {"Options": edits.Options, **public},
        "patching.norm": {"CLGroupNorm": OldNorm},
        "patching.classes": {"_blank": blank},
        "patching.forwards": {"_Forward": old_method},
        "patching.undo": {"UndoLog": _OldLog},
        "patching.state_dict": {"_copy_weight": _Old(copy_weight)},
        "patching.channels_last": {
            "_ConvForward": old_method,
            "_contiguous_output": _Old(contiguous_output),
        },
        **{f"ops._{name}": {name: getattr(ops, name)} for name in ops.__all__},
    }
    for path in names.keys() | _INERT.keys():
        module = sys.modules[f"lib_patch.{path}"] = ModuleType(f"lib_patch.{path}")
        for name, value in ({name: _Old() for name in _INERT.get(path, "").split()} | names.get(path, {})).items():
            setattr(module, name, value)
            if isinstance(value, _Old):
                value.__module__, value.__name__ = module.__name__, name
