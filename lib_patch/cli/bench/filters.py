"""Race upfirdn2d, the Lanczos upscaler and local response norm against what they replace."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ... import ops
from ...measure.timing import as_graph, race
from .table import Table

CASES = {"up 2": (2, 1, (2, 1)), "blur": (1, 1, (1, 1)), "down 2": (1, 2, (1, 1))}  # up, down, pad
SHAPES = [(1, 128, 128, 128), (1, 128, 256, 256), (1, 3, 512, 512)]
_LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}
_RIVALS = ("zero-stuffing", "depthwise", "copy")


def upfirdn2d(device: torch.device, dtype: torch.dtype, rounds: int, *, tiny: bool) -> dict[str, Any]:
    taps = torch.tensor([1.0, 3, 3, 1], device=device, dtype=dtype) / 8
    kernel = torch.outer(taps, taps)
    table = Table("upfirdn2d with the [1, 3, 3, 1] kernel", 26, ["case", "fastnorm ms", "GB/s", *_RIVALS])
    results = []
    for shape in [(1, 3, 8, 8)] if tiny else SHAPES:
        for case, options in CASES.items():
            for layout, memory_format in _LAYOUTS.items():
                x = torch.randn(shape, device=device).to(dtype, memory_format=memory_format)
                result = {"shape": shape, "case": case, "layout": layout, **_race_upfirdn2d(x, kernel, options, rounds)}
                results.append(result)
                costs = f"{result['seconds']['fastnorm'] * 1e3:.3f}", f"{result['bytes_per_second'] / 1e9:.1f}"
                table.row(f"{shape[1]} x {shape[2]}^2 {case} {layout}", *costs, *_ratios(result["speedup"]))
    means = {name: statistics.geometric_mean(result["speedup"][name] for result in results) for name in _RIVALS}
    table.row("geometric mean", "", "", *_ratios(means))
    return {"results": results, "geometric_mean_speedup": means}


def _race_upfirdn2d(
    x: Tensor, kernel: Tensor, options: tuple[int, int, tuple[int, int]], rounds: int
) -> dict[str, Any]:
    weights = kernel.expand(x.shape[1], 1, 4, 4).contiguous()
    contenders: dict[str, Callable[[], Any]] = {
        "fastnorm": functools.partial(ops.upfirdn2d, x, kernel, *options, backend=x.device.type),
        "zero-stuffing": functools.partial(ops.upfirdn2d, x, kernel, *options, backend="naive"),
        "depthwise": functools.partial(_depthwise, x, weights, *options),
    }
    y = contenders["fastnorm"]()
    errors = {name: (contender() - y).abs().max().item() for name, contender in contenders.items()}
    source, target = (x.new_ones((x.numel() + y.numel()) // 2) for _ in range(2))  # as many bytes as we move
    contenders["copy"] = functools.partial(target.copy_, source)
    timed = {name: as_graph(call) for name, call in contenders.items()} if x.is_cuda else contenders
    result = _summary(race(timed, rounds, x.device), errors)
    return result | {"bytes_per_second": (x.nbytes + y.nbytes) / result["seconds"]["fastnorm"]}


def _depthwise(x: Tensor, weights: Tensor, up: int, down: int, pad: tuple[int, int]) -> Tensor:
    """Compute upfirdn2d in torch's best way: one call, with no stuffed zeros.

    The filter is symmetric, so it needs no flip.
    """
    if up > 1:
        return functional.conv_transpose2d(x, weights, stride=up, padding=3 - pad[0], groups=len(weights))
    return functional.conv2d(x, weights, stride=down, padding=pad[0], groups=len(weights))


def lanczos(device: torch.device, dtype: torch.dtype, rounds: int, *, tiny: bool) -> dict[str, Any]:
    """Race a resize from a Pillow picture to a Pillow picture, as the upscaler runs it."""
    from PIL import Image

    from ...ops.resample import pictures

    side = 16 if tiny else 1024
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8))
    contenders: dict[str, Callable[[], Any]] = {
        "fastnorm": functools.partial(pictures.resize, image, (4 * side, 4 * side), "lanczos3", device),
        "Pillow": functools.partial(image.resize, (4 * side, 4 * side), Image.Resampling.LANCZOS),
    }
    ours, theirs = (np.asarray(contender(), np.int16) for contender in contenders.values())
    result = _summary(race(contenders, rounds, device), {"Pillow": int(abs(ours - theirs).max())})
    _print_duel(f"4x Lanczos of a {side}-pixel RGB picture", "Pillow", {"": result})
    return result


def local_response_norm(device: torch.device, dtype: torch.dtype, rounds: int, *, tiny: bool) -> dict[str, Any]:
    """Race AlexNet's first norm, and a tensor ten times as large."""
    results = {}
    for shape in [(1, 8, 5, 5)] if tiny else [(8, 96, 55, 55), (8, 96, 55, 550)]:
        x = 30 * torch.randn(shape, device=device, dtype=dtype)
        contenders: dict[str, Callable[[], Any]] = {
            "fastnorm": functools.partial(ops.local_response_norm, x, 5),
            "torch": functools.partial(functional.local_response_norm, x, 5),
        }
        error = (contenders["fastnorm"]() - contenders["torch"]()).abs().max().item()
        results[",".join(map(str, shape))] = _summary(race(contenders, rounds, device), {"torch": error})
    _print_duel("Local response norm, size 5", "torch", results)
    return results


def _summary(seconds: dict[str, float], differences: dict[str, Any]) -> dict[str, Any]:
    speedup = {name: time / seconds["fastnorm"] for name, time in seconds.items() if name != "fastnorm"}
    return {"seconds": seconds, "speedup": speedup, "max_difference": differences}


def _print_duel(title: str, rival: str, results: dict[str, Any]) -> None:
    table = Table(title, 16, ["", "fastnorm ms", rival])
    for label, result in results.items():
        table.row(label, f"{result['seconds']['fastnorm'] * 1e3:.2f}", f"{result['speedup'][rival]:.2f}x")


def _ratios(speedups: dict[str, float]) -> list[str]:
    return [f"{speedups[name]:.2f}x" for name in _RIVALS]


SUITES = {"upfirdn2d": upfirdn2d, "lanczos": lanczos, "local_response_norm": local_response_norm}
