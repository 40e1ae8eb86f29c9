"""A second extension, through which the host tests look inside the WebUI and press Reload UI."""

import collections
import ctypes
import dataclasses
import gc
import os
import platform
import random
import sys
import time
from unittest import mock

import numpy as np
import psutil
import torch
from modules import devices, images, infotext_utils, modelloader, paths, script_callbacks, scripts, sd_models, shared
from PIL import Image

IS_FORK = "modules_forge" in sys.modules
if not IS_FORK:
    import open_clip
    from modules import sd_models_config

    open_clip.add_model_config(os.path.join(paths.data_path, "small-clip.json"))


def same_config_for_siblings(info):
    """The host reuses a model for new weights only if the config's path is the same, as for real checkpoints."""
    return info and os.path.splitext(info.filename)[0].removesuffix("-other") + ".yaml"


if not IS_FORK:
    sd_models_config.find_checkpoint_config_near_filename = same_config_for_siblings


def loaded_layers():
    model = sd_models.model_data.sd_model
    if not IS_FORK:
        return [*model.model.modules(), *model.first_stage_model.modules()]
    objects = getattr(model, "forge_objects", None)
    return [*objects.unet.model.modules(), *objects.vae.first_stage_model.modules()] if objects else []


def ours(module):
    return sys.modules[f"lib_patch.{module}"]


def hooks(layer):
    return max(len(value) for name, value in vars(layer).items() if name.endswith("_hooks"))


def is_ours(layer):
    return hasattr(type(layer), "_fastnorm_stock") or any("fastnorm" in name for name in vars(layer))


def inspect():
    everything = loaded_layers()
    layers = [layer for layer in everything if isinstance(layer, torch.nn.GroupNorm | torch.nn.Conv2d)]
    blocks = getattr(sys.modules.get("lib_patch.patching.rules"), "BLOCKS", ())  # none while the extension is disabled
    return {
        "model": id(sd_models.model_data.sd_model),
        "norms": sum(isinstance(layer, torch.nn.GroupNorm) for layer in layers),
        "most_hooks": max(map(hooks, layers), default=0),
        "hooks": sum(map(hooks, everything)),
        "attentions": list({m.forward.__name__ for m in everything if type(m).__name__ == "CrossAttention"}),
        "ours": sum(map(is_ours, everything)),
        "channels_last": sum(not layer.weight.is_contiguous() for layer in layers),
        "rules": collections.Counter(
            name for m in everything for name in getattr(vars(m).get("_fastnorm_state"), "rules", ())
        ),
        "fused_blocks": sum(rule.is_on(layer) for layer in everything for rule in blocks),
    }


counts = collections.Counter()


def take_counts():
    """Since the last call: norms on FastNorm's operation, those with a SiLU, and what the simulated GPU has counted."""
    operation = ours("ops.registry").OPERATIONS["group_norm"]
    if "run" not in vars(operation):

        def run(backend, tensors, options, stock=operation.run):
            counts.update(norms=1, with_silu=options[2])
            return stock(backend, tensors, options)

        operation.run = run
    found = {name: counts.pop(name, 0) for name in ("norms", "with_silu")}
    for name in ("convolutions", "group_norms") if "support.simulated_gpu" in sys.modules else ():
        counter = getattr(sys.modules["support.simulated_gpu"].card, name)
        found[f"torchs_{name}"], counter.value = counter.value, 0
    return found


def leave_free(megabytes: float):
    """Set the simulated GPU's cap. A failed picture's tensors go first, or they would later come free on top of it."""
    gc.collect()
    card = sys.modules["support.simulated_gpu"].card
    card.cap.value = card.used.value + int(megabytes * 2**20)


_starving = []


def starve_vae(megabytes: float):
    """Leave the encoder and the decoder only so much of the simulated GPU, or with 0 all of it."""
    model, card = sd_models.model_data.sd_model, sys.modules["support.simulated_gpu"].card
    vae, cap = model.forge_objects.vae.first_stage_model if IS_FORK else model.first_stage_model, card.cap.value
    while _starving:
        _starving.pop().remove()
    for part in (vae.encoder, vae.decoder) if megabytes else ():
        _starving.append(part.register_forward_pre_hook(lambda *_: leave_free(megabytes)))
        _starving.append(part.register_forward_hook(lambda *_: setattr(card.cap, "value", cap), always_call=True))


def starve_forge(megabytes: float):
    """Forge finds only so much free when it is about to decode, or with 0 what there is."""
    vae, manager = sd_models.model_data.sd_model.forge_objects.vae, sys.modules["backend.memory_management"]
    card = sys.modules["support.simulated_gpu"].card

    def decode(latent):
        cap = card.cap.value
        leave_free(megabytes)
        with mock.patch.dict(vars(manager), current_inference_memory=0, EXTRA_RESERVED_VRAM=0):  # the second is Neo's
            picture = type(vae).decode(vae, latent)
        card.cap.value = cap
        return picture

    vars(vae).update(decode=decode) if megabytes else vars(vae).pop("decode")


def slow_decode(seconds: float):
    """Wait so long in each step of a recorded run."""
    execution = ours("record.plan.execution").Execution
    own = getattr(execution._make, "own", execution._make)
    execution._make = lambda *arguments: time.sleep(seconds) or own(*arguments)
    execution._make.own = own


def other_attention(is_on: bool):
    """As an extension for self-attention guidance does: float32 scores times half values, which only casting allows."""
    layer = sd_models.model_data.sd_model.model.diffusion_model.middle_block[1].transformer_blocks[0].attn1

    def forward(x, context=None):
        q, k, v = (f(x).unflatten(2, (layer.heads, -1)).transpose(1, 2) for f in (layer.to_q, layer.to_k, layer.to_v))
        scores = (q @ k.mT).float() * layer.scale
        return layer.to_out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))

    vars(layer).update(forward=forward) if is_on else vars(layer).pop("forward")


def build_block():
    """Build from sgm's blocks with no callback, as ControlNet does."""
    block = sys.modules["sgm.modules.diffusionmodules.openaimodel"].ResBlock(32, 8, 0.0)
    return sum(isinstance(layer, sys.modules["lib_patch"].CLGroupNorm) for layer in block.modules())


def break_patching(broken: bool):
    def fail(module):
        raise MemoryError("planted fault")

    rule = ours("patching.rules.vae").DECODER  # so the UNet is done already
    vars(rule).update(make=fail) if broken else vars(rule).pop("make")


def run_stylegan2():
    from spandrel.architectures.GFPGAN.arch.stylegan2_arch import StyleGAN2Generator

    try:
        return list(StyleGAN2Generator(16, num_style_feat=8, narrow=1 / 32)([torch.randn(1, 8)])[0].shape)
    except AttributeError as error:
        return str(error)


def esrgan_is_patched():
    model = modelloader.load_spandrel_model(os.path.join(paths.models_path, "ESRGAN/esrgan.pth"), device=None).model
    return any(map(is_ours, model.modules()))


def upscale_once(name: str, file: str):
    """Replace the picture in the file by the model's own result, which Extras would fit to a multiple of 8."""
    (upscaler,) = (each for each in shared.sd_upscalers if each.name == name)
    shared.state.begin("probe")
    np.save(file, upscaler.scaler.do_upscale(Image.fromarray(np.load(file)), upscaler.data_path))
    shared.state.end()


last_resized = []


def resize_image(*args, stock=images.resize_image, **kwargs):
    """Keep what hires fix gets from its upscaler."""
    last_resized[:] = [stock(*args, **kwargs)]
    return last_resized[0]


images.resize_image = resize_image


def memory():
    gc.collect()
    if platform.libc_ver()[0] == "glibc":  # it keeps freed memory, by an amount that wanders over hundreds of MB
        ctypes.CDLL(None).malloc_trim(0)
    packs = ours("ops.convolution.packs")
    return {
        "resident": psutil.Process().memory_info().rss,
        "packs": sum(map(packs.size, packs._packs)),
        "modules": sum(issubclass(type(thing), torch.nn.Module) for thing in gc.get_objects()),
    }


def graphs():
    module, simulated_gpu = ours("runtime.cuda.graphs"), sys.modules.get("support.simulated_gpu")
    gc.collect()
    return {
        "count": module.count(),
        "bytes": module.held(devices.device),
        "card": simulated_gpu and simulated_gpu.card.used.value,
    }


def ask_for_room():
    """As a fork does before it loads a model, and A1111 between the stages of a picture."""
    if not IS_FORK:
        return devices.torch_gc()
    manager = sys.modules.get("backend.memory_management") or sys.modules["ldm_patched.modules.model_management"]
    return bool(manager.free_memory(manager.get_free_memory(devices.device) - 1, devices.device))


def set_storage(choice: str):
    """Forge's "Diffusion in Low Bits"."""
    shared.opts.set("forge_unet_storage_dtype", choice)
    sys.modules["modules_forge.main_entry"].refresh_model_loading_parameters()


def lower_thresholds():
    """The tests' pictures are tiny, and most of their layers would stay stock."""
    if "FULL_SIZE_PICTURES" not in os.environ and "lib_patch" in sys.modules:
        ours("patching.rules.norm").SMALL = ours("patching.rules.geglu").SMALL = ours(
            "patching.rules.layers"
        ).SMALL_CALL = 0


def leave_out_cpu_hooks():
    """As on a card, where a transformer's layers have none. Return a count of the attention modules' calls so far."""
    session = ours("webui.session")
    if "attention" not in counts:
        counts["attention"] = 0
        session._options = lambda *args, stock=session._options: dataclasses.replace(
            stock(*args), on_cpu=False, pack=False
        )
        for library in ("ldm", "sgm"):
            cls = sys.modules[f"{library}.modules.attention"].CrossAttention
            cls.__call__ = lambda *a, **k: counts.update(["attention"]) or torch.nn.Module.__call__(*a, **k)
    return counts["attention"]


def keep_casting(kept: bool):
    """As on a card without half mode. The stock host cannot run fp16 on a CPU."""
    half_mode = ours("webui.hosts.half_mode")
    stock = vars(half_mode).setdefault("stock_needs_casting", half_mode._needs_casting)
    half_mode._needs_casting = (lambda: True) if kept else stock


def probe_sd2():
    """What the host does for an SD2 checkpoint with no yaml, here on a narrower UNet."""
    library = sys.modules["ldm.modules.diffusionmodules.openaimodel"]
    stock, built = library.UNetModel, []

    def narrow(**sizes):
        built.append(stock(**sizes | {"model_channels": 64, "channel_mult": [1], "num_res_blocks": 1}))
        for parameter in built[0].parameters():
            parameter.data.copy_(torch.randn_like(parameter) / 20)
        built[0].load_state_dict = lambda *_, **__: None
        return built[0]

    with mock.patch.object(library, "UNetModel", narrow):
        return sd_models_config.is_using_v_parameterization_for_sd2({})


def paste(infotext: str):
    """The overrides that the paste button would set."""
    parameters = infotext_utils.parse_generation_parameters(infotext)
    script_callbacks.infotext_pasted_callback(infotext, parameters)
    return {key: value for _, key, value in infotext_utils.get_override_settings(parameters) if "fastnorm" in key}


def axes():
    (grid,) = (script.module for script in scripts.scripts_data if script.path.endswith("xyz_grid.py"))
    return [option.label for option in grid.axis_options if not getattr(option, "is_img2img", False)]


def seed():
    """Training takes no seed."""
    random.seed(0)
    torch.manual_seed(0)


def add_routes(demo, app):
    lower_thresholds()
    app.get("/probe/esrgan-is-patched")(esrgan_is_patched)
    app.post("/probe/upscale-once")(upscale_once)
    app.get("/probe/last-resized")(lambda: np.asarray(last_resized[0]).tolist())
    app.get("/probe/counts")(take_counts)
    app.get("/probe/options")(lambda: {key: getattr(shared.opts, key) for key in shared.opts.data_labels})
    app.get("/probe/memory")(memory)
    app.get("/probe/graphs")(graphs)
    app.post("/probe/ask-for-room")(ask_for_room)
    app.get("/probe/stylegan2")(run_stylegan2)
    app.get("/probe/inspect")(inspect)
    app.get("/probe/build-block")(build_block)
    app.post("/probe/leave-free")(leave_free)
    app.post("/probe/other-attention")(other_attention)
    app.post("/probe/starve-vae")(starve_vae)
    app.post("/probe/starve-forge")(starve_forge)
    app.post("/probe/slow-decode")(slow_decode)
    app.post("/probe/storage")(set_storage)
    app.post("/probe/keep-casting")(keep_casting)
    app.post("/probe/leave-out-cpu-hooks")(leave_out_cpu_hooks)
    app.get("/probe/sd2")(probe_sd2)
    app.get("/probe/paste")(paste)
    app.get("/probe/axes")(axes)
    app.post("/probe/seed")(seed)
    app.post("/probe/break-patching")(break_patching)
    app.post("/probe/reload-ui")(lambda: shared.state.request_restart())


script_callbacks.on_app_started(add_routes)
