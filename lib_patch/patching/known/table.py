"""The table of known code, and `Family`, the class through which a host or a library is entered in that table.

Each row of the table gives a function's digest a role, such as "UNet block" or "layer". A rule asks for the digests of
one role with `of`. The files in `families/` fill the table.
"""

import collections
import functools
import re
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

_KINDS = (nn.GroupNorm, nn.LayerNorm, nn.Linear, nn.Conv2d, nn.ConvTranspose2d)
_NOTHING = "(?!)"  # a pattern that never matches


class Chain(Protocol):
    """The walk through the wrappers on a layer's forward, from which a family builds a weight getter.

    A weight getter takes a layer and its input, and returns the weight and the bias that the forward would hand to
    torch. `layer_calls` implements the walk, and keeps the getter for as long as all that was looked at is unchanged.
    """

    cls: type
    """This is the layer's stock class."""
    kind: type
    """This is the class of torch's that the forward must come down to."""

    def rely_on(self, owner: object, name: str) -> Any:
        """Return an attribute, and note that the getter relies on its value."""

    def follow(self, owner: object, name: str) -> Callable[..., Any]:
        """Return the weight getter of the forward that is the owner's attribute of this name."""

    def inherited(self, forward: FunctionType) -> Callable[..., Any]:
        """Return the weight getter of `super().forward`, as the given forward would look it up."""


class Family:
    """All that FastNorm knows of one host or library.

    Defining a subclass with `hosts` enters it in the table. The methods are asked only about code in the family's own
    rows. A pattern is a regular expression for "module:Class" or "module:function", and by default matches nothing.
    """

    hosts: str
    """These are the hosts whose source was read, each as name@version, with spaces between them."""
    packages: tuple[str, ...] = ()
    """These top-level packages are the host's own code, which gives the same picture in either memory layout."""
    modules: dict[str, str] = {}  # noqa: RUF012
    """This maps the short module names that `rows` uses to the full names."""
    rows = ""
    """Each line has a role, a digest, module:name and, if they differ from `hosts`, the hosts that have this code."""
    models = _NOTHING
    """This pattern matches the models that give the same picture in either memory layout."""
    layers = _NOTHING
    """This pattern matches the host's versions of torch's linear, convolution and norm layers."""
    token_blocks = _NOTHING
    """This pattern matches the blocks that see only tokens, so that code inside them cannot mind a picture's layout."""
    vae_parts = _NOTHING
    """This pattern matches the encoders and decoders that would not be recognised by their structure."""
    upscalers = _NOTHING
    """This pattern matches the modules of which upscalers are built."""
    unets = _NOTHING
    """This pattern matches the models whose steps may be replayed."""
    unet_blocks = _NOTHING
    """This pattern matches the blocks that may be replayed one by one, where the whole step cannot be."""
    replayable = _NOTHING
    """This pattern matches the functions, besides those in `rows`, that may run inside a replayed step.

    Each was read, and its result depends only on its arguments, its module and the names that it looks up.
    """
    unread_options: frozenset[str] = frozenset()
    """Known code only hands on the values under these keys of a UNet's options, so replay ignores those values."""
    called_as_it_is: tuple[str, ...] = ()
    """The fast paths call these global names just as the host does, so anybody may replace them."""
    attention_keywords: tuple[dict[str, Any], dict[str, Any]] | None = ({}, {})
    """A transformer block passes these keywords to its two attentions. None means that only the block can make them."""

    def __init_subclass__(cls) -> None:
        if "hosts" not in vars(cls):
            return
        FAMILIES.append(family := cls())
        for role, digest, module, name, hosts in re.findall(r"(.+?) +(\w{16})  (\S+):(\S+) *(.*)", cls.rows):
            places = [(*host.split("@"), cls.modules.get(module, module)) for host in (hosts or cls.hosts).split()]
            TABLE[role].setdefault(digest, Known(family, name, [])).places.extend(places)

    def weight_getter(self, chain: Chain, forward: FunctionType, name: str) -> Any:
        """Return the weight getter for a forward that has the role "layer". `name` is the name in the forward's row."""
        raise NotImplementedError

    def patches(self, kwargs: dict[str, Any]) -> Iterable[Any]:
        """Return the functions among a model's keywords that are given the model's pictures."""
        return ()

    def block_keywords(self, options: dict[str, Any], x: Tensor, index: int) -> dict[str, Any]:
        """Return the keywords that a spatial transformer passes to its block, besides the context."""
        return {}

    def is_patched(self, options: dict[str, Any], role: str) -> bool:
        """Return whether these options change what a "UNet block" or a "transformer block" does."""
        return False

    def can_attend(self, scope: dict[str, Any], attention: nn.Module, x: Tensor) -> bool:
        """Return whether `attend` would do what the attention's forward does. `scope` has that forward's globals."""
        return True

    def adapter(self, scope: dict[str, Any]) -> Any:
        """Return a function that turns the context into one for the keys and one for the values, or None."""

    def attend(self, scope: dict[str, Any], attention: nn.Module, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Compute attention from the projected queries, keys and values, in the way that the host would."""
        raise NotImplementedError


class Known(NamedTuple):
    """The table's entry for one digest."""

    family: Family
    """This is the first family that entered the digest."""
    name: str
    places: list[tuple[str, ...]]
    """Each place is a host that has this code, that host's versions, and the module."""


FAMILIES: list[Family] = []
TABLE: dict[str, dict[str | None, Known]] = collections.defaultdict(dict)
of = TABLE.__getitem__
"""`of(role)` returns the entries that have the role, by digest."""


@functools.lru_cache(1024)
def family_of(cls: type, pattern: str) -> Family | None:
    """Return the family whose pattern of the given name matches the class. A subclass does not match."""
    return next((f for f in FAMILIES if re.fullmatch(getattr(f, pattern), f"{cls.__module__}:{cls.__name__}")), None)


def kind_of(cls: type) -> type | None:
    """Return which of torch's layers the class is, or is a host's version of.

    Any other subclass gives None, as it may compute something else.
    """
    if cls not in _KINDS and not family_of(cls, "layers"):
        return None
    return next((kind for kind in _KINDS if issubclass(cls, kind) or cls.__name__ == kind.__name__), None)
