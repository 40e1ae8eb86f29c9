"""Types for the objects that a WebUI hands to FastNorm. Each lists only the members that FastNorm uses."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from PIL import Image
from torch import Tensor, nn


class Request(Protocol):
    """A request for pictures: the WebUI's `StableDiffusionProcessing`, which its own code calls `p`."""

    override_settings: dict[str, Any]
    override_settings_restore_afterwards: bool
    extra_generation_params: dict[str, object]
    """The entries that extensions add to the infotext, the text of settings that is saved with a picture."""
    script_args: Sequence[object]
    hr_upscaler: str
    """Only a txt2img request has this, the name of the upscaler for hires fix."""

    # FastNorm adds the attributes below as it needs them, and the host's copies of a request carry them along.
    fastnorm_overrides: dict[str, Any]
    fastnorm_axes: dict[str, list[str]]
    fastnorm_untiled_label: bool | None
    fastnorm_by_script: list[Any]
    fastnorm_before_batches: list[Any]


class Batch(Protocol):
    """The decoded pictures of one batch, which a script may still change."""

    images: list[Tensor]


class Postprocessed(Protocol):
    """A picture on its way through Extras."""

    info: dict[str, object]


class ImageModel(Protocol):
    """A loaded upscaling model: spandrel's descriptor of one, or in some hosts the module itself."""

    def __call__(self, pictures: Tensor, /) -> Tensor: ...


class Scaler(Protocol):
    """The WebUI's `Upscaler`, which serves a family of upscalers such as ESRGAN."""

    def upscale(self, image: Image.Image, scale: float, /, *args: object) -> Image.Image: ...


class ListedUpscaler(Protocol):
    """The WebUI's `UpscalerData`, which is one entry of its list of upscalers."""

    name: str
    scaler: Any


class ForgeVae(Protocol):
    """The wrapper in which Forge and its forks keep a VAE."""

    first_stage_model: nn.Module
    device: torch.device
    patcher: object
