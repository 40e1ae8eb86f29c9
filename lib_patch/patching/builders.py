"""Patch the layers that ldm and sgm build from now on, because ControlNet builds its models with no callback."""

import dataclasses
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from ..runtime.undo import UndoLog
from . import walk
from .edits import Options
from .families import ldm


class Builders:
    """Watches the functions and classes that build layers, in whichever library is imported. It imports neither."""

    def __init__(self, on_error: Callable[[Exception], None], models: Iterable[type] = ()) -> None:
        """`models` are further classes whose new instances are patched."""
        self._on_error, self._models = on_error, tuple(models)
        self._log = UndoLog()
        self._built: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()  # is it a VAE's?

    def start(self, options: Options, *, vae: bool) -> None:
        """Start watching, and patch again the layers built earlier, because extensions keep their models in a cache."""
        self.stop()

        def swap(layer: nn.Module, in_vae: bool) -> None:
            self._built[layer] = in_vae
            try:  # its weights are not loaded yet, so their layout waits for an `apply` on the whole model
                walk.patch(layer, dataclasses.replace(options, channels_last=False))
            except Exception as error:
                self._on_error(error)

        for in_vae in (False, True) if vae else (False,):
            for owner, name in _find(ldm.BUILDERS["vae" if in_vae else "unet"]):
                self._watch(owner, name, in_vae, swap)
        for cls in self._models:
            self._watch(cls, "__init__", False, swap)
        for layer, in_vae in list(self._built.items()):
            if vae or not in_vae:
                swap(layer, in_vae)

    def stop(self) -> None:
        """Stop watching, and return the layers built meanwhile to stock."""
        self._log.undo()
        for layer in list(self._built):
            walk.remove(layer)

    def _watch(self, owner: object, name: str, in_vae: bool, swap: Callable[[nn.Module, bool], None]) -> None:
        def build(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            swap(args[0] if name == "__init__" else result, in_vae)
            return result

        self._log.wrap(owner, name, build)


def _find(table: dict[str, tuple[str, ...]]) -> Iterator[tuple[Any, str]]:
    """Yield each builder in the table that an imported library has, as its owner and the attribute to wrap."""
    for library in ldm.LIBRARIES:
        for file, names in table.items():
            namespace = sys.modules.get(f"{library}.{file}")
            for name in names:
                builder = getattr(namespace, name, None)
                if not isinstance(builder, type):
                    if builder is not None:
                        yield namespace, name
                elif ldm.is_from_a_library(builder):  # --precision half rebinds GroupNorm32 to torch's own class
                    yield builder, "__init__"
