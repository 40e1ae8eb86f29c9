"""ESRGAN 4x in fp16 on the counting GPU: untiled, and in A1111's tiles."""

import functools
import math

import torch

from lib_patch import runner
from lib_patch.cli.bench import libraries
from lib_patch.runtime import torch_compat

from . import traffic, vae

TILE, OVERLAP = 192, 8


@functools.cache
def _model(blocks):
    with torch.device("meta"):
        return libraries.esrgan()(num_blocks=blocks).eval().half().to_empty(device="cuda")


def count(card, mode, side, blocks=23, with_bytes=True):
    """`mode` is "tiles", "whole", or "small card", with 512 MB free besides the result. One tile stands for all."""
    model, times, free = _model(blocks), 1, 512e6 + 96 * side**2 if mode == "small card" else math.inf
    call = functools.partial(runner.upscale, model, model, to_ram=False)
    if mode == "tiles":
        call, times, side = model, math.ceil((side - OVERLAP) / (TILE - OVERLAP)) ** 2, TILE
    watcher = traffic.Traffic(card.launches) if with_bytes else None
    found = vae.measure(card, call, (1, 3, side, side), free, watcher)
    return found | {"launches": times * found["launches"], "bytes": times * watcher.bytes if watcher else 0}


WITH_BARRIERS = {
    "RealPLKSR": lambda: libraries.from_spandrel("PLKSR", "RealPLKSR").RealPLKSR(),
    "MoSR": lambda: libraries.from_spandrel("MoSR", "mosr_arch").MoSR(),
    "RCAN": lambda: libraries.from_spandrel("RCAN", "rcan_arch").RCAN(n_resgroups=2),
    "RealCUGAN": lambda: libraries.from_spandrel("RealCUGAN", "upcunet_v3").UpCunet2x(),
}


class Downloads(torch_compat.TorchDispatchMode):
    """Lets strips go to RAM, although this card has no values to send."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        is_download = function is torch.ops.aten.copy_.default and args[0].is_cpu and args[1].is_cuda
        return args[0] if is_download else function(*args, **(kwargs or {}))


def count_with_barriers(card, name, wraps, side=2048):
    """The card has 512 MB free, and the result goes to RAM, as it does in the hosts."""
    model = WITH_BARRIERS[name]().eval().half().cuda()
    call = functools.partial(runner.upscale, model, model, wraps=wraps)
    return vae.measure(card, call, (1, 3, side, side), 512e6, Downloads())
