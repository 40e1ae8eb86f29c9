"""Act on certain modules whenever they are imported, without importing them."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportWatcher:
    """Calls `act(name, module)` for each module that is `wanted`: those there now, and later ones as they load."""

    def __init__(self, wanted: Callable[[str], bool], act: Callable[[str, ModuleType], None]) -> None:
        self._wanted, self._act = wanted, act

    def start(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
            for name, module in list(sys.modules.items()):
                if module is not None and self._wanted(name):
                    self._act(name, module)

    def stop(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not self._wanted(name) or self not in sys.meta_path:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := hasattr(finder, "find_spec") and finder.find_spec(name, path, target):
                if hasattr(spec.loader, "exec_module"):
                    reporting: Any = _ReportingLoader(spec, self._act)
                    spec.loader = reporting
                return spec
        return None


class _ReportingLoader:
    """Wraps a module's real loader, and calls `act` once the module has run."""

    def __init__(self, spec: ModuleSpec, act: Callable[[str, ModuleType], None]) -> None:
        self._spec, self._act = spec, act
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader  # leaves no trace of us
        self._loader.exec_module(module)
        self._act(self._spec.name, module)
