"""Change a module's class in place, and recognise the ldm and sgm code that we know."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn

from . import forks, undo

LIBRARIES = ("ldm", "sgm")
UNET, VAE = "modules.diffusionmodules.openaimodel", "modules.diffusionmodules.model"
UTIL, ATTENTION = "modules.diffusionmodules.util", "modules.attention"
_FORGE_NAMES = {
    "IntegratedUNet2DConditionModel": (UNET, "UNetModel"),
    "ResBlock": (UNET, "ResBlock"),
    "SpatialTransformer": (ATTENTION, "SpatialTransformer"),
    **{name: (VAE, name) for name in ("Encoder", "Decoder", "ResnetBlock")},
}


if TYPE_CHECKING:
    Mixin = Any  # a mixin's attributes and `super()` come from the stock class that `swap` puts behind it
else:
    Mixin = nn.Module


def library_name(cls: type) -> tuple[str, str] | None:
    """(file, class name) for a class of ldm or sgm, or a fork's copy of one.

    A subclass from elsewhere may work differently, and gets None.
    """
    home = cls.__module__
    if home in forks.FORGE:
        return _FORGE_NAMES.get(cls.__name__) if forks.is_known(cls) else None
    if home.startswith(forks.REFORGE):
        return (home.removeprefix(forks.REFORGE), cls.__name__) if forks.is_known(cls) else None
    library, _, file = home.partition(".")
    return (file, cls.__name__) if library in LIBRARIES else None


def is_original(function: Callable[..., Any], home: str, name: str) -> bool:
    """Whether `function` was written as `name` in the module `home`. functools.wraps cannot fake this."""
    code = getattr(function, "__code__", None)
    return code is not None and code.co_name == name and function.__globals__.get("__name__") == home


def has_own_method(cls: type, name: str) -> bool:
    """Whether nobody has replaced this method on its class."""
    return is_original(getattr(cls, name), cls.__module__, name)


def override(method: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a mixin's method. An extension may keep it bound past `remove`; the stock method then runs."""

    @functools.wraps(method)
    def guarded(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        swapped = hasattr(self, "_fastnorm_stock")
        return (method if swapped else getattr(type(self), method.__name__))(self, *args, **kwargs)

    return guarded


@functools.cache
def _blend(mixin: type, stock: type) -> type:
    """One subclass for each pair. It keeps the stock name, by which LoRA extensions find their layers."""
    if stock in mixin.__bases__:
        return mixin

    def __reduce_ex__(self: nn.Module, protocol: int) -> tuple[Any, ...]:  # pickle cannot look this class up
        return _blank, (mixin, stock), vars(self)

    members = {"__module__": __name__, "__reduce_ex__": __reduce_ex__, "_fastnorm_stock": stock}
    return type(stock.__name__, (mixin, stock), members)


def _blank(mixin: type, stock: type) -> Any:
    return object.__new__(_blend(mixin, stock))


def swap(module: nn.Module, mixin: type) -> None:
    """Put `mixin` ahead of the module's class. The instance, its name and its parameters stay."""
    stock: type = type(module)
    undo.log_of(module).record(_swap_back, mixin=mixin, stock=stock)
    module.__class__ = _blend(mixin, stock)


def _swap_back(module: nn.Module, mixin: type, stock: type) -> None:
    if type(module) is _blend(mixin, stock):  # or someone has swapped it since, and it is theirs to restore
        module.__class__ = stock
