"""One adapter for each kind of WebUI. A1111's also serves for any that we do not know."""

import sys

from .a1111 import A1111
from .forge import Forge, LaterNeo, Neo, ReForge
from .sdnext import SDNext


def detect() -> A1111:
    if "modules.scripts_manager" in sys.modules:
        return SDNext()
    if "modules_forge" not in sys.modules:  # an extension may bring a `backend` or an `ldm_patched` of its own
        return A1111()
    if "backend.operations" in sys.modules:
        version = getattr(sys.modules.get("modules_forge.forge_version"), "version", None)
        flags = getattr(sys.modules.get("backend.memory_management"), "args", None)
        return LaterNeo() if hasattr(flags, "force_fp32") else Neo() if version == "neo" else Forge()
    return ReForge() if "ldm_patched.modules.ops" in sys.modules else A1111()
