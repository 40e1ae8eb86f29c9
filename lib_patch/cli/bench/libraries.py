"""Import other projects' model code: spandrel's, and ldm's and sgm's, which may come from SD_WEBUI_DIR."""

import contextlib
import importlib.util
import io
import os
import sys
import types
from pathlib import Path
from typing import Any

_REPOSITORIES = {"ldm": "stable-diffusion-stability-ai", "sgm": "generative-models"}


def load(library: str, file: str) -> types.ModuleType:
    """Import `file` from the library's `modules` package."""
    if library not in sys.modules:
        root = _folder_of(library)
        # sgm's __init__ files import its whole training stack, which the models do not need.
        for package in ((), ("modules",), ("modules", "diffusionmodules")) if library == "sgm" else ((),):
            skip_init(library, root, *package)
    with contextlib.redirect_stdout(io.StringIO()):  # both comment on xformers
        return importlib.import_module(f"{library}.modules.{file}")


def esrgan() -> Any:
    return from_spandrel("ESRGAN", "RRDB").RRDBNet


def from_spandrel(architecture: str, file: str) -> types.ModuleType:
    """Import one file of spandrel's, skipping the __init__ files that import all architectures and torchvision."""
    name = f"spandrel.architectures.{architecture}"
    if name not in sys.modules:
        root = _folder_of("spandrel") if "spandrel" not in sys.modules else Path(sys.modules["spandrel"].__path__[0])
        for package in ((), ("architectures",), ("architectures", architecture)):
            skip_init("spandrel", root, *package)
    inner = "__arch" if Path(sys.modules[name].__path__[0], "__arch").is_dir() else "arch"  # before spandrel 0.4
    return importlib.import_module(f"{name}.{inner}.{file}")


def skip_init(library: str, root: Path, *package: str) -> None:
    """Make a package count as imported, without running it."""
    name = ".".join([library, *package])
    sys.modules.setdefault(name, types.ModuleType(name)).__path__ = [str(root.joinpath(*package))]


def _folder_of(library: str) -> Path:
    spec = importlib.util.find_spec(library)
    if spec and spec.submodule_search_locations:
        return Path(next(iter(spec.submodule_search_locations)))
    if library not in _REPOSITORIES:
        raise ImportError(f"{library} is not installed")
    folder = Path(os.environ.get("SD_WEBUI_DIR", ""), "repositories", _REPOSITORIES[library], library)
    if not folder.is_dir():
        raise ImportError(f"{library} cannot be imported; set SD_WEBUI_DIR to a WebUI that has it")
    return folder
