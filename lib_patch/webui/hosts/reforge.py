"""The adapter for reForge and Forge Classic, which are both built on the `ldm_patched` package."""

import sys

from .forge_family import ForgeFamily


class ReForge(ForgeFamily):
    name = "reForge"
    control_models = ("ldm_patched.controlnet.cldm:ControlNet",)
    _attention_function = "ldm_patched.ldm.modules.attention:optimized_attention"
    _manager = "ldm_patched.modules.model_management"

    @staticmethod
    def is_running() -> bool:
        return "modules_forge" in sys.modules and "ldm_patched.modules.ops" in sys.modules
