"""Write seeded checkpoints of the real size, and models to go with them.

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


def layer_by_layer(prefix, model):
    """For a model on the meta device. In float32, SDXL would take 13 GB at once."""
    tensors = {}
    for name, layer in model.named_modules():
        if list(layer.parameters(recurse=False)):
            layer.to_empty(device="cpu").reset_parameters()
            tensors |= weights(f"{prefix}{name}.", layer)
            layer.to("meta")
    return tensors


def text_encoder(prefix="cond_stage_model.transformer.text_model.", width=768, depth=12):
    with torch.device("meta"):
        embeddings = {"token_embedding": nn.Embedding(49408, width), "position_embedding": nn.Embedding(77, width)}
        block = {
            "self_attn": nn.ModuleDict({f"{name}_proj": nn.Linear(width, width) for name in ("q", "k", "v", "out")}),
            "mlp": nn.ModuleDict({"fc1": nn.Linear(width, 4 * width), "fc2": nn.Linear(4 * width, width)}),
            **{f"layer_norm{number}": nn.LayerNorm(width) for number in (1, 2)},
        }
    tensors = layer_by_layer(f"{prefix}embeddings.", nn.ModuleDict(embeddings))
    for index in range(depth):
        tensors |= layer_by_layer(f"{prefix}encoder.layers.{index}.", nn.ModuleDict(block))
    last = nn.LayerNorm(width)
    last.bias.data.normal_(0.1, 0.1)  # the host divides by the mean of the output
    return tensors | weights(f"{prefix}final_layer_norm.", last)


def lora(unet):
    """On every 3x3 convolution and every norm."""
    tensors = {}
    for name, layer in unet.named_modules():
        key = "lora_unet_" + name.replace(".", "_")
        if isinstance(layer, nn.GroupNorm):
            tensors[f"{key}.w_norm"], tensors[f"{key}.b_norm"] = 0.2 * torch.randn(2, layer.num_channels)
        elif isinstance(layer, nn.Conv2d) and layer.kernel_size == (3, 3):
            tensors[f"{key}.lora_down.weight"] = (
                torch.randn(4, layer.in_channels, 3, 3) * (27 * layer.in_channels) ** -0.5
            )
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
        write_ip_adapter(folder / "ControlNet/ip-adapter_sd15.safetensors")
        write_a1111_config(data)


def write_family(data, family):
    """For Forge: "sd21" or "sdxl", with its LoRA."""
    if not (data / f"models/Stable-diffusion/{family}.safetensors").exists():
        unet = {"sd21": write_sd21, "sdxl": write_sdxl}[family](data)
        save(lora(unet), data / f"models/Lora/{family}-lora.safetensors")


def write_sd21(data):
    torch.manual_seed(0)
    sizes = {**workloads._SD15, "num_heads": -1, "num_head_channels": 64, "context_dim": 1024}
    with torch.device("meta"):
        library = models.library("ldm", "diffusionmodules.openaimodel")
        unet = library.UNetModel(
            **workloads._UNET, **workloads._UNET_ATTENTION, **sizes, use_linear_in_transformer=True
        )
    tensors = layer_by_layer(UNET, unet) | vae("first_stage_model.")
    tensors |= text_encoder("cond_stage_model.model.transformer.text_model.", 1024, 23)
    save(tensors, data / "models/Stable-diffusion/sd21.safetensors")
    return unet


def write_sdxl(data):
    """For Forge, which has no sgm. With these edits, ldm's UNet has the same keys."""
    torch.manual_seed(0)
    sizes = {"image_size": 32, "context_dim": [2048] * 10, "use_linear_in_transformer": True, "transformer_depth": 10}
    with torch.device("meta"):
        library = models.library("ldm", "diffusionmodules.openaimodel")
        unet = library.UNetModel(**workloads._UNET, **workloads._UNET_ATTENTION, **workloads._SDXL, **sizes)
        unet.label_emb = nn.Sequential(nn.Sequential(nn.Linear(2816, 1280), nn.SiLU(), nn.Linear(1280, 1280)))
    for layer in list(unet.modules()):
        if hasattr(layer, "transformer_blocks") and layer.in_channels == 640:
            del layer.transformer_blocks[2:]
    large = "conditioner.embedders.1.model.transformer."
    tensors = layer_by_layer(UNET, unet) | vae("first_stage_model.") | text_encoder(f"{large}text_model.", 1280, 32)
    tensors |= weights(f"{large}text_projection.", nn.Linear(1280, 1280, bias=False))
    tensors |= text_encoder("conditioner.embedders.0.transformer.text_model.")
    save(tensors, data / "models/Stable-diffusion/sdxl.safetensors")
    return unet


def write_ip_adapter(file):
    """Its layers follow the UNet's transformers: down, up, then the middle."""
    torch.manual_seed(0)
    widths = [320, 320, 640, 640, 1280, 1280, *[1280] * 3, *[640] * 3, *[320] * 3, 1280]
    layers = {"image_proj.proj": nn.Linear(1024, 4 * 768), "image_proj.norm": nn.LayerNorm(768)}
    for index, width in enumerate(widths):
        layers |= {f"ip_adapter.{2 * index + 1}.to_{part}_ip": nn.Linear(768, width, bias=False) for part in "kv"}
    save({key: 3 * value for name, layer in layers.items() for key, value in weights(f"{name}.", layer).items()}, file)


def write_motion_module(extension, file):
    """AnimateDiff's first version, which is the one that wraps GroupNorm32."""
    models.library("ldm", "attention")
    code = runpy.run_path(str(extension / "motion_module.py"))
    torch.manual_seed(0)
    save(weights("", code["MotionWrapper"]("", "", code["MotionModuleType"].AnimateDiffV1)), file)
