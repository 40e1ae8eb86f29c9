"""reForge: as Forge, but on the `ldm_patched` package."""

from typing import Any

from torch import Tensor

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

    def _saved_weights(self, patcher: Any) -> dict[str, Tensor]:
        """Older versions save the bare tensor."""
        return {key: getattr(saved, "weight", saved) for key, saved in patcher.backup.items()}
