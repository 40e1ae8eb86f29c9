"""Write a small seeded diffusers pipeline and a LoRA into an SD.Next data folder.

Run by the WebUI's own Python: make_pipeline.py DATA_DIR
"""

import json
import string
import sys
from pathlib import Path

import diffusers
import torch
import transformers
from safetensors.torch import save_file

WIDTH = 64
data = Path(sys.argv[1])
torch.manual_seed(0)

letters = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
vocabulary = {token: number for number, token in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
(data / "clip").mkdir()
(data / "clip/vocab.json").write_text(json.dumps(vocabulary))
(data / "clip/merges.txt").write_text("#version: 0.2\n")
text_sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}

unet = diffusers.UNet2DConditionModel(
    sample_size=8,
    block_out_channels=(64, 128),
    layers_per_block=1,
    down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    cross_attention_dim=WIDTH,
)
vae = diffusers.AutoencoderKL(
    block_out_channels=(32, 32, 32, 64),
    down_block_types=("DownEncoderBlock2D",) * 4,
    up_block_types=("UpDecoderBlock2D",) * 4,
    sample_size=512,
)
vae.quant_conv.bias.data[4:] = -30
diffusers.StableDiffusionPipeline(
    vae=vae,
    text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**text_sizes)),
    tokenizer=transformers.CLIPTokenizer.from_pretrained(data / "clip", model_max_length=77),
    unet=unet,
    scheduler=diffusers.EulerDiscreteScheduler(steps_offset=1),
    safety_checker=None,
    feature_extractor=None,
    requires_safety_checker=False,
).save_pretrained(data / "models/Diffusers/sd1")

lora = {}
for name, layer in unet.named_modules():
    if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear) and ("resnets" in name or "attentions" in name):
        key, (outputs, *rest) = "lora_unet_" + name.replace(".", "_"), layer.weight.shape
        lora[f"{key}.lora_down.weight"] = torch.randn(4, *rest) * layer.weight.std().item()
        lora[f"{key}.lora_up.weight"] = 0.3 * torch.randn(outputs, 4, *[1] * (len(rest) - 1))
(data / "models/Lora").mkdir()
save_file(lora, data / "models/Lora/sd1-lora.safetensors")
