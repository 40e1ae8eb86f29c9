"""What FastNorm asks of a WebUI. The answers here suit one that chooses its own precision and attention."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from modules import scripts, sd_models, shared
from PIL import Image
from torch import Tensor, nn

from ...runtime import notices
from ...runtime.undo import UndoLog
from . import half_mode
from .places import locate, module_at


class Host:
    name: str
    control_models: tuple[str, ...] = ()
    """Classes that the host builds with no callback, from blocks that are neither ldm's nor sgm's."""
    flags_against_black_pictures = ""
    """Those that a GTX 16 card needs, unless the host sees to that itself."""

    @staticmethod
    def is_running() -> bool:
        """Whether this process is that WebUI."""
        raise NotImplementedError

    def parts(self, sd_model: Any) -> dict[str, nn.Module | None]:
        """The UNet and the VAE, or None for one that is missing. A diffusers pipeline has them by those names."""
        return {
            "unet": module_at(sd_model, "model.diffusion_model", "unet"),
            "vae": module_at(sd_model, "first_stage_model", "vae"),
        }

    def load_model(self) -> Any:
        """The model that the next picture would use."""
        sd_models.reload_model_weights()  # a refiner or a hires checkpoint may still be loaded
        return shared.sd_model

    def accounts(self) -> tuple[list[str], list[str]]:
        """The UI's and the API's, each as "name:password"."""
        from modules import initialize_util  # which not every host has

        for_the_api = shared.cmd_opts.api_auth.split(",") if shared.cmd_opts.api_auth else []
        return [":".join(account) for account in initialize_util.get_gradio_auth_creds()], for_the_api

    def settings_are_frozen(self) -> bool:
        return getattr(shared.cmd_opts, "freeze_settings", False)

    def list_upscalers(self, upscalers: Any, log: UndoLog) -> None:
        """Given our module of them. A host that makes its list after the scripts load finds their class by itself."""

    def tilers(self) -> list[tuple[Any, str]]:
        """Each place of the function that runs a spandrel model in tiles. The upscalers import it by name."""
        names = [name for name in list(sys.modules) if name.startswith("modules.") and name.endswith("_model")]
        return [*locate(f"{name}:upscale_with_model" for name in ("modules.upscaler_utils", *names))]

    def attention_tilers(self) -> list[tuple[Any, str]]:
        """The same for SwinIR and ScuNET, whose function takes the picture first."""
        return [*locate(["modules.upscaler_utils:upscale_2"])]

    def extras_upscalers(self) -> list[tuple[Any, str]]:
        """The method through which Extras calls an upscaler, and caches the result by the upscaler's name."""
        classes = [
            script.script_class
            for script in getattr(scripts, "postprocessing_scripts_data", ())
            if PurePath(script.path).name == "postprocessing_upscale.py"
        ]
        return [(cls, name) for cls in classes for name in ("upscale", "_upscale") if name in vars(cls)]

    def prepare_upscaler(self, log: UndoLog) -> None:
        """Take back, for one run, the host's changes to spandrel that a record cannot follow."""

    def upscalers_input(self, image: Image.Image, weight: Tensor) -> Tensor:
        """As the host would give it to a model with that weight."""
        return sys.modules["modules.upscaler_utils"].pil_image_to_torch_bgr(image)[None].to(weight.device, weight.dtype)

    def upscalers_picture(self, result: Tensor) -> Image.Image:
        """With the host's order of colours, and its rounding."""
        return sys.modules["modules.upscaler_utils"].torch_bgr_to_pil_image(result)

    def full_precision_flags(self) -> str:
        """The flags, if any, by which the user keeps the model in fp32."""
        flags = vars(shared.cmd_opts)
        given = {"--no-half": flags.get("no_half"), "--precision full": flags.get("precision") == "full"}
        return " ".join(flag for flag in given if given[flag])

    def needs_half_mode(self) -> bool:
        """Whether it cannot generate without."""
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
        """None if it can be switched under a loaded model, to compare."""
        return "this WebUI chooses its own precision"

    def casting(self) -> Any:
        """The context to call the UNet in after half mode was switched."""
        return contextlib.nullcontext()

    def choose_attention(self, fastest: bool, unets: Sequence[nn.Module] = ()) -> None:
        """Give the UNets the fastest attention, or the host's own choice again."""

    def can_choose_attention(self) -> bool:
        return False

    def attention_is_behind(self) -> bool:
        """Whether the host has chosen anew since `choose_attention`."""
        return False

    def attention(self) -> str | None:
        """The name of the UNet's attention."""
        return None

    def vouch_for_wrappers(self) -> None:
        """Name the host's wrappers that give the same result as the code that they wrap."""

    def unloaders(self) -> list[tuple[Any, str]]:
        """The function, if any, that unloads models until so many bytes are free on a device."""
        return []

    def follow(self, sd_model: Any) -> None:
        """Bring the host's own state in step with the model, as FastNorm has just left it."""
