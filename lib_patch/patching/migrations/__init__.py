"""Open models that earlier releases pickled. `pickles` loads this file when it meets one.

The first release's pickles name modules that are gone, and later ones name rules that are. Each layer loses the old
patches as it is loaded or first called, and gets today's for the same options.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ... import ops
from ...runtime import torch_compat
from .. import edits, filters, known, layout_guard
from ..report import Report
from ..rules import layers, vae, widening
from ..rules.norm import RULE, CLGroupNorm
from ..walk import bring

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
        _lay_out(module)
    if isinstance(module, CLGroupNorm) and "_swap_back" not in steps:
        own[edits.BUILT] = True


def _drop_hooks(module: nn.Module) -> None:
    for table in torch_compat.OLD_HOOK_TABLES:  # new tables, as torch may be running through the old
        hooks = getattr(module, table)
        kept = [(key, hook) for key, hook in hooks.items() if not isinstance(getattr(hook, "hook", hook), _Old)]
        setattr(module, table, type(hooks)(kept))


def _lay_out(conv: nn.Module, *_: Any) -> None:
    """Those releases stored converted weights."""
    if type(weight := filters.peek(conv)) is nn.Parameter:
        with torch.inference_mode(weight.is_inference()):
            weight.data = weight.data.contiguous()


def _migrate(model: nn.Module, *_: Any) -> None:
    """Of a known model, all its layers too."""
    is_known = bool(known.family_of(edits.stock_class(model), "models"))
    for module in reversed(edits.modules_of(model)) if is_known else [model]:
        own = vars(module)
        if options := own.get(_OPTIONS):
            own.setdefault(edits.RECORD, options._replace(any_size=True)._asdict())
        fields: Any = {
            name: value for name, value in own.get(edits.RECORD, {}).items() if name in edits.Options._fields
        }
        bring(module, edits.Options(**fields | {"guarded": is_known}) if fields else None)


def _contiguous_output(model: nn.Module, _: Any, output: Any) -> Any:
    _migrate(model)
    return layout_guard.contiguous(output)


def _as_today(rule: edits.Hook) -> Callable[..., Any]:
    return lambda module, *rest: _migrate(module) or rule(module, *rest)  # type: ignore[func-returns-value]


class _Weight(edits.Rule):
    def undo(self, module: Any) -> None:
        _lay_out(module)


def _never(*_: Any) -> Any:
    return None


_Weight("channels-last weight", _never)
edits.Hook("contiguous state dict", _never, ("state_dict",), _lay_out)
edits.Hook("contiguous output", _never, ("after",), _contiguous_output)
edits.Hook("layer", _never, ("before",), _as_today(layers.RULE))
edits.Hook("widen attention", _never, ("before", "with keywords"), _as_today(widening.RULE))
edits.Hook("narrow attention", _never, ("after",), _never)
edits.Hook("share the embedding", _never, ("before",), _never)
edits.Hook("drop the embedding", _never, ("after",), _never, "fastnorm embedding")
edits.Override("VAE block", _never, "forward", _never, _never)
for _rule in vae.RULES:
    vae.Rule(f"diffusers {_rule.name[4:]}", _never, "forward", _rule.run, _rule.is_known)


def _migrating(module: Any) -> Any:
    """Pickle looks for `__setstate__` on the instance, once it has loaded the state."""
    vars(module)["__setstate__"] = functools.partial(_set_state, module)
    return module


def _set_state(module: nn.Module, state: dict[str, Any]) -> None:
    del vars(module)["__setstate__"]
    module.__setstate__(state)
    if _LOG not in state:  # a CLGroupNorm that was constructed, and never patched
        vars(module)[edits.BUILT] = True
        _drop_hooks(module)
    _migrate(module)


def _old_method(module: nn.Module) -> _Old:
    _migrating(module)
    return _Old()


class _OldNorm(CLGroupNorm):
    def __new__(cls) -> Any:
        return _migrating(object.__new__(CLGroupNorm))


def _blank(mixin: Any, stock: type) -> Any:
    return _migrating(object.__new__(RULE.of(stock) if mixin is _OldNorm else stock))


def _copy_weight(conv: Any, entries: dict[str, Any], prefix: str, _: Any) -> None:
    _migrate(conv)
    if not isinstance(entries[prefix + "weight"], nn.Parameter):
        entries[prefix + "weight"] = conv.weight.detach()


_NAMES: dict[str, dict[str, Any]] = {
    "ops._group_norm": {"group_norm": ops.group_norm},
    "patching.model": {"Options": edits.Options, "Report": Report},
    "patching.norm": {"CLGroupNorm": _OldNorm},
    "patching.classes": {"_blank": _blank},
    "patching.forwards": {"_Forward": _old_method},
    "patching.undo": {"UndoLog": _OldLog},
    "patching.state_dict": {"_copy_weight": _Old(_copy_weight)},
    "patching.channels_last": {"_ConvForward": _old_method, "_contiguous_output": _Old(_contiguous_output)},
}
create_module = _never


def exec_module(module: ModuleType) -> None:
    """With `create_module`, this makes this file the loader of the modules that are gone."""
    path = module.__name__.partition(".")[2]
    for name, value in ({name: _Old() for name in _INERT.get(path, "").split()} | _NAMES.get(path, {})).items():
        setattr(module, name, value)
        if isinstance(value, _Old):
            value.__module__, value.__name__ = module.__name__, name
