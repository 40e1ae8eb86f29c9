"""Import ldm's and sgm's model code, from Python's path or from the WebUI in SD_WEBUI_DIR."""

import contextlib
import importlib.util
import io
import os
import sys
import types
from pathlib import Path

_REPOSITORIES = {"ldm": "stable-diffusion-stability-ai", "sgm": "generative-models"}


def load(library: str, file: str) -> types.ModuleType:
    """Import `file` from the library's `modules` package."""
    if library not in sys.modules:
        root = _folder_of(library)
        # sgm's __init__ files import its whole training stack, which the models do not need.
        for package in ((), ("modules",), ("modules", "diffusionmodules")) if library == "sgm" else ((),):
            module = types.ModuleType(".".join([library, *package]))
            module.__path__ = [str(root.joinpath(*package))]
            sys.modules[module.__name__] = module
    with contextlib.redirect_stdout(io.StringIO()):  # both comment on xformers
        return importlib.import_module(f"{library}.modules.{file}")


def _folder_of(library: str) -> Path:
    spec = importlib.util.find_spec(library)
    if spec and spec.submodule_search_locations:
        return Path(next(iter(spec.submodule_search_locations)))
    folder = Path(os.environ.get("SD_WEBUI_DIR", ""), "repositories", _REPOSITORIES[library], library)
    if not folder.is_dir():
        raise ImportError(f"{library} cannot be imported; set SD_WEBUI_DIR to a WebUI that has it")
    return folder
