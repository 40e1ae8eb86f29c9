"""Layers whose forward we know from end to end: torch's, and the families' wrappers on it.

Each of those finds a weight and a bias, and hands them to torch with its input. A *reader* does the first half, merging
LoRAs and casting as the forward would. A fast path then does the second half in its own way, without the module's call.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor
from torch.nn import Conv2d, Dropout, Linear, Sequential, functional

from ..runtime import torch_compat
from ..runtime.torch_compat import is_unwatched
from . import edits, known
from .layout_guard import thread

WeightGetter = Any
"""A function from a layer and its input to the weight and the bias, or to None if the layer must be called."""

_readers: dict[tuple[type, type], tuple[WeightGetter, Any]] = {}


class Unknown(NamedTuple):
    """The reader of a forward that we cannot follow."""

    forward: Any
    setting: str = ""
    """The host's setting that is the cause, if the code itself is known."""

    def __call__(self, layer: Any, x: Tensor) -> None:
        return None


def weight_getter(layer: Any, kind: type) -> WeightGetter:
    """If its forward comes down to that of torch's class `kind`. Its hooks are the caller's business."""
    key, kept = (type(layer), kind), thread.readers
    if kept is not None and (found := kept.get(key)):
        return found
    found, facts = _readers.get(key, (None, ()))
    if found is None or not all(getattr(owner, name, None) is value for owner, name, value in facts):
        cls = vars(type(layer)).get(edits.STOCK, type(layer))
        chain = _Chain(cls, kind)
        found = chain.follow(cls, "forward") if known.kind_of(cls) is kind else Unknown(cls.forward)
        if type(found) is not Unknown:
            _readers[key] = found, chain.facts
    if kept is not None:
        kept[key] = found
    return found


def facts() -> list[tuple[Any, str]]:
    """Each attribute that a reader relies on, with its owner."""
    return [(owner, name) for _, found in [*_readers.values()] for owner, name, _ in found if owner is not None]


def is_known(layer: Any, kind: type) -> bool:
    """Whether `layer(x)` would run no code but what we know."""
    is_known = is_unwatched(layer) and type(weight_getter(layer, kind)) is not Unknown
    return is_known and (kind is not Conv2d or torch_compat.convolves_as_torch_does(layer))


def prepared(layer: Any, kind: type, x: Tensor) -> Any:
    """The weight and the bias that `layer(x)` would hand to torch, or None if the layer must be called."""
    return weight_getter(layer, kind)(layer, x) if is_unwatched(layer) else None


def linear(layer: Any, x: Tensor) -> Any:
    """`layer(x)`, for a caller that has checked `edits.may_fuse`. A layer with a rule of its own is called."""
    found = edits.STATE not in layer.__dict__ and is_unwatched(layer) and weight_getter(layer, Linear)(layer, x)
    return functional.linear(x, *found) if found else layer(x)


def steps_of(sequence: Any) -> tuple[Any, ...]:
    """The layers of an `nn.Sequential`, and of nothing else."""
    is_one = type(sequence) is Sequential or vars(type(sequence)).get(edits.STOCK) is Sequential
    return (*torch_compat.children(sequence).values(),) if is_one else ()


def is_idle(dropout: Any) -> bool:
    return type(dropout) is Dropout and not dropout.training and is_unwatched(dropout)


class _Chain:
    """Follows a forward through its wrappers, and notes each fact that its reader relies on."""

    def __init__(self, cls: Any, kind: type) -> None:
        self.cls, self.kind = cls, kind
        self.facts: list[tuple[Any, str, Any]] = []
        self._unknown: Unknown | None = None

    def look(self, owner: Any, name: str) -> Any:
        self.facts.append((owner, name, value := getattr(owner, name, None)))
        return value

    def follow(self, owner: Any, name: str) -> WeightGetter:
        """Once one link is unknown, so is every wrapper on it."""
        forward = self.look(owner, name)
        self.look(forward, "__code__")
        if entry := known.of("layer").get(known.digest(forward)):
            found = entry.family.weight_getter(self, forward, entry.name)
        else:
            is_torchs = known.is_torchs(forward, "forward") and forward.__qualname__ == f"{self.kind.__name__}.forward"
            found = torch_compat.weight_and_bias if is_torchs else Unknown(forward)
        self._unknown = self._unknown or (found if type(found) is Unknown else None)
        return self._unknown or found

    def inherited(self, forward: Any) -> WeightGetter:
        """Of `super().forward`, as that forward would look it up."""
        return self.follow(super(forward.__closure__[0].cell_contents, self.cls), "forward")


class Globals:
    """A function's global names, as attributes."""

    def __init__(self, function: Any) -> None:
        self.__dict__ = function.__globals__

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
