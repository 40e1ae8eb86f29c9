"""ESRGAN 4x in fp16 on the hollow card: untiled, and in A1111's tiles."""

import functools
import math

import torch

from lib_patch import runner
from lib_patch.cli.bench import libraries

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
