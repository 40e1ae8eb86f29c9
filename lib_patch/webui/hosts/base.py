"""Define `Host`, the questions that FastNorm asks of a WebUI.

Each WebUI's adapter overrides the answers that differ.
"""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import PurePath
from types import ModuleType
from typing import Any

from modules import scripts, sd_models, shared
from PIL import Image
from torch import Tensor, nn

from ...runtime import notices
from ...runtime.undo import UndoLog
from . import half_mode
from .places import locate, module_at


class Host:
    """The default answers, which suit a WebUI that chooses its own precision and attention."""

    name: str
    control_models: tuple[str, ...] = ()
    """The classes of ControlNets that the host builds with no callback, from blocks that are not ldm's or sgm's."""
    flags_against_black_pictures = ""
    """The flags that a GTX 16 card needs, unless the host sees to that itself."""

    @staticmethod
    def is_running() -> bool:
        """Return whether this process is that WebUI."""
        raise NotImplementedError

    def parts(self, sd_model: object) -> dict[str, nn.Module | None]:
        """Return the model's UNet and VAE, with None for a missing part.

        A diffusers pipeline has them by those names.
        """
        return {
            "unet": module_at(sd_model, "model.diffusion_model", "unet"),
            "vae": module_at(sd_model, "first_stage_model", "vae"),
        }

    def load_model(self) -> Any:
        """Load and return the model that the next picture would use."""
        sd_models.reload_model_weights()  # a refiner or a hires checkpoint may still be loaded
        return shared.sd_model

    def accounts(self) -> tuple[list[str], list[str]]:
        """Return the UI's accounts and the API's accounts, each as "name:password"."""
        from modules import initialize_util  # which not every host has

        for_the_api = shared.cmd_opts.api_auth.split(",") if shared.cmd_opts.api_auth else []
        return [":".join(account) for account in initialize_util.get_gradio_auth_creds()], for_the_api

    def settings_are_frozen(self) -> bool:
        return getattr(shared.cmd_opts, "freeze_settings", False)

    def list_upscalers(self, upscalers: ModuleType, log: UndoLog) -> None:
        """Add the FIR upscalers, whose module is given, to the host's list.

        A host that makes its list after the scripts load finds their class by itself.
        """

    def tilers(self) -> list[tuple[Any, str]]:
        """Return the owner and name of each copy of the function that runs a spandrel model in tiles.

        The host's upscalers import that function by name.
        """
        names = [name for name in list(sys.modules) if name.startswith("modules.") and name.endswith("_model")]
        return [*locate(f"{name}:upscale_with_model" for name in ("modules.upscaler_utils", *names))]

    def attention_tilers(self) -> list[tuple[Any, str]]:
        """Return the owner and name of the function that runs SwinIR and ScuNET in tiles.

        It takes the picture first.
        """
        return [*locate(["modules.upscaler_utils:upscale_2"])]

    def extras_upscalers(self) -> list[tuple[Any, str]]:
        """Return the owner and name of the method through which Extras calls an upscaler and caches the result."""
        classes = [
            script.script_class
            for script in getattr(scripts, "postprocessing_scripts_data", ())
            if PurePath(script.path).name == "postprocessing_upscale.py"
        ]
        return [(cls, name) for cls in classes for name in ("upscale", "_upscale") if name in vars(cls)]

    def prepare_upscaler(self, log: UndoLog) -> None:
        """Take back, for one run, the host's changes to spandrel that FastNorm cannot record."""

    def upscalers_input(self, image: Image.Image, weight: Tensor) -> Tensor:
        """Return the image as the tensor that the host would give to a model with that weight."""
        return sys.modules["modules.upscaler_utils"].pil_image_to_torch_bgr(image)[None].to(weight.device, weight.dtype)

    def upscalers_picture(self, result: Tensor) -> Image.Image:
        """Return an upscaler's result as an image, with the host's order of colours and the host's rounding."""
        return sys.modules["modules.upscaler_utils"].torch_bgr_to_pil_image(result)

    def full_precision_flags(self) -> str:
        """Return the flags, if any, by which the user keeps the model in fp32."""
        flags = vars(shared.cmd_opts)
        given = {"--no-half": flags.get("no_half"), "--precision full": flags.get("precision") == "full"}
        return " ".join(flag for flag in given if given[flag])

    def needs_half_mode(self) -> bool:
        """Return whether the host cannot generate without half mode, in which a model runs in fp16 with no casting."""
        return False

    def has_half_mode_on_a_cpu(self) -> bool:
        return False

    def enter_half_mode(self, log: UndoLog) -> None:
        notices.post(half_mode.TOPIC, f"{half_mode.name()} is ignored, as this WebUI chooses its own precision.")

    def is_in_half_mode(self) -> bool:
        return False

    def own_half_mode_flag(self) -> str | None:
        """Return the WebUI's own flag for half mode."""
        return None

    def why_half_mode_is_fixed(self) -> str | None:
        """Return why half mode cannot be switched under a loaded model, or None if it can."""
        return "this WebUI chooses its own precision"

    def casting(self) -> contextlib.AbstractContextManager[object]:
        """Return the context in which to call the UNet after half mode was switched."""
        return contextlib.nullcontext()

    def choose_attention(self, fastest: bool, unets: Sequence[nn.Module] = ()) -> None:
        """Give the UNets the fastest attention, or the host's own choice again."""

    def can_choose_attention(self) -> bool:
        return False

    def attention_is_behind(self) -> bool:
        """Return whether the host has chosen anew since `choose_attention`."""
        return False

    def attention(self) -> str | None:
        """Return the name of the UNet's attention."""
        return None

    def vouch_for_wrappers(self) -> None:
        """Name the host's wrappers that give the same result as the code that they wrap."""

    def unloaders(self) -> list[tuple[Any, str]]:
        """Return the owner and name of the function, if any, that unloads models until enough of a device is free."""
        return []

    def follow(self, sd_model: object) -> None:
        """Bring the host's own state in step with the model, as FastNorm has just left it."""
