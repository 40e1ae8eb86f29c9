"""reForge: as Forge, but on the `ldm_patched` package."""

from .forge import Forge


class ReForge(Forge):
    name = "reForge"
    control_models = ("ldm_patched.controlnet.cldm:ControlNet",)
    state_dict_readers = (
        "ldm_patched.modules.lora:model_lora_keys_unet",
        "ldm_patched.modules.model_management:module_size",
        "ldm_patched.modules.model_patcher:ModelPatcher.add_patches",
        "ldm_patched.modules.controlnet:ControlLora.pre_run",
    )
    _manager = "ldm_patched.modules.model_management"
