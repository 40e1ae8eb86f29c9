"""The entry point for ComfyUI, which imports this folder as a custom node. A WebUI starts from scripts/fastnorm.py."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

WEB_DIRECTORY = "lib_patch/comfy/web"


def __getattr__(name: str) -> Any:
    """Return the nodes' mappings, for which `lib_patch` is imported under its own name.

    This folder stays off Python's path, where its other names could hide modules of ComfyUI or of other nodes.
    """
    if name not in ("NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"):
        raise AttributeError(name)
    if "lib_patch" not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location("lib_patch", Path(__file__).parent / "lib_patch/__init__.py")
        sys.modules["lib_patch"] = package = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)
    return getattr(importlib.import_module("lib_patch.comfy.nodes"), name)
