"""Supply the modules that the first release's pickles name, and that no longer exist."""

from types import ModuleType
from typing import Any

from torch import nn

from ... import ops
from .. import edits
from ..report import Report
from ..rules.norm import RULE, CLGroupNorm
from . import states
from .old_patches import LOG, OldFunction, drop_hooks, migrate, migrate_and_make_contiguous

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


class _OldLog:
    pass


class _OldOptions:
    """The options were a named tuple with the first few of today's fields. They are loaded as a dict."""

    def __new__(cls, *values: object) -> Any:
        return dict(zip(states.OPTION_NAMES, values, strict=False))


def _finish_loading(module: nn.Module) -> None:
    if LOG not in vars(module):  # a CLGroupNorm that was constructed, and never patched
        vars(module)[edits.BUILT] = True
        drop_hooks(module)
    migrate(module)


def _old_method(module: nn.Module) -> OldFunction:
    states.once_loaded(module, _finish_loading)
    return OldFunction()


class _OldNorm(CLGroupNorm):
    def __new__(cls) -> Any:
        return states.once_loaded(object.__new__(CLGroupNorm), _finish_loading)


def _blank(mixin: type, stock: type) -> nn.Module:
    return states.once_loaded(object.__new__(RULE.of(stock) if mixin is _OldNorm else stock), _finish_loading)


def _copy_weight(conv: nn.Conv2d, entries: dict[str, object], prefix: str, _: object) -> None:
    migrate(conv)
    if not isinstance(entries[prefix + "weight"], nn.Parameter):
        entries[prefix + "weight"] = conv.weight.detach()


_NAMES: dict[str, dict[str, object]] = {
    "ops._group_norm": {"group_norm": ops.group_norm},
    "patching.model": {"Options": _OldOptions, "Report": Report},
    "patching.norm": {"CLGroupNorm": _OldNorm},
    "patching.classes": {"_blank": _blank},
    "patching.forwards": {"_Forward": _old_method},
    "patching.undo": {"UndoLog": _OldLog},
    "patching.state_dict": {"_copy_weight": OldFunction(_copy_weight)},
    "patching.channels_last": {
        "_ConvForward": _old_method,
        "_contiguous_output": OldFunction(migrate_and_make_contiguous),
    },
}


class Loader:
    """Fills each of those modules when pickle imports it."""

    def create_module(self, _: object) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        path = module.__name__.partition(".")[2]
        inert = {name: OldFunction() for name in _INERT.get(path, "").split()}
        for name, value in (inert | _NAMES.get(path, {})).items():
            setattr(module, name, value)
            if isinstance(value, OldFunction):
                value.__module__, value.__name__ = module.__name__, name
