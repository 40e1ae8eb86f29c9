"""A second extension, through which the host tests look inside the WebUI and press Reload UI."""

import gc
import os
import sys

import open_clip
import psutil
import torch
from modules import modelloader, paths, script_callbacks, sd_models, sd_models_config, shared

open_clip.add_model_config(os.path.join(paths.data_path, "small-clip.json"))


def same_config_for_siblings(info):
    """The host reuses a model for new weights only if the config's path is the same, as for real checkpoints."""
    return info and os.path.splitext(info.filename)[0].removesuffix("-other") + ".yaml"


sd_models_config.find_checkpoint_config_near_filename = same_config_for_siblings


def inspect():
    model = sd_models.model_data.sd_model
    layers = [*model.model.modules(), *model.first_stage_model.modules()]
    layers = [layer for layer in layers if isinstance(layer, torch.nn.GroupNorm | torch.nn.Conv2d)]
    return {
        "model": id(model),
        "norms": sum(isinstance(layer, torch.nn.GroupNorm) for layer in layers),
        "most_hooks": max(len(layer._state_dict_hooks) + len(layer._load_state_dict_pre_hooks) for layer in layers),
    }


def build_block():
    """Build from sgm's blocks with no callback, as ControlNet does."""
    block = sys.modules["sgm.modules.diffusionmodules.openaimodel"].ResBlock(32, 8, 0.0)
    return sum(isinstance(layer, sys.modules["lib_patch"].CLGroupNorm) for layer in block.modules())


def break_patching(broken: bool):
    classes = sys.modules["lib_patch.patching.classes"]
    swap = vars(classes).setdefault("working_swap", classes.swap)

    def failing(module, mixin):
        if type(module).__name__ == "ResnetBlock":  # in the VAE, so the UNet is done already
            raise MemoryError("planted fault")
        swap(module, mixin)

    classes.swap = failing if broken else swap


def run_stylegan2():
    from spandrel.architectures.GFPGAN.arch.stylegan2_arch import StyleGAN2Generator

    try:
        return list(StyleGAN2Generator(16, num_style_feat=8, narrow=1 / 32)([torch.randn(1, 8)])[0].shape)
    except AttributeError as error:
        return str(error)


def esrgan_is_patched():
    model = modelloader.load_spandrel_model(os.path.join(paths.models_path, "ESRGAN/seeded.pth"), device=None).model
    return any("forward" in vars(layer) for layer in model.modules())


def memory():
    gc.collect()
    packs = sys.modules["lib_patch.cpu.packs"]
    return {"resident": psutil.Process().memory_info().rss, "packs": sum(map(packs.size, packs._packs))}


def add_routes(demo, app):
    app.get("/probe/esrgan-is-patched")(esrgan_is_patched)
    app.get("/probe/memory")(memory)
    app.get("/probe/stylegan2")(run_stylegan2)
    app.get("/probe/inspect")(inspect)
    app.get("/probe/build-block")(build_block)
    app.post("/probe/break-patching")(break_patching)
    app.post("/probe/reload-ui")(lambda: shared.state.request_restart())


script_callbacks.on_app_started(add_routes)
