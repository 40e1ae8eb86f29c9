"""Recognise a model by its class."""

LIBRARIES = ("ldm", "sgm")
UNET, VAE = "modules.diffusionmodules.openaimodel", "modules.diffusionmodules.model"
UTIL, ATTENTION = "modules.diffusionmodules.util", "modules.attention"
FORK_OPERATIONS = ("backend.operations", "ldm_patched.modules.ops")
"""Where Forge and reForge keep their subclasses of torch's layers, which cast the weights and then call torch."""


def is_from_a_library(cls: type) -> bool:
    """Whether it is ldm's or sgm's own class."""
    return cls.__module__.partition(".")[0] in LIBRARIES


_HOMES = (*LIBRARIES, "ldm_patched.ldm")
_MODELS = {
    *((f"{home}.{UNET}", "UNetModel") for home in _HOMES),
    *((f"{home}.{VAE}", name) for home in _HOMES for name in ("Encoder", "Decoder")),
    ("backend.nn.unet", "IntegratedUNet2DConditionModel"),
    *(("backend.nn.vae", name) for name in ("Encoder", "Decoder")),
    ("diffusers.models.unets.unet_2d", "UNet2DModel"),
    ("diffusers.models.unets.unet_2d_condition", "UNet2DConditionModel"),
    *(("diffusers.models.autoencoders.vae", name) for name in ("Encoder", "Decoder")),
}
_UPSCALERS = ("RRDBNet", "SRVGGNetCompact")  # ESRGAN and Real-ESRGAN. Many others call `.view` on their activations.


def suits_either_layout(cls: type) -> bool:
    """Whether models of this class are known to give the same picture channels-last. A subclass may not."""
    home, name = cls.__module__, cls.__name__
    return (home, name) in _MODELS or (home.startswith("spandrel.") and name in _UPSCALERS)
