"""Write a seeded SD 1.5 checkpoint of the real size, and models to go with it.

The Forge family, ControlNet, AnimateDiff and FreeU all rely on SD 1.5's exact widths.
"""

import json
import runpy
import shutil

import torch
from omegaconf import OmegaConf
from safetensors.torch import save_file
from torch import nn

from lib_patch.cli.bench import workloads
from support import models

from . import webui

UNET = "model.diffusion_model."
CLIP = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}


def save(tensors, file):
    file.parent.mkdir(parents=True, exist_ok=True)
    save_file({key: tensor.half().contiguous() for key, tensor in tensors.items()}, file)


def weights(prefix, model):
    return {prefix + key: tensor.half() for key, tensor in models.seeded(model).state_dict().items()}


def vae(prefix):
    library = models.library("ldm", "diffusionmodules.model")
    sizes = {**workloads._VAE, "ch": 128, "num_res_blocks": 2, "z_channels": 4}
    convolutions = {"quant_conv": nn.Conv2d(8, 8, 1), "post_quant_conv": nn.Conv2d(4, 4, 1)}
    model = nn.ModuleDict({"encoder": library.Encoder(**sizes), "decoder": library.Decoder(**sizes), **convolutions})
    tensors = weights(prefix, model)
    tensors[f"{prefix}quant_conv.bias"][4:] = -30  # the host samples from this variance with no seed
    return tensors


def text_encoder():
    layers = {"embeddings.token_embedding": nn.Embedding(49408, 768), "final_layer_norm": nn.LayerNorm(768)}
    layers["embeddings.position_embedding"] = nn.Embedding(77, 768)
    layers["final_layer_norm"].bias.data.normal_(0.1, 0.1)  # the host divides by the mean of the output
    for index in range(12):
        block = {f"self_attn.{name}_proj": nn.Linear(768, 768) for name in ("q", "k", "v", "out")}
        block |= {"mlp.fc1": nn.Linear(768, 3072), "mlp.fc2": nn.Linear(3072, 768)}
        block |= {"layer_norm1": nn.LayerNorm(768), "layer_norm2": nn.LayerNorm(768)}
        layers |= {f"encoder.layers.{index}.{name}": layer for name, layer in block.items()}
    prefix = "cond_stage_model.transformer.text_model."
    return {key: value for name, layer in layers.items() for key, value in weights(f"{prefix}{name}.", layer).items()}


def lora(unet):
    """On every 3x3 convolution and every norm."""
    tensors = {}
    for name, layer in unet.named_modules():
        key = "lora_unet_" + name.replace(".", "_")
        if isinstance(layer, nn.GroupNorm):
            tensors[f"{key}.w_norm"], tensors[f"{key}.b_norm"] = 0.2 * torch.randn(2, layer.num_channels)
        elif isinstance(layer, nn.Conv2d) and layer.kernel_size == (3, 3):
            tensors[f"{key}.lora_down.weight"] = torch.randn(4, layer.in_channels, 3, 3) * layer.weight.std().item()
            tensors[f"{key}.lora_up.weight"] = 0.3 * torch.randn(layer.out_channels, 4, 1, 1)
    return tensors


def control_net(unet):
    """A copy of the UNet's first half, as a real one starts out, but with outputs that are not zero."""
    copied = ("time_embed", "input_blocks", "middle_block")
    tensors = {key: value for key, value in unet.state_dict().items() if key.startswith(copied)}
    hint = [3, 16, 16, 32, 32, 96, 96, 256, 320]
    skips = [320] * 4 + [640] * 3 + [1280] * 5
    layers = {f"input_hint_block.{2 * i}": nn.Conv2d(hint[i], hint[i + 1], 3) for i in range(8)}
    layers |= {f"zero_convs.{i}.0": nn.Conv2d(width, width, 1) for i, width in enumerate(skips)}
    layers["middle_block_out.0"] = nn.Conv2d(1280, 1280, 1)
    for name, layer in layers.items():
        tensors |= {key: 3 * value for key, value in weights(f"{name}.", layer).items()}
    return {f"control_model.{key}": value for key, value in tensors.items()}


def write_a1111_config(data):
    """A1111 would fetch CLIP's tokenizer and sizes. The small models' tokenizer is the same."""
    shutil.copytree(data / "clip", data / "clip-l", ignore=shutil.ignore_patterns("*.safetensors"))
    sizes = json.loads((data / "clip/config.json").read_text()) | CLIP
    (data / "clip-l/config.json").write_text(json.dumps(sizes))
    config = OmegaConf.load(webui.INSTALL / "configs/v1-inference.yaml")
    config.model.params.cond_stage_config.params = {"version": str(data / "clip-l")}
    OmegaConf.save(config, data / "models/Stable-diffusion/sd15.yaml")


def write(data):
    torch.manual_seed(0)
    unet, folder = workloads._sd15(tiny=False)[0], data / "models"
    save(weights(UNET, unet) | vae("first_stage_model.") | text_encoder(), folder / "Stable-diffusion/sd15.safetensors")
    save(vae(""), folder / "VAE/full-size.safetensors")
    save(lora(unet), folder / "Lora/sd15-lora.safetensors")
    save(control_net(unet), folder / "ControlNet/control_sd15_seeded.safetensors")
    if webui.KIND == "a1111":
        write_a1111_config(data)


def write_motion_module(extension, file):
    """AnimateDiff's first version, which is the one that wraps GroupNorm32."""
    models.library("ldm", "attention")
    code = runpy.run_path(str(extension / "motion_module.py"))
    torch.manual_seed(0)
    save(weights("", code["MotionWrapper"]("", "", code["MotionModuleType"].AnimateDiffV1)), file)
