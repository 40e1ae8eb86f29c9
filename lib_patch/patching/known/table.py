"""What a family tells us of a host or a library. The files in `families/` fill this table."""

import collections
import functools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

_KINDS = (nn.GroupNorm, nn.LayerNorm, nn.Linear, nn.Conv2d, nn.ConvTranspose2d)


class Family:
    """A subclass is entered as it is defined. The methods are asked only about code that is in its own rows."""

    hosts: str
    """The hosts whose source was read, each as name@version."""
    packages: tuple[str, ...] = ()
    """Its own code, which gives the same picture in either layout."""
    modules: dict[str, str] = {}  # noqa: RUF012
    """Short names for the rows."""
    rows = ""
    """Each a role, a digest, module:name and, if they differ from `hosts`, the hosts that have this code."""
    models = layers = token_blocks = vae_parts = upscalers = "(?!)"
    """Patterns for module:Class. Its models that suit either layout; its versions of torch's layers; the blocks that
    see tokens and no picture; encoders and decoders that `rules.vae` would not know by their build; and
    the modules of upscalers."""
    unets = unet_blocks = "(?!)"
    """Patterns for the models whose steps may be replayed, and for those of their blocks that may be by themselves."""
    replayable = "(?!)"
    """A pattern for module:function. Besides those in `rows`, these may run inside a step that is replayed: they were
    read, and their result depends only on their arguments, their module, and the names that they look up."""
    unread_options: frozenset[str] = frozenset()
    """Keys of dicts among a UNet's arguments whose values those functions only hand on."""
    called_as_it_is: tuple[str, ...] = ()
    """Global names that the fast paths call too, so that anybody may replace them."""
    attention_keywords: tuple[dict[str, Any], dict[str, Any]] | None = ({}, {})
    """For a block's two attentions. None if only the block itself can make them."""

    def __init_subclass__(cls) -> None:
        if "hosts" not in vars(cls):
            return
        FAMILIES.append(family := cls())
        for role, digest, module, name, hosts in re.findall(r"(.+?) +(\w{16})  (\S+):(\S+) *(.*)", cls.rows):
            places = [(*host.split("@"), cls.modules.get(module, module)) for host in (hosts or cls.hosts).split()]
            TABLE[role].setdefault(digest, Known(family, name, [])).places.extend(places)

    def weight_getter(self, chain: Any, forward: Any, name: str) -> Any:
        """For the role "layer". See `layer_calls`."""
        raise NotImplementedError

    def patches(self, kwargs: dict[str, Any]) -> Iterable[Any]:
        """The functions among a model's keywords that get its pictures."""
        return ()

    def block_keywords(self, options: Any, x: Tensor, index: int) -> dict[str, Any]:
        """What a spatial transformer gives its block, besides the context."""
        return {}

    def is_patched(self, options: Any, role: str) -> bool:
        """Whether these options change what a "UNet block" or a "transformer block" does."""
        return False

    def can_attend(self, scope: dict[str, Any], attention: Any, x: Tensor) -> bool:
        """`scope` has the global names of the attention's forward."""
        return True

    def adapter(self, scope: dict[str, Any]) -> Any:
        """None, or a function that turns the context into one for the keys and one for the values."""

    def attend(self, scope: dict[str, Any], attention: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        raise NotImplementedError


class Known(NamedTuple):
    family: Family
    """The first that has this code."""
    name: str
    places: list[Any]
    """Each host that has this code, its versions, and the module."""


FAMILIES: list[Family] = []
TABLE: dict[str, dict[str | None, Known]] = collections.defaultdict(dict)
of = TABLE.__getitem__
"""The functions that play a role, by digest."""


@functools.lru_cache(1024)
def family_of(cls: type, pattern: str) -> Family | None:
    """The family that has the class in its pattern of that name. A subclass is another class."""
    return next((f for f in FAMILIES if re.fullmatch(getattr(f, pattern), f"{cls.__module__}:{cls.__name__}")), None)


def kind_of(cls: type) -> type | None:
    """Torch's layer that the class is, or is a host's version of. Any other subclass may compute something else."""
    if cls not in _KINDS and not family_of(cls, "layers"):
        return None
    return next((kind for kind in _KINDS if issubclass(cls, kind) or cls.__name__ == kind.__name__), None)
