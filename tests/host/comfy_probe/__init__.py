"""Custom nodes for the tests. They prepare models as ComfyUI may, and treat them as other people's nodes do."""

import copy
import functools
import math
import os
import sys

import torch
from comfy import model_management, model_sampling, sd, supported_models, utils
from comfy.ldm.models.autoencoder import AutoencoderKL
from comfy.ldm.modules.attention import optimized_attention
from comfy_api.torch_helpers import set_torch_compile_wrapper
from comfy_extras.nodes_upscale_model import ImageUpscaleWithModel

from . import pager

NODE_CLASS_MAPPINGS = {}


def node(output, **inputs):
    """Make a function a node that runs each time, as does all that follows it."""

    def enter(function):
        NODE_CLASS_MAPPINGS[function.__name__] = type(
            function.__name__,
            (),
            {
                **{"CATEGORY": "testing", "FUNCTION": "run", "RETURN_TYPES": (output,)},
                "INPUT_TYPES": staticmethod(lambda: {"required": {name: (kind,) for name, kind in inputs.items()}}),
                "IS_CHANGED": classmethod(lambda _, **__: float("nan")),
                "run": lambda _, **given: (function(**given),),
            },
        )

    return enter


def _leave(megabytes):
    if simulated_gpu := sys.modules.get("support.simulated_gpu"):
        simulated_gpu.card.cap.value = simulated_gpu.card.used.value + int((megabytes or 8000) * 1e6)


@node("VAE", vae="VAE", weights="STRING", megabytes="FLOAT")
def serve_vae(vae, weights, megabytes):
    """Leave only so much of the simulated GPU free."""
    _leave(0)
    model_management.unload_all_models()
    if weights:
        model_management.load_models_gpu([vae.patcher], force_full_load=True)
    for layer in vae.first_stage_model.modules() if weights else ():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Conv3d):
            layer.comfy_cast_weights = True
            layer.weight_function = [functools.partial(torch.mul, other=1.1)] * (weights == "patched")
            place = {"offloaded": "cpu", "FP8": torch.float8_e4m3fn}.get(weights, layer.weight.device)
            layer.weight.data = layer.weight.data.to(place)
    _leave(megabytes)
    return vae


@node("VAE", vae="VAE", how="STRING")
def change_vae(vae, how):
    assert type(vae) is sd.VAE
    assert type(vae.first_stage_model) is AutoencoderKL
    assert isinstance(vae.first_stage_model.decode(torch.zeros(1, 4, 1, 1)), torch.Tensor)
    if how == "output":
        vae = copy.copy(vae)
        vae.process_output = lambda x: x.mul_(-0.5).add_(0.5).clamp_(0, 1)
        return vae
    vae = copy.deepcopy(vae)
    model = vae.first_stage_model
    if how == "circular":
        for layer in model.modules():
            layer.padding_mode = "circular"
    elif how == "assigned":
        model.decoder = torch.nn.Sequential(model.decoder, torch.nn.Tanh())
    elif how == "compiled":
        model.decoder = torch.compile(model.decoder, backend="eager")
    return vae


@node("IMAGE", picture="IMAGE", frames="INT", channels="INT")
def reshape(picture, frames, channels):
    batch = torch.cat([picture.roll(3 * i, 2) for i in range(frames + 1)])[:frames]
    return torch.cat([batch, batch], -1)[..., :channels].contiguous()


@node("IMAGE", image="IMAGE")
def describe(image):
    print("Got", image.dtype, list(image.shape), flush=True)
    return image if len(image) else torch.rand(1, 8, 8, 3)


@node("IMAGE", upscale_model="UPSCALE_MODEL", image="IMAGE")
def upscale_whole(upscale_model, image):
    return upscale_model(image.movedim(-1, 1).float().clone()).movedim(1, -1)


@node("IMAGE", upscale_model="UPSCALE_MODEL", image="IMAGE")
def upscale_by_import(upscale_model, image):
    """As Ultimate SD Upscale calls the stock node."""
    return ImageUpscaleWithModel().upscale(upscale_model, image)[0]


@node("CONDITIONING", model="MODEL", seed="INT")
def prompt(model, seed):
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(seed))
    return [[draw(1, 7, model.model.model_config.unet_config["context_dim"]), {"pooled_output": draw(1, 1280)}]]


@node("MODEL", model="MODEL", how="STRING")
def change_model(model, how):
    model = model.clone()
    model_management.vram_state = model_management.VRAMState["NO_VRAM" if how == "offloaded" else "NORMAL_VRAM"]
    if (how == "offloaded") != model.model.model_lowvram:
        model_management.unload_all_models()
    pager.room = 20 if how == "few pages" else 10**6
    pager.evict()
    pace = sys.modules["lib_patch.patching.replay.pace"]
    pace.WAITS_BELOW = pace.PAYS_BELOW = math.inf  # the simulated GPU never waits for the processor
    sys.modules["lib_patch.comfy.model"].LEAST_WORK = 8 * 64 * 64 if how == "short" else 0
    _leave(600 if how == "little room" else 0)
    if how == "attention patch":  # as IP-Adapter's
        for block in ("input", 3), ("middle", 0), ("output", 0):
            model.set_model_attn2_replace(_second_prompt, *block)
    elif how == "attention override":
        model.model_options["transformer_options"]["optimized_attention_override"] = _sharper
    elif how == "compiled":
        set_torch_compile_wrapper(model, backend="eager")
    elif how == "reloaded":  # in the middle of the sampling
        other = model.clone()
        model.set_model_sampler_post_cfg_function(lambda x: model_management.load_models_gpu([other]) or x["denoised"])
    elif how == "noise":
        model.set_model_input_block_patch(_noisy)
    return model


def _second_prompt(q, k, v, options):
    return sum(optimized_attention(q, each, v, options["n_heads"]) for each in (k, 3 * k.flip(1)))


def _sharper(function, q, k, v, *args, **kwargs):
    return function(3 * q, k, 2 * v, *args, **kwargs)


def _noisy(h, _):
    """Its noise follows the strides, and `view` needs stock's."""
    torch.manual_seed(0)
    return (h + torch.randn_like(h) / 2).view(len(h), -1).view(h.shape)


@node("LATENT", samples="LATENT", model="MODEL")
def assert_stock(samples, model):
    """After a sampling, nothing of FastNorm's may be left on the modules."""
    for module in model.model.modules():
        assert not type(module).__module__.startswith("lib_patch")
        assert not module._forward_pre_hooks
        assert not [name for name in vars(module) if "fastnorm" in name]
        assert all(weight.is_contiguous() for weight in module.parameters(recurse=False))
    assert not pager.pinned()
    assert not sys.modules["lib_patch.runtime.cuda.graphs"].count()
    return samples


def _log_progress(bar, value, *args, update=utils.ProgressBar.update_absolute):
    if simulated_gpu := sys.modules.get("support.simulated_gpu"):
        print("Progress", value, "after convolution", simulated_gpu.card.convolutions.value, flush=True)
    update(bar, value, *args)


def _log_dtype(sampling, sigma, output, x, denoise=model_sampling.EPS.calculate_denoised):
    """Half precision shows in the UNet's result, which has by now been widened."""
    dtype = torch.float16 if torch.equal(output, output.half().float()) else torch.float32
    print("The UNet computes in", dtype, flush=True)
    return denoise(sampling, sigma, output, x)


def _enter_narrow_models():
    for kind in (supported_models.SD15, supported_models.SD20, supported_models.SDXL):
        sizes = {key: value for key, value in kind.unet_config.items() if key != "transformer_depth"}
        members = {"unet_config": sizes | {"model_channels": 64}}
        supported_models.models.append(type(kind.__name__, (kind,), members))


_enter_narrow_models()
utils.ProgressBar.update_absolute, model_sampling.EPS.calculate_denoised = _log_progress, _log_dtype
model_management.debug_memory_summary = str  # the simulated GPU lacks the figures for that
if os.environ.get("PROBE_PAGES"):
    pager.install()
