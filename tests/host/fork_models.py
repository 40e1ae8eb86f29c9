"""A fork's own UNet and VAE, small and seeded, on a card: FastNorm against stock. It starts no WebUI.

Run by a Python that has the fork's packages, in the fork's folder.
"""

import copy
import importlib
import itertools
import json
import sys
from pathlib import Path

import torch

import lib_patch
from lib_patch import runner
from lib_patch.patching import replay

sys.path.insert(0, ".")
sys.path += ["packages_3rdparty", "modules_forge/packages"]
IS_FORGE = Path("backend/operations.py").exists()
UNET = {"in_channels": 4, "out_channels": 4, "model_channels": 32, "num_res_blocks": 1, "channel_mult": (1, 2)}
UNET |= {"num_heads": 2, "use_spatial_transformer": True, "context_dim": 16, "transformer_depth_middle": 1}
VAE = {"ch": 32, "out_ch": 3, "ch_mult": (1, 2), "num_res_blocks": 1, "attn_resolutions": (), "in_channels": 3}
VAE |= {"resolution": 16, "z_channels": 4}
PATCHES = {
    "no patch": {},
    "a patch": {"patches": {"attn2_output_patch": [lambda n, options: n * (options["block_index"] - 3)]}},
    "a replacement": {"patches_replace": {"attn1": {("middle", 0): lambda q, k, v, options: 9 * v}}},
}


def build():
    depths = {"transformer_depth": [1, 2], "transformer_depth_output": [1, 1, 1, 1]}
    if not IS_FORGE:
        unet, vae = (
            importlib.import_module(f"ldm_patched.ldm.modules.diffusionmodules.{name}")
            for name in ("openaimodel", "model")
        )
        models = unet.UNetModel(image_size=8, **UNET, **depths), vae.Encoder(**VAE), vae.Decoder(**VAE)
        return torch.nn.ModuleList(models)
    operations, unet, vae = (importlib.import_module(f"backend.{name}") for name in ("operations", "nn.unet", "nn.vae"))

    def models():
        first = unet.IntegratedUNet2DConditionModel(**UNET, **copy.deepcopy(depths))
        return torch.nn.ModuleList([first, vae.Encoder(**VAE), vae.Decoder(**VAE)])

    weights = models().state_dict()
    with operations.using_forge_operations(device="cpu", dtype=torch.float32):
        built = models()
    built.load_state_dict(weights)
    return built


def stored(models, storage, online_lora):
    models = copy.deepcopy(models).to("cpu" if storage == "offloaded" else "cuda")
    models.to(torch.float8_e4m3fn if storage == "FP8" else torch.float16)
    for layer in (layer for layer in models.modules() if getattr(layer, "weight", None) is not None):
        setattr(layer, "parameters_manual_cast" if IS_FORGE else "ldm_patched_cast_weights", storage != "fp16")
        change = 0.02 * torch.randn(layer.weight.shape, device="cuda", dtype=torch.float16)
        if online_lora and IS_FORGE:
            layer.forge_online_loras = {"weight": [(1.0, ("diff", (change,)), 1.0, None, None)]}
        elif online_lora:
            layer.weight_function = [change.add]
    return models


def run(models, options):
    torch.manual_seed(1)
    x, context, picture = (
        torch.randn(shape).to("cuda", torch.half) for shape in ((2, 4, 24, 24), (2, 5, 16), (1, 3, 8, 8))
    )
    unet, encoder, decoder = models
    steps = torch.tensor([10.0, 500.0], device="cuda")
    return unet(x, steps, context, transformer_options=dict(options)), encoder(picture), decoder(x)


def with_seeded_weights(model):
    for name, parameter in model.named_parameters():
        parameter.normal_(name.endswith("weight") and parameter.dim() == 1, 0.5 / parameter[0].numel() ** 0.5)
    return model.eval()


def try_fluxs_vae():
    """The fork's class, on its own copy of Flux's configuration: 16 latent channels, and no quantising layers."""
    operations, library = (importlib.import_module(f"backend.{name}") for name in ("operations", "nn.vae"))
    config = json.loads(Path("backend/huggingface/black-forest-labs/FLUX.1-dev/vae/config.json").read_text())
    with operations.using_forge_operations(device="cpu", dtype=torch.float32):
        vae = with_seeded_weights(library.IntegratedAutoencoderKL.from_config(config)).to("cuda")
    latent, picture = torch.randn(1, 16, 4, 4, device="cuda"), torch.randn(1, 3, 32, 32, device="cuda")
    expected = vae.decode(latent), vae.encoder(picture)
    for dtype, low_memory, tolerance in ((torch.float16, False, 5e-3), (torch.bfloat16, True, 4e-2)):
        rules = lib_patch.apply(vae.to(dtype), low_memory=low_memory).rules
        assert all(row["taken"] == row["total"] for row in rules), rules
        for y, stock in zip((vae.decode(latent.to(dtype)), vae.encoder(picture.to(dtype))), expected, strict=True):
            assert (y - stock).norm() < tolerance * stock.norm()
        for run in map(runner.last_run, (vae.decoder, vae.encoder)):
            assert (run.why_not, bool(run.strips)) == (None, low_memory)


def try_wans_vae():
    vae = importlib.import_module("backend.nn.wan_vae").WanVAE(32, 16, temporal_downsample=[False, True, True])
    for name, parameter in vae.named_parameters():
        parameter.normal_("gamma" in name, 0.1 if parameter.squeeze().dim() == 1 else parameter[0].numel() ** -0.5)
    for frames in (1, 3):
        x, z = torch.randn(1, 3, 4 * frames - 3, 48, 16, device="cuda"), torch.randn(1, 16, frames, 6, 2, device="cuda")
        expected = vae.to("cuda").encode(x), vae.decode(z)
        for low_memory in (False, True):
            lib_patch.apply(ours := copy.deepcopy(vae).half(), low_memory=low_memory)
            for y, stock in zip((ours.encode(x.half()), ours.decode(z.half())), expected, strict=True):
                assert (y - stock).norm() < 5e-3 * stock.norm()
            for run in map(runner.last_run, (ours.decoder, ours.encoder)):
                assert (run.why_not, bool(run.strips), bool(run.lost)) == (None, low_memory, False)


def try_replay(unet, patch):
    """The whole step is replayed, or under a patch the blocks that it does not reach."""
    x, context = (torch.randn(shape).to("cuda", torch.half) for shape in ((1, 4, 8, 8), (1, 5, 16)))
    results = []
    for setting in (False, True):
        lib_patch.apply(unet, channels_last=True, replay=setting)
        for number in range(replay.PREPARING_CALLS + 1):
            steps = torch.full((1,), 100.0 * number, device="cuda")
            results.append(unet(x, steps, context, transformer_options=dict(PATCHES[patch])))
    print("replayed:", replay.describe(unet))
    assert all(map(torch.equal, results, results[len(results) // 2 :]))
    step = replay.last_step(unet)
    assert step.is_whole if patch == "no patch" else 0 < step.blocks < step.total_blocks


@torch.inference_mode()
def main():
    if Path("backend/nn/wan_vae.py").exists():
        try_wans_vae()
    if IS_FORGE:
        try_fluxs_vae()
    seeded, seen = with_seeded_weights(build()), []
    cases = [*itertools.product(("fp16", "FP8", "offloaded"), (False, True), ["no patch"])]
    for storage, online_lora, patch in [*cases, ("fp16", False, "a patch"), ("fp16", False, "a replacement")]:
        models = stored(seeded, storage, online_lora)
        expected = run(models, PATCHES[patch])
        rules = lib_patch.apply(models, channels_last=True, pack=False).rules
        assert all(row["taken"] == row["total"] for row in rules), rules
        assert {"transformer block", "upsampler", "UNet block", "VAE decoder"} <= {row["rule"] for row in rules}
        errors = [
            (a - b).float().norm() / b.float().norm()
            for a, b in zip(run(models, PATCHES[patch]), expected, strict=True)
        ]
        print(storage, "with online LoRAs" * online_lora, patch, *(f"{error:.1e}" for error in errors))
        assert max(errors) < 5e-3
        seen.append(expected[0])
        if storage != "offloaded" and not online_lora:
            try_replay(models[0], patch)
    assert all((seen[0] - patched).norm() > 0.02 * seen[0].norm() for patched in seen[-2:]), "the patches must show"


main()
