"""The two ways in which a rule changes a module: a subclass with one method of ours, or a hook.

A module's *stock* class is the one that it had before FastNorm patched it.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..runtime import torch_compat
from . import known, pickles
from .registry import Applies, Rule
from .state import STATE, Options

BUILT = "_fastnorm_built"
"""This attribute marks a module that was constructed with a class of ours, and so keeps it."""
STOCK = "_fastnorm_stock"
"""This attribute of a class of ours holds the stock class."""
LAYERS = "_fastnorm_layers"
"""This attribute of a class of ours names the rules that made it, starting with the one next to the stock class."""


_NEEDS = {"fuse": "fusing", "channels_last": "the channels-last layout", "kernels": "a backend other than naive"}


@dataclass(eq=False, kw_only=True)
class Hook(Rule):
    """A rule that is its own hook. It suits layers that must keep their class, as A1111's LoRA compares exact types."""

    tables: tuple[str, ...]
    """The tables that the hook enters, as keys of `torch_compat.HOOK_TABLES`."""
    run: Callable[..., Any]
    key: str = torch_compat.HOOK_KEY

    def __call__(self, *args: object) -> Any:
        return None if torch_compat.is_tracing() else self.run(*args)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.__name__ = self.__qualname__ = f"fastnorm {self.name}"  # extensions look for their own hooks by name

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.revive, ("hook", self.name)

    def make(self, module: nn.Module) -> None:
        for table in self.tables:
            getattr(module, torch_compat.HOOK_TABLES[table])[self.key] = self
        if "after" in self.tables:  # others' hooks get what ours has left
            getattr(module, torch_compat.HOOK_TABLES["after"]).move_to_end(self.key, last=False)

    def undo(self, module: nn.Module) -> None:
        for table in self.tables:
            getattr(module, torch_compat.HOOK_TABLES[table]).pop(self.key, None)


def around(
    name: str,
    *,
    applies: Applies,
    before: Callable[..., object],
    after: Callable[..., object],
    with_keywords: bool = False,
    kind: type[Hook] = Hook,
) -> Hook:
    """Make a hook that runs before a module's call, and one that runs after it even if it fails. Return the first."""
    Hook(f"after {name}", applies=applies, tables=("after", "always"), run=after)
    return kind(f"before {name}", applies=applies, tables=("before", "with keywords")[: 1 + with_keywords], run=before)


@dataclass(eq=False)
class Subclass(Rule):
    """A rule that gives a module a subclass of its stock class. The instance and its parameters stay.

    The subclass keeps the stock class's name, by which LoRA extensions find their layers, and its `__module__`, which
    a saved pipeline names.
    """

    _classes: dict[type, type] = field(default_factory=dict, init=False)

    def make(self, module: nn.Module) -> None:
        if _has_our_class(module) or type(module) is stock_class(module):
            module.__class__ = self.of(stock_class(module))

    def undo(self, module: nn.Module) -> None:
        restore_class(module)

    def of(self, base: type) -> type:
        """Return this rule's subclass of `base`, which is a stock class or another rule's subclass of one."""
        stock, names = vars(base).get(STOCK, base), (*vars(base).get(LAYERS, ()), self.name)

        def __reduce_ex__(module: nn.Module, protocol: int) -> tuple[Any, ...]:  # pickle cannot look this class up
            cls, reduced = type(module), stock.__reduce_ex__(module, 2)
            return (pickles.revive, ("instance", stock, *names), *reduced[2:]) if cls is self.of(base) else reduced

        if base not in self._classes:
            bases, members = self.parts(base)
            members |= {"__module__": stock.__module__, "__reduce_ex__": __reduce_ex__, STOCK: stock, LAYERS: names}
            self._classes[base] = type(stock.__name__, bases, members)
        return self._classes[base]

    def parts(self, stock: type) -> tuple[tuple[type, ...], dict[str, Any]]:
        """Return the bases and the members of the subclass."""
        raise NotImplementedError


@dataclass(eq=False, kw_only=True)
class Override(Subclass):
    """A rule that replaces one method.

    `run(module, stock_method, *arguments)` stands in for the method, or returns NotImplemented to let the method run.
    """

    method: str
    run: Callable[..., Any]
    is_known: Callable[[Any], bool]
    """Tests the stock method at each call, as extensions replace methods at any time."""
    needs: str = "fusing"
    """Says what the rule asks of the options and the module, for the report."""
    _methods: dict[Any, Any] = field(default_factory=dict, init=False)

    def parts(self, stock: type) -> tuple[tuple[type, ...], dict[str, Any]]:
        name, run, is_known = self.method, self.run, self.is_known

        @functools.wraps(getattr(stock, name))
        def method(self: nn.Module, *args: object, **kwargs: object) -> Any:
            own = getattr(stock, name)
            # There is no state once `remove` has run, but an extension may still hold this class or this method.
            is_ours = not torch_compat.is_tracing() and STATE in self.__dict__ and is_known(own)
            y = run(self, own, *args, **kwargs) if is_ours else NotImplemented
            return own(self, *args, **kwargs) if y is NotImplemented else y

        self._methods[stock] = method
        return (stock,), {name: method}

    def would_run(self, module: nn.Module) -> Any:
        """Return the stock method if the module's class would now answer a call with `run`, or else None."""
        cls = type(module)
        if len(cls.__dict__.get(LAYERS, ())) > 1:  # replay's subclass only passes the call on
            cls = cls.__bases__[0]
        stock = getattr(cls, STOCK, None)
        is_ours = STATE in module.__dict__ and getattr(cls, self.method, NotImplemented) is self._methods.get(stock)
        return own if is_ours and self.is_known(own := getattr(stock, self.method)) else None


def override(
    name: str,
    method: str,
    run: Callable[..., object],
    *,
    needs: tuple[str, ...],
    suits: Callable[[Any], bool] | None = None,
    fusions: Callable[[Any], list[str]] = lambda _: [],
) -> Override:
    """Make a rule for each class whose own `method`, written "Class.method", has the role `name` in `known.TABLE`.

    `needs` names the fields of `Options` that must be true. `suits` is a further test of the module.
    """
    (class_name, method_name), digests = method.split("."), known.of(name)

    def is_known(function: object) -> bool:
        return known.verified_digest(function) in digests

    def applies(module: nn.Module, options: Options) -> bool:
        cls = stock_class(module)
        is_wanted = cls.__name__ == class_name and all(getattr(options, need) for need in needs)
        return is_wanted and is_known(vars(cls).get(method_name)) and (not suits or suits(module))

    words = " and ".join([*map(_NEEDS.__getitem__, needs), *["a block of the usual kind"] * bool(suits)])
    return Override(name, applies=applies, method=method_name, run=run, is_known=is_known, needs=words, fusions=fusions)


def stock_class(module: nn.Module) -> Any:
    return getattr(type(module), STOCK, type(module))


def known_parts(model: nn.Module) -> list[nn.Module]:
    """Return the model, or the parts of it, that are known to give the same picture in either layout."""
    return [module for module in modules_of(model) if known.family_of(stock_class(module), "models")]


def modules_of(model: nn.Module) -> list[Any]:
    """Return the same modules as `model.modules()`, but level by level and in a fifth of the time."""
    found, seen = [model], {id(model), id(None)}
    for module in found:
        for child in torch_compat.children(module).values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def restore_class(module: nn.Module) -> None:
    """Give the module its stock class back, unless someone has subclassed ours since."""
    if _has_our_class(module):
        module.__class__ = stock_class(module)


def _has_our_class(module: nn.Module) -> bool:
    return STOCK in vars(type(module)) and BUILT not in vars(module)


def may_fuse(x: object) -> bool:
    """Return whether layers' calls may be skipped. Autograd, a global hook or a tensor subclass would miss them."""
    is_followed = torch.is_grad_enabled() or torch_compat.global_hooks()
    return type(x) is torch.Tensor and not is_followed and known.has_torchs_small_layers()
