"""Stand in for the layers whose forward we know from end to end: torch's, and the hosts' wrappers around it.

Each such forward finds a weight and a bias, and hands them to torch with its input. A *weight getter* does the first
half, merging LoRAs and casting as the forward would. A fast path then does the second half in its own way, without
calling the module.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from torch import Tensor, nn
from torch.nn import Conv2d, Dropout, Linear, Sequential, functional

from ..runtime import torch_compat
from ..runtime.torch_compat import is_unwatched
from . import edits, known
from .layout_guard import thread

Weights = Sequence[Any]
"""A layer's weight and its bias, in that order. Each is a tensor or None."""
Fact = tuple[object, str, object]
"""An owner, the name of its attribute, and the value that the attribute had when a forward was followed."""


class WeightGetter(Protocol):
    def __call__(self, layer: nn.Module, x: Tensor, /) -> Weights | None:
        """Return what the layer would hand to torch with this input, or None if the layer must be called."""


_getters: dict[tuple[type, type], tuple[WeightGetter, list[Fact]]] = {}


class Unknown(NamedTuple):
    """The weight getter of a forward that we cannot follow. It always says that the layer must be called."""

    forward: Any
    setting: str = ""
    """The host's setting that is the cause, if the code itself is known."""

    def __call__(self, layer: nn.Module, x: Tensor) -> None:
        return None


def weight_getter(layer: nn.Module, kind: type) -> WeightGetter:
    """Return the getter for a layer whose forward comes down to that of torch's class `kind`, or else an `Unknown`.

    The caller must check the layer's hooks.
    """
    key, kept = (type(layer), kind), thread.weight_getters
    if kept is not None and (found := kept.get(key)):
        return found
    found, facts = _getters.get(key, (None, ()))
    if found is None or not all(getattr(owner, name, None) is value for owner, name, value in facts):
        cls = vars(type(layer)).get(edits.STOCK, type(layer))
        chain = Chain(cls, kind)
        found = chain.follow(cls, "forward") if known.kind_of(cls) is kind else Unknown(cls.forward)
        if type(found) is not Unknown:
            _getters[key] = found, chain.facts
    if kept is not None:
        kept[key] = found
    return found


def facts() -> list[tuple[object, str]]:
    """Return each attribute that a weight getter relies on, as its owner and its name."""
    return [(owner, name) for _, found in [*_getters.values()] for owner, name, _ in found if owner is not None]


def is_known(layer: nn.Module, kind: type) -> bool:
    """Return whether `layer(x)` would run only code that we know."""
    is_known = is_unwatched(layer) and type(weight_getter(layer, kind)) is not Unknown
    return is_known and (kind is not Conv2d or torch_compat.convolves_as_torch_does(layer))


def prepared(layer: nn.Module, kind: type, x: Tensor) -> Weights | None:
    """Return the weight and the bias that `layer(x)` would hand to torch, or None if the layer must be called."""
    return weight_getter(layer, kind)(layer, x) if is_unwatched(layer) else None


def linear(layer: nn.Module, x: Tensor) -> Any:
    """Return `layer(x)`, for a caller that has checked `edits.may_fuse`. A layer with a rule of its own is called."""
    found = edits.STATE not in layer.__dict__ and is_unwatched(layer) and weight_getter(layer, Linear)(layer, x)
    return functional.linear(x, *found) if found else layer(x)


def steps_of(sequence: nn.Module) -> tuple[Any, ...]:
    """Return the layers of an `nn.Sequential`. Any other module has none."""
    is_one = type(sequence) is Sequential or vars(type(sequence)).get(edits.STOCK) is Sequential
    return (*torch_compat.children(sequence).values(),) if is_one else ()


def is_idle(dropout: nn.Module) -> bool:
    return type(dropout) is Dropout and not dropout.training and is_unwatched(dropout)


class Chain:
    """Follows a forward through its wrappers, and notes each fact that the resulting weight getter relies on."""

    def __init__(self, cls: type, kind: type) -> None:
        self.cls, self.kind = cls, kind
        self.facts: list[Fact] = []
        self._unknown: Unknown | None = None

    def rely_on(self, owner: object, name: str) -> Any:
        """Return an attribute, and note that the getter holds only while the attribute keeps this value."""
        self.facts.append((owner, name, value := getattr(owner, name, None)))
        return value

    def follow(self, owner: object, name: str) -> WeightGetter:
        """Return the getter for the forward stored under that name. Wrappers around an unknown one are unknown too."""
        forward = self.rely_on(owner, name)
        self.rely_on(forward, "__code__")
        if entry := known.of("layer").get(known.digest(forward)):
            found = entry.family.weight_getter(self, forward, entry.name)
        else:
            is_torchs = known.is_torchs(forward, "forward") and forward.__qualname__ == f"{self.kind.__name__}.forward"
            found = torch_compat.weight_and_bias if is_torchs else Unknown(forward)
        self._unknown = self._unknown or (found if type(found) is Unknown else None)
        return self._unknown or found

    def inherited(self, forward: Any) -> WeightGetter:
        """Return the getter for `super().forward`, as the given forward would look it up."""
        return self.follow(super(forward.__closure__[0].cell_contents, self.cls), "forward")


class Globals:
    """A view of a function's global names as attributes."""

    def __init__(self, function: Callable[..., object]) -> None:
        self.__dict__ = function.__globals__

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
