"""Write seeded models into a folder of models. Run it with ComfyUI's Python, in ComfyUI's folder."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from spandrel.architectures import ESRGAN, RCAN, SPAN, Compact, SwinIR

sys.path.insert(0, ".")
from comfy.cli_args import args

args.cpu = True
from comfy.cldm.cldm import ControlNet  # noqa: E402
from comfy.clip_model import CLIPTextModel  # noqa: E402
from comfy.ldm.models.autoencoder import AutoencoderKL  # noqa: E402
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel  # noqa: E402
from comfy.ldm.wan.vae import WanVAE  # noqa: E402
from comfy.ops import disable_weight_init  # noqa: E402
from comfy.taesd.taehv import TAEHV  # noqa: E402

SIZES = {"double_z": True, "resolution": 256, "in_channels": 3, "out_ch": 3, "ch": 128, "ch_mult": [1, 2, 4, 4]}
SIZES |= {"num_res_blocks": 2, "attn_resolutions": []}


def seeded(model):
    torch.manual_seed(0)
    weights = model.state_dict()
    for key, value in weights.items():
        if "gamma" in key or "running_var" in key or (value.dim() == 1 and key.endswith("weight")):
            value.normal_(1, 0.1)
        elif value.is_floating_point():
            value.normal_(0, (0.5 / value[0].numel()) ** 0.5 if value.dim() > 1 else 0.05)
    return {key: value.half() if value.is_floating_point() else value for key, value in weights.items()}


def like_sd(channels, **more):
    return seeded(AutoencoderKL(ddconfig=SIZES | {"z_channels": channels, **more}, embed_dim=channels))


vaes = {
    "sd": like_sd(4),
    "flux": {key: value for key, value in like_sd(16).items() if "quant_conv" not in key},
    "flux2": like_sd(32, batch_norm_latent=True),
    "wan": seeded(WanVAE(dim=96, z_dim=16, temperal_downsample=[False, True, True])),
    "tiny-video": {key: 1.5 * value for key, value in seeded(TAEHV(latent_channels=48)).items()},
}
factors = {"norm2": 2**7, "conv2": 2**11}  # as in `support.models.overflowing`
vaes["overflowing"] = {
    key: value * next((n for layer, n in factors.items() if f"mid.block_1.{layer}" in key), 1)
    for key, value in vaes["sd"].items()
}
for name, weights in vaes.items():
    save_file(weights, f"{sys.argv[1]}/vae/{name}.safetensors")

upscalers = {
    "ESRGAN": ESRGAN.ESRGAN(num_blocks=1, num_filters=16),
    "Real-ESRGAN": ESRGAN.ESRGAN(in_nc=12, num_blocks=1, num_filters=16, shuffle_factor=2),
    "Compact": Compact.Compact(num_feat=16, num_conv=8),
    "SwinIR": SwinIR.SwinIR(
        embed_dim=12, depths=[1], num_heads=[2], window_size=8, upscale=4, upsampler="pixelshuffle"
    ),
    "grey": Compact.Compact(num_in_ch=1, num_out_ch=1, num_feat=16, num_conv=2),
    "SPAN": SPAN.SPAN(num_in_ch=3, num_out_ch=3, feature_channels=16, norm=False),
    "RCAN": RCAN.RCAN(n_resgroups=1, n_resblocks=1, n_feats=16, reduction=4),
}
for name, model in upscalers.items():
    weights = {key: value * (2 if "ESRGAN" in name else 1) for key, value in seeded(model).items()}
    save_file(weights, f"{sys.argv[1]}/upscale_models/{name}.safetensors")

NARROW = {"image_size": 32, "in_channels": 4, "model_channels": 64, "num_res_blocks": [1, 1], "channel_mult": [1, 2]}
NARROW |= {"use_spatial_transformer": True, "legacy": False, "num_head_channels": 32, "transformer_depth_middle": 1}
LINEAR = {"use_linear_in_transformer": True}
UNETS = {  # the probe enters these narrow kinds in ComfyUI's list of models
    "sd15": ({"context_dim": 768}, [1, 1]),
    "sd2": ({"context_dim": 1024, **LINEAR}, [1, 1]),
    "sdxl": ({"context_dim": 2048, "adm_in_channels": 2816, "num_classes": "sequential", **LINEAR}, [0, 2]),
}
for name, (sizes, depths) in UNETS.items():
    output_depths = [depth for depth in depths for _ in range(2)]
    unet = UNetModel(
        **NARROW, **sizes, out_channels=4, transformer_depth=[*depths], transformer_depth_output=output_depths
    )
    save_file(weights := seeded(unet), f"{sys.argv[1]}/diffusion_models/{name}.safetensors")
    control = ControlNet(**NARROW, **sizes, hint_channels=3, transformer_depth=[*depths])
    save_file(seeded(control), f"{sys.argv[1]}/controlnet/{name}.safetensors")
    lora = {}
    for key, weight in weights.items():
        if weight.dim() > 1:
            down, up = weight[:4].roll(1, 1), torch.randn(len(weight), 4, *[1] * (weight.dim() - 2)) / 4
            layer = f"diffusion_model.{key.removesuffix('.weight')}"
            lora |= {f"{layer}.lora_down.weight": down, f"{layer}.lora_up.weight": up.half()}
    save_file(lora, f"{sys.argv[1]}/loras/{name}.safetensors")
    if name == "sd15":
        sizes = json.loads(Path("comfy/sd1_clip_config.json").read_text())
        clip = seeded(CLIPTextModel(sizes, torch.float32, "cpu", disable_weight_init))
        parts = {
            "model.diffusion_model": weights,
            "first_stage_model": vaes["sd"],
            "cond_stage_model.transformer": clip,
        }
        whole = {f"{prefix}.{key}": value for prefix, part in parts.items() for key, value in part.items()}
        save_file(whole, f"{sys.argv[1]}/checkpoints/seeded.safetensors")
