"""The two ways in which a rule changes a module: a subclass with one method of ours, or a hook.

A changed module carries a record of plain values: its options, and the names of the rules in effect. Nothing of ours
on it refers to it, so copies and replicas work on themselves, and it is freed like a stock one.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from ..runtime import torch_compat
from . import known, pickles, registry

RECORD = "_fastnorm"
BUILT = "_fastnorm_built"
"""Marks a module that was constructed with a class of ours, and so keeps it."""
STOCK = "_fastnorm_stock"
LAYERS = "_fastnorm_layers"
"""The names of the rules that have made a class of ours, from the one next to the stock class on."""
_NO_RECORD = {"rules": ()}


class Options(NamedTuple):
    backend: str = "auto"
    channels_last: bool = False
    fuse: bool = False
    pack: bool = False
    on_cpu: bool = False
    any_size: bool = False
    """Small layers count too: the model is one whose calls are large, or the caller has asked."""
    low_memory: bool | None = None
    guarded: bool = False
    """Channels-last holds only during a `visit` to the model that the module is part of."""
    replay: bool | None = False
    """Whether a UNet's steps are replayed from CUDA graphs. None does so where it is seen to pay."""
    cudnn_attention: bool = False
    """Whether fused transformer blocks prefer cuDNN's attention, where torch has no flash attention."""

    @property
    def kernels(self) -> bool:
        return self.backend != "naive"


_NEEDS = {"fuse": "fusing", "channels_last": "the channels-last layout", "kernels": "a backend other than naive"}


@dataclass(eq=False)
class Rule:
    name: str
    """Pickles hold it, so it never changes."""
    applies: Callable[[Any, Options], bool]
    fusions: Callable[[Any], list[str]] = field(default=lambda _: [], kw_only=True)
    """For the report, such as "conv1 + LeakyReLU"."""

    def __post_init__(self) -> None:
        registry.RULES[self.name] = self

    def make(self, module: Any) -> None:
        """Doing so twice equals doing so once."""

    def undo(self, module: Any) -> None:
        pass

    def is_on(self, module: nn.Module) -> bool:
        return self.name in module.__dict__.get(RECORD, _NO_RECORD)["rules"]


@dataclass(eq=False)
class Hook(Rule):
    """For layers that must keep their class, as A1111's LoRA and Tiling compare exact types."""

    tables: tuple[str, ...]
    """Keys of `torch_compat.HOOK_TABLES`."""
    run: Callable[..., Any]
    key: str = torch_compat.HOOK_KEY

    def __call__(self, *args: Any) -> Any:
        return None if torch_compat.is_tracing() else self.run(*args)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.__name__ = self.__qualname__ = f"fastnorm {self.name}"  # extensions look for their own hooks by name

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.revive, (self.name,)

    def make(self, module: Any) -> None:
        for table in self.tables:
            getattr(module, torch_compat.HOOK_TABLES[table])[self.key] = self
        if "after" in self.tables:  # others' hooks get what ours has left
            getattr(module, torch_compat.HOOK_TABLES["after"]).move_to_end(self.key, last=False)

    def undo(self, module: Any) -> None:
        for table in self.tables:
            getattr(module, torch_compat.HOOK_TABLES[table]).pop(self.key, None)


def around(name: str, applies: Any, before: Any, after: Any, with_keywords: bool = False, kind: Any = Hook) -> Hook:
    """A hook before a module's call, and one after it that runs also if the call fails."""
    Hook(f"after {name}", applies, ("after", "always"), after)
    return kind(f"before {name}", applies, ("before", "with keywords")[: 1 + with_keywords], before)


@dataclass(eq=False)
class Subclass(Rule):
    """The instance and its parameters stay. So do the class's name, by which LoRA extensions find their layers, and its
    module, which a saved pipeline names.
    """

    _classes: dict[type, type] = field(default_factory=dict, init=False)

    def make(self, module: Any) -> None:
        if _has_our_class(module) or type(module) is stock_class(module):
            module.__class__ = self.of(stock_class(module))

    def undo(self, module: Any) -> None:
        restore_class(module)

    def of(self, base: Any) -> type:
        """`base` is a stock class, or another rule's subclass of one."""
        stock, names = vars(base).get(STOCK, base), (*vars(base).get(LAYERS, ()), self.name)

        def __reduce_ex__(module: nn.Module, protocol: int) -> tuple[Any, ...]:  # pickle cannot look this class up
            cls, reduced = type(module), stock.__reduce_ex__(module, 2)
            return (pickles.revive, (names[0], stock, *names[1:]), *reduced[2:]) if cls is self.of(base) else reduced

        if base not in self._classes:
            bases, members = self.parts(base)
            members |= {"__module__": stock.__module__, "__reduce_ex__": __reduce_ex__, STOCK: stock, LAYERS: names}
            self._classes[base] = type(stock.__name__, bases, members)
        return self._classes[base]

    def parts(self, stock: type) -> tuple[tuple[type, ...], dict[str, Any]]:
        """The subclass's bases and members."""
        raise NotImplementedError


@dataclass(eq=False)
class Override(Subclass):
    """`run(module, stock_method, *arguments)` stands in for a method, or returns NotImplemented to let it run."""

    method: str
    run: Callable[..., Any]
    is_known: Callable[[Any], bool]
    """Asked of the stock method at each call, as extensions replace methods at any time."""
    needs: str = field(default="fusing", kw_only=True)
    """For the report: what the rule asks of the options and the module."""
    _methods: dict[Any, Any] = field(default_factory=dict, init=False)

    def parts(self, stock: type) -> tuple[tuple[type, ...], dict[str, Any]]:
        name, run, is_known = self.method, self.run, self.is_known

        @functools.wraps(getattr(stock, name))
        def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            own = getattr(stock, name)
            # There is no record once `remove` has run, but an extension may still hold this class or this method.
            is_ours = not torch_compat.is_tracing() and RECORD in self.__dict__ and is_known(own)
            y = run(self, own, *args, **kwargs) if is_ours else NotImplemented
            return own(self, *args, **kwargs) if y is NotImplemented else y

        self._methods[stock] = method
        return (stock,), {name: method}

    def would_run(self, module: Any) -> Any:
        """The stock method, if the module's class would now answer a call with `run`; or else None."""
        cls = type(module)
        if len(cls.__dict__.get(LAYERS, ())) > 1:  # replay's subclass only passes the call on
            cls = cls.__bases__[0]
        stock = getattr(cls, STOCK, None)
        is_ours = RECORD in module.__dict__ and getattr(cls, self.method, NotImplemented) is self._methods.get(stock)
        return own if is_ours and self.is_known(own := getattr(stock, self.method)) else None


def override(
    name: str, method: str, run: Callable[..., Any], needs: tuple[str, ...], suits: Any = None, **rest: Any
) -> Override:
    """A rule for each class whose own `method`, written as "Class.method", has the role `name` in the table.

    `needs` are names of `Options`. `suits` is a further test of the module.
    """
    (class_name, method_name), digests = method.split("."), known.of(name)

    def is_known(function: Any) -> bool:
        return known.verified_digest(function) in digests

    def applies(module: Any, options: Options) -> bool:
        cls = stock_class(module)
        is_wanted = cls.__name__ == class_name and all(getattr(options, need) for need in needs)
        return is_wanted and is_known(vars(cls).get(method_name)) and (not suits or suits(module))

    words = " and ".join([*map(_NEEDS.__getitem__, needs), *["a block of the usual kind"] * bool(suits)])
    return Override(name, applies, method_name, run, is_known, needs=words, **rest)


def stock_class(module: nn.Module) -> Any:
    return getattr(type(module), STOCK, type(module))


def known_parts(model: nn.Module) -> list[nn.Module]:
    """The model or the parts of it that are known to give the same picture in either layout."""
    return [module for module in modules_of(model) if known.family_of(stock_class(module), "models")]


def modules_of(model: nn.Module) -> list[Any]:
    """As `model.modules()` but level by level, in a fifth of its time."""
    found, seen = [model], {id(model), id(None)}
    for module in found:
        for child in torch_compat.children(module).values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def restore_class(module: nn.Module) -> None:
    """If someone has subclassed ours since, the class is theirs to restore."""
    if _has_our_class(module):
        module.__class__ = stock_class(module)


def _has_our_class(module: nn.Module) -> bool:
    return STOCK in vars(type(module)) and BUILT not in vars(module)


def may_fuse(x: Any) -> bool:
    """Fusing skips the calls of some layers. Autograd, a hook on every module, or a tensor subclass would miss them."""
    is_followed = torch.is_grad_enabled() or torch_compat.global_hooks()
    return type(x) is torch.Tensor and not is_followed and known.has_torchs_small_layers()
