"""ComfyUI imports this folder as a custom node. A WebUI starts from scripts/fastnorm.py instead."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

WEB_DIRECTORY = "lib_patch/comfy/web"


def __getattr__(name: str) -> Any:
    """The package must go by its own name, and this folder's other names must not come onto Python's path."""
    if name not in ("NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"):
        raise AttributeError(name)
    if "lib_patch" not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location("lib_patch", Path(__file__).parent / "lib_patch/__init__.py")
        sys.modules["lib_patch"] = package = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)
    return getattr(importlib.import_module("lib_patch.comfy.nodes"), name)
