"""Look over a known model at the start of each call, and allow channels-last only if it has no unknown code.

*Unknown code* is code that FastNorm does not know and that gets the model's pictures. It may call `.view`, or draw
noise with `randn_like`, so it must see stock's strides. Those strides follow from every earlier step, so the whole call
keeps them.
"""

import operator
import threading
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..runtime import torch_compat
from . import edits, known

_METHODS = ("forward", "_forward", "_conv_forward")


class ModelCall(NamedTuple):
    """One running call of a known model."""

    model: int
    weight_getters: dict[Any, Any] | None
    """The getters found so far, as nothing can change a layer's code in this call. None if there is unknown code."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[ModelCall] = []
        self.weight_getters: dict[Any, Any] | None = None
        """The innermost call's weight getters."""


thread = _Thread()


def is_channels_last(module: nn.Module) -> bool:
    """Return whether the module may make channels-last pictures now."""
    state = module.__dict__.get(edits.STATE)
    return bool(
        state and state.options.channels_last and (thread.weight_getters is not None or not state.options.guarded)
    )


def has_unknown_code() -> bool:
    """Return whether this thread is inside a call of a model that has unknown code."""
    return bool(thread.calls) and thread.weight_getters is None


def unknown_code_in(model: nn.Module, kwargs: dict[str, Any]) -> Any:
    """Return an unknown function that a call of the model with these keywords would run, or None."""
    family, census = known.family_of(edits.stock_class(model), "models"), Census.of(model)
    code = [*torch_compat.global_hooks(), *(family.patches(kwargs) if family else ())]
    for module in (model, *census.watched):
        code += [*torch_compat.hooks_of(module), *(vars(module)[name] for name in _METHODS if name in vars(module))]
    code += [own[name] for own in census.classes for name in _METHODS if name in own]
    return next(filter(None, map(known.unknown_code, code)), None)


class Census:
    """A list of the modules that see a model's pictures. Checking that it still holds takes no Python per module."""

    def __init__(self, model: nn.Module) -> None:
        modules: list[Any] = [model]
        for module in modules:
            if not any(known.family_of(base, "token_blocks") for base in type(module).__mro__):
                modules += [child for child in torch_compat.children(module).values() if child is not None]
        self._inner = modules[1:]  # or the model would hold itself
        self._dicts = [*map(vars, self._inner)]
        self._parents = [torch_compat.children(module) for module in self._inner if torch_compat.children(module)]
        self._snapshot = self._snapshot_of(model)
        self.watched = [m for m in self._inner if vars(m).keys() & _METHODS or not torch_compat.is_unwatched(m)]
        self.classes = [vars(base) for base in {base for module in modules for base in type(module).__mro__}]

    @staticmethod
    def of(model: nn.Module) -> "Census":
        """Return the model's census, which is taken afresh if the model has changed."""
        if (state := vars(model).get(edits.STATE)) is None:
            return Census(model)
        if state.census is None or state.census._snapshot != state.census._snapshot_of(model):
            state.census = Census(model)
        return state.census

    def _snapshot_of(self, model: nn.Module) -> list[Any]:
        tables = map(operator.itemgetter(*map(torch_compat.HOOK_TABLES.get, ("before", "after"))), self._dicts)
        children = map(dict.values, (torch_compat.children(model), *self._parents))
        return [
            type(model),
            *map(type, self._inner),
            *map(len, self._dicts),
            *map(len, chain.from_iterable(tables)),
            *chain.from_iterable(children),
        ]


def _begin(model: nn.Module, _: object, kwargs: dict[str, Any]) -> None:
    _forget(model)  # Ctrl+C skips `_end`
    thread.weight_getters = None if unknown_code_in(model, kwargs) else {}
    thread.calls.append(ModelCall(id(model), thread.weight_getters))


def _end(model: nn.Module, _: object, output: object) -> Any:
    """Give the caller the output in the layout that stock would."""
    was_converted = is_channels_last(model) and model.__dict__[edits.STATE].options.guarded
    _forget(model)
    return contiguous(output) if was_converted else None


def _forget(model: nn.Module) -> None:
    thread.calls = [call for call in thread.calls if call.model != id(model)]
    thread.weight_getters = thread.calls[-1].weight_getters if thread.calls else None


def contiguous(output: object) -> Any:
    return (
        output.contiguous() if type(output) is Tensor else torch_compat.tree_map_only(Tensor, Tensor.contiguous, output)
    )


def _applies(model: nn.Module, options: edits.Options) -> bool:
    return (options.fuse or options.channels_last) and bool(known.family_of(edits.stock_class(model), "models"))


# Pickles hold the name "visit".
RULE = edits.around("visit", applies=_applies, before=_begin, after=_end, with_keywords=True)
