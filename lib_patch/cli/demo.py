"""Send a photo through Stable Diffusion's VAE, stock and patched, and compare the two."""

import argparse
import copy
import importlib.util
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..notices import one_line
from ..patching.model import apply
from .arguments import UsageError, blaming, positive

DEFAULT_MODEL = "stabilityai/sd-vae-ft-mse"
_SD_VAE = {
    "block_out_channels": (128, 256, 512, 512),
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "layers_per_block": 2,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="ID_OR_PATH", help=f"a diffusers VAE (default: {DEFAULT_MODEL})")
    parser.add_argument("--image", type=Path, metavar="FILE", help="a picture (default: a NASA portrait)")
    parser.add_argument("--size", type=_size, default=256, metavar="N", help="side of the square crop (default: 256)")
    parser.add_argument("--out", type=Path, default=Path("fastnorm-demo"), metavar="DIR", help="(default: %(default)s)")


def run(arguments: argparse.Namespace) -> None:
    if not all(importlib.util.find_spec(name) for name in ("diffusers", "PIL", "skimage", "tqdm")):
        raise UsageError('its packages are missing. In FastNorm\'s folder, run: pip install ".[demo]"')
    from . import demo_pictures

    with blaming("--image"):
        photo = demo_pictures.load(arguments.image, arguments.size)
    with blaming("--out"):
        arguments.out.mkdir(parents=True, exist_ok=True)
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    stock = _load_vae(arguments.model).eval().to(device).type(dtype)
    patched = copy.deepcopy(stock)
    report = apply(patched)
    print(f"Layers swapped: {report.norms} group norms, {str(dtype).removeprefix('torch.')} on {device}")

    x = photo.to(device, dtype)
    before, stock_seconds = _round_trip(stock, x, "stock")
    after, our_seconds = _round_trip(patched, x, "FastNorm")
    file = arguments.out / "comparison.png"
    panels = {"input": photo, f"stock, {stock_seconds:.2f} s": before, f"FastNorm, {our_seconds:.2f} s": after}
    with blaming("--out"):
        demo_pictures.side_by_side(panels).save(file)

    print(f"Stock:    {stock_seconds:.2f} s")
    print(f"FastNorm: {our_seconds:.2f} s ({stock_seconds / our_seconds:.2f}x)")
    print(f"PSNR:     {_psnr(after, before):.1f} dB against stock, {_psnr(after, photo):.1f} dB against the input")
    print(f"Pictures: {file}")


def _load_vae(source: str | None) -> Any:
    from diffusers import AutoencoderKL

    def load(name: str) -> Any:
        if Path(name).is_file():
            return AutoencoderKL.from_single_file(name)
        subfolder = "vae" if Path(name, "vae").is_dir() else None
        return AutoencoderKL.from_pretrained(name, subfolder=subfolder, low_cpu_mem_usage=False)

    if source is not None:
        with blaming("--model"):
            return load(source)
    try:
        return load(DEFAULT_MODEL)
    except Exception as error:
        print(f"{DEFAULT_MODEL} cannot be had ({one_line(error)}).")
        print("Using seeded weights instead: the times and the comparison hold, but the pictures will be noise.")
        torch.manual_seed(0)
        return AutoencoderKL(**_SD_VAE)


@torch.no_grad()
def _round_trip(vae: Any, x: Tensor, label: str) -> tuple[Tensor, float]:
    from tqdm import tqdm

    def encode_and_decode(image: Tensor) -> Tensor:
        return vae.decode(vae.encode(image).latent_dist.mode()).sample.float().cpu()  # .cpu() waits for a GPU

    convolutions = [layer for layer in vae.modules() if isinstance(layer, nn.Conv2d)]
    with tqdm(total=len(convolutions), desc=f"{label:<8}", unit=" layers") as bar:
        encode_and_decode(x[..., :32, :32])  # keeps compiling and first-call costs off the clock
        for convolution in convolutions:
            convolution.register_forward_hook(lambda *_: bar.update() and None)  # a result would replace the output
        start = time.perf_counter()
        return encode_and_decode(x), time.perf_counter() - start


def _psnr(a: Tensor, b: Tensor) -> float:
    """Of pictures in [-1, 1], before they are rounded to 8 bits."""
    return (10 * torch.log10(4 / (a.clamp(-1, 1) - b.clamp(-1, 1)).square().mean())).item()


def _size(text: str) -> int:
    if positive(text) % 8 or not 16 <= int(text) <= 4096:
        raise argparse.ArgumentTypeError(f"{text} is not a multiple of 8 from 16 to 4096")
    return int(text)
