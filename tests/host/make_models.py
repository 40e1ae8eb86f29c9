"""Write small seeded checkpoints, a VAE and LoRAs into a WebUI data folder.

Run by the WebUI's own Python, in its folder: make_models.py DATA_DIR
"""

import json
import sys
from pathlib import Path

data = Path(sys.argv.pop())
sys.path.insert(0, ".")

import modules.paths  # noqa: E402, F401 - puts ldm and sgm on the path
import open_clip  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from ldm.util import instantiate_from_config  # noqa: E402
from omegaconf import OmegaConf  # noqa: E402
from safetensors.torch import save_file  # noqa: E402

WIDTH = 64
models = data / "models"


def write_text_encoders():
    clip = data / "clip"
    clip.mkdir()
    source = open_clip.tokenizer.SimpleTokenizer()
    names = {"<start_of_text>": "<|startoftext|>", "<end_of_text>": "<|endoftext|>"}
    (clip / "vocab.json").write_text(json.dumps({names.get(k, k): v for k, v in source.encoder.items()}))
    merges = "\n".join(["#version: 0.2", *map(" ".join, source.bpe_ranks)])
    (clip / "merges.txt").write_text(merges + "\n", encoding="utf-8")
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
    transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes)).save_pretrained(clip, safe_serialization=True)

    text = {"context_length": 77, "vocab_size": 49408, "width": WIDTH, "heads": 2, "layers": 2}
    vision = {"image_size": 16, "layers": 1, "width": 64, "patch_size": 16}
    (data / "small-clip.json").write_text(json.dumps({"embed_dim": WIDTH, "text_cfg": text, "vision_cfg": vision}))
    open_clip.add_model_config(data / "small-clip.json")
    return str(clip)


def shrunk(path):
    config = OmegaConf.load(path)
    config.model.params.first_stage_config.params.ddconfig.update(
        ch=32, ch_mult=[1, 1, 1, 2], num_res_blocks=1, attn_type="vanilla"
    )
    return config


def sd1_config(clip, path="configs/v1-inference.yaml"):
    config = shrunk(path)
    params = config.model.params
    params.use_ema = False
    params.unet_config.params.update(
        model_channels=64, channel_mult=[1, 2], attention_resolutions=[1, 2], num_res_blocks=1, context_dim=WIDTH
    )
    params.cond_stage_config.params = {"version": clip}
    return config


def sd2_config(clip):
    config = sd1_config(clip, "repositories/stable-diffusion-stability-ai/configs/stable-diffusion/v2-inference-v.yaml")
    config.model.params.unet_config.params.use_checkpoint = False
    config.model.params.cond_stage_config.params = {
        "arch": "small-clip",
        "version": None,
        "device": "cpu",
        "layer": "penultimate",
    }
    return config


def write_hypernetwork():
    def layers():
        stack = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.Linear(width, width))
        return {f"linear.{key}": 4 * value for key, value in stack.state_dict().items()}

    stored = {"name": "seeded", "layer_structure": [1, 1, 1], "activation_func": "linear", "activate_output": False}
    for width in (WIDTH, 2 * WIDTH):
        stored[width] = layers(), layers()
    (models / "hypernetworks").mkdir()
    torch.save(stored, models / "hypernetworks/seeded.pt", _use_new_zipfile_serialization=False)


def sdxl_config(clip):
    config = shrunk("repositories/generative-models/configs/inference/sd_xl_base.yaml")
    network = config.model.params.network_config.params
    network.update(model_channels=64, channel_mult=[1, 2], attention_resolutions=[2], num_res_blocks=1)
    network.update(transformer_depth=[1, 2], context_dim=2 * WIDTH, adm_in_channels=WIDTH + 6 * 16)
    first, second, *sizes = config.model.params.conditioner_config.params.emb_models
    first.params.update(version=clip, layer_idx=1)
    second.params.update(arch="small-clip", version=None)
    for size in sizes:
        size.params.outdim = 16
    return config


def seeded(config, seed):
    """Fresh ldm models have zeroed output layers and identity norms, which would hide mistakes."""
    torch.manual_seed(seed)
    model = instantiate_from_config(config.model)
    for layer in model.modules():
        if isinstance(layer, torch.nn.GroupNorm):
            torch.nn.init.normal_(layer.weight, 1, 0.2)
            torch.nn.init.normal_(layer.bias, 0, 0.2)
        elif isinstance(layer, torch.nn.LayerNorm):  # the host divides by the mean of the text encoder's output
            torch.nn.init.normal_(layer.bias, 0.1, 0.1)
        elif isinstance(layer, torch.nn.Conv2d | torch.nn.Linear) and not layer.weight.any():
            layer.reset_parameters()
    # A trained VAE's log-variance is very low. It has to be, as the host samples from it with no seed.
    model.first_stage_model.quant_conv.bias.data[4:] = -30
    return model


def save(tensors, folder, name):
    (models / folder).mkdir(parents=True, exist_ok=True)
    save_file({k: v.clone() for k, v in tensors.items()}, models / folder / f"{name}.safetensors")


def write_checkpoint(name, config, model, weights=None):
    save(weights or model.state_dict(), "Stable-diffusion", name)
    OmegaConf.save(config, models / "Stable-diffusion" / f"{name}.yaml")


def write_loras(family, unet):
    norms, convs, linears = {}, {}, {}
    for name, layer in unet.named_modules():
        key = "lora_unet_" + name.replace(".", "_")
        if isinstance(layer, torch.nn.GroupNorm):
            norms[f"{key}.w_norm"], norms[f"{key}.b_norm"] = 0.3 * torch.randn(2, layer.num_channels)
        elif isinstance(layer, torch.nn.Conv2d) and layer.kernel_size == (3, 3):
            convs[f"{key}.lora_down.weight"] = torch.randn(4, layer.in_channels, 3, 3) * layer.weight.std().item()
            convs[f"{key}.lora_up.weight"] = 0.3 * torch.randn(layer.out_channels, 4, 1, 1)
        elif isinstance(layer, torch.nn.Linear) and "transformer_blocks" in name:
            linears[f"{key}.lora_down.weight"] = torch.randn(4, layer.in_features) * layer.weight.std().item()
            linears[f"{key}.lora_up.weight"] = torch.randn(layer.out_features, 4)
    save({k: v.half() for k, v in linears.items()}, "Lora", f"{family}-linear")
    save({k: v.half() for k, v in norms.items()}, "Lora", f"{family}-norm")
    save({k: v.half() for k, v in convs.items()}, "Lora", f"{family}-conv")


torch.manual_seed(0)
clip = write_text_encoders()
for family, config in {"sd1": sd1_config(clip), "sdxl": sdxl_config(clip)}.items():
    model = seeded(config, 1)
    write_checkpoint(family, config, model)
    write_loras(family, model.model.diffusion_model)
    write_checkpoint(f"{family}-other", config, seeded(config, 2))
    if family == "sd1":
        norms = tuple(f"{name}." for name, layer in model.named_modules() if isinstance(layer, torch.nn.GroupNorm))
        weights = {k: v.reshape(1, -1, 1, 1) if k.startswith(norms) else v for k, v in model.state_dict().items()}
        write_checkpoint("sd1-4d-norms", config, model, weights)

config = sd1_config(clip, "configs/v1-inpainting-inference.yaml")
model = seeded(config, 3)
write_checkpoint("sd1-inpainting", config, model)
save(model.first_stage_model.state_dict(), "VAE", "other")

write_checkpoint("sd2", config := sd2_config(clip), model := seeded(config, 4))
write_loras("sd2", model.model.diffusion_model)
write_hypernetwork()
