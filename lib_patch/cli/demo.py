"""Send a photo through Stable Diffusion's VAE, stock and patched, and compare them. A CPU also runs fp16."""

import argparse
import copy
import importlib.util
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..ops.widening import cpu_has_half_operations
from ..patching.edits import Options
from ..patching.walk import apply, patch
from ..runtime.notices import one_line
from .arguments import UsageError, blaming, positive

DEFAULT_MODEL = "stabilityai/sd-vae-ft-mse"
OVERFLOWING_MODEL = "stabilityai/sdxl-vae"
_ROUNDS = 3
_SD_VAE = {
    "block_out_channels": (128, 256, 512, 512),
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "layers_per_block": 2,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="ID_OR_PATH", help=f"a diffusers VAE (default: {DEFAULT_MODEL})")
    parser.add_argument("--overflow", action="store_true", help=f"run {OVERFLOWING_MODEL}, or --model, in fp16")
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
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.float16 if arguments.overflow or device == "cuda" else torch.float32
    stock = _load_vae(arguments.model, OVERFLOWING_MODEL if arguments.overflow else DEFAULT_MODEL)
    vaes = {"Stock": stock.eval().to(device).type(dtype), "FastNorm": copy.deepcopy(stock)}
    if dtype == torch.float32 and cpu_has_half_operations():
        vaes["FastNorm, fp16"] = copy.deepcopy(stock).type(torch.float16)
    if arguments.overflow and device == "cpu":
        print("Stock fp16 would take hours on a CPU. So its products sum in fp32 and round to fp16, as a card's do.")
        patch(stock, Options(on_cpu=True, pack=True))
    report, *_ = [apply(vae) for vae in vaes.values() if vae is not stock]
    print(f"Layers swapped: {report.norms} group norms, {str(dtype).removeprefix('torch.')} on {device}")

    pictures, seconds = _race(vaes, photo)
    file = arguments.out / "comparison.png"
    panels = {"input": photo} | {f"{name}, {seconds[name]:.2f} s": picture for name, picture in pictures.items()}
    with blaming("--out"):
        demo_pictures.side_by_side(panels).save(file)

    before = pictures.pop("Stock")
    print(f"Medians of {_ROUNDS} runs, and the PSNR:\n{'Stock:':<16}{seconds['Stock']:.2f} s")
    for name, after in pictures.items():
        against_stock = "stock overflows" if before.isnan().any() else f"{_psnr(after, before):.1f} dB against stock"
        speed = f"{seconds[name]:.2f} s ({seconds['Stock'] / seconds[name]:.2f}x)"
        print(f"{name + ':':<16}{speed}, {against_stock}, {_psnr(after, photo):.1f} dB against the input")
    print(f"Pictures: {file}")


def _load_vae(source: str | None, default: str) -> Any:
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
        return load(default)
    except Exception as error:
        print(f"{default} cannot be had ({one_line(error)}).")
        print("Using seeded weights instead: the times and the comparison hold, but the pictures will be noise.")
        torch.manual_seed(0)
        return AutoencoderKL(**_SD_VAE)


@torch.no_grad()
def _race(vaes: dict[str, Any], photo: Tensor) -> tuple[dict[str, Tensor], dict[str, float]]:
    """Return each VAE's picture and median time. The VAEs take turns, since a machine's speed drifts."""
    from tqdm import tqdm

    def round_trip(name: str) -> Tensor:
        vae = vaes[name]
        return vae.decode(vae.encode(inputs[name]).latent_dist.mode()).sample.float().cpu()  # .cpu() waits for a GPU

    inputs = {name: photo.to(vae.device, vae.dtype) for name, vae in vaes.items()}
    print("Warming up. The first time, FastNorm compiles its kernels now, which takes about a minute.", flush=True)
    pictures = {name: round_trip(name) for name in vaes}
    seconds: dict[str, list[float]] = {name: [] for name in vaes}
    for name in tqdm([*vaes] * _ROUNDS, desc="Timing", unit=" runs"):
        start = time.perf_counter()
        round_trip(name)
        seconds[name].append(time.perf_counter() - start)
    return pictures, {name: statistics.median(times) for name, times in seconds.items()}


def _psnr(a: Tensor, b: Tensor) -> float:
    """Return the PSNR of two pictures in [-1, 1], before they are rounded to 8 bits."""
    return (10 * torch.log10(4 / (a.clamp(-1, 1) - b.clamp(-1, 1)).square().mean())).item()


def _size(text: str) -> int:
    if positive(text) % 8 or not 16 <= int(text) <= 4096:
        raise argparse.ArgumentTypeError(f"{text} is not a multiple of 8 from 16 to 4096")
    return int(text)
