"""reForge: as Forge, but on the `ldm_patched` package."""

from .forge import Forge


class ReForge(Forge):
    name = "reForge"
    control_models = ("ldm_patched.controlnet.cldm:ControlNet",)
    _attention_function = "ldm_patched.ldm.modules.attention:optimized_attention"
    _manager = "ldm_patched.modules.model_management"
