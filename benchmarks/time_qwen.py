"""Race a decode by Qwen-Image's VAE, with seeded weights, against diffusers' own code or ComfyUI's.

For ComfyUI's, run it with ComfyUI's Python, in ComfyUI's folder.
"""

import argparse
import copy
import functools
import importlib
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import lib_patch
from lib_patch.measure import machine
from lib_patch.measure.timing import race
from support import counting_gpu
from support.counting_gpu import traffic


def build(library):
    if library == "diffusers":
        return importlib.import_module("diffusers").AutoencoderKLQwenImage()
    sys.path.insert(0, ".")
    flags = importlib.import_module("comfy.cli_args").args
    flags.cpu = flags.use_pytorch_cross_attention = True  # the attention that it takes on a card
    vae = importlib.import_module("comfy.ldm.wan.vae").WanVAE(96, 16, temperal_downsample=[False, True, True])
    for name, parameter in vae.named_parameters():
        parameter.normal_("gamma" in name, 0.1 if parameter.squeeze().dim() == 1 else parameter[0].numel() ** -0.5)
    return vae


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=("diffusers", "comfyui"))
    parser.add_argument("--side", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--count", action="store_true", help="count fp16's bytes on the counting GPU instead")
    arguments = parser.parse_args()
    stock, z = build(arguments.library).eval(), torch.randn(1, 16, 1, arguments.side // 8, arguments.side // 8)
    if card := arguments.count and counting_gpu.install():
        stock, z = torch.nn.Module.half(stock).to_empty(device="cuda"), torch.empty_like(z, device="cuda").half()
    lib_patch.apply(ours := copy.deepcopy(stock))
    calls = {name: functools.partial(vae.decode, z) for name, vae in (("stock", stock), ("FastNorm", ours))}
    if card:
        found = {name: traffic.count(call, card.launches)["bytes"] / 1e9 for name, call in calls.items()}
    else:
        print(machine.describe(z.device))
        found = race(calls, arguments.rounds, z.device)
    print("GB" if card else "Seconds", found, f"{found['stock'] / found['FastNorm']:.2f}x")


if __name__ == "__main__":
    main()
