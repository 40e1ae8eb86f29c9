"""Run an operation's kernels, and then a small block that uses them, against float64.

`runtime.cuda.self_check` starts `main` in a subprocess, so that a crash cannot reach the host.
"""

import copy
import json
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import record, runner
from ..ops.geglu import GEGLU
from ..ops.registry import OPERATIONS
from ..patching import edits, replay, walk
from ..patching.rules import resblock, upsample
from ..runtime.cuda import cards, cudnn_attention
from ..runtime.cuda.errors import CudaError
from ..runtime.cuda.self_check import PASSED, REPORT
from ..runtime.notices import one_line
from . import replay_check

NAMES = (*OPERATIONS, runner.CHECK, runner.STREAM_CHECK, replay.CHECK, cudnn_attention.CHECK)
RUNGS = record.Rung(), record.Rung(rows=8), record.Rung(rows=4, parks=True)
_Case = tuple[Any, Any, Callable[[Any, Tensor], Tensor], Callable[[Any, Tensor], Tensor]]
"""A case is a block, its input, stock's forward and our forward."""


def _residual() -> _Case:
    steps = [nn.GroupNorm(4, 32), nn.Conv2d(32, 64, 3, padding=1), nn.GroupNorm(4, 64), nn.Dropout(0.0)]
    layers = nn.ModuleList([*steps, nn.Conv2d(64, 64, 3, padding=1), nn.Conv2d(32, 64, 1)])

    def embedding(x: Tensor) -> Tensor:
        return x[:, :, :2, 0].flatten(1)

    def stock(layers: nn.ModuleList, x: Tensor) -> Tensor:
        h = layers[1](functional.silu(layers[0](x))) + embedding(x)[..., None, None]
        return layers[5](x) + layers[4](functional.silu(layers[2](h)))

    def ours(layers: nn.ModuleList, x: Tensor) -> Tensor:
        return resblock.run(layers[0], x, tuple(layers[:5]), layers[5], lambda _: embedding(x))

    return layers, torch.randn(2, 32, 13, 10), stock, ours


def _upsample() -> _Case:
    layers = nn.ModuleList(nn.Conv2d(16, 16, 3, padding=1, padding_mode=mode) for mode in ("zeros", "circular"))

    def stock(layers: nn.ModuleList, x: Tensor) -> Tensor:
        return layers[1](functional.interpolate(layers[0](functional.interpolate(x, scale_factor=2)), scale_factor=2))

    return (
        layers,
        torch.randn(2, 16, 27, 19),
        stock,
        lambda layers, x: upsample.run(layers[1], upsample.run(layers[0], x)),
    )


def _geglu() -> _Case:
    def stock(linear: nn.Module, x: Tensor) -> Tensor:
        return GEGLU.reference(linear(x))

    return nn.Linear(32, 128), 4 * torch.randn(2, 19, 32), stock, lambda linear, x: GEGLU("auto", (linear(x),))


class _Vae(nn.Module):
    """A small VAE with one block of each kind, and a residual stream that overflows fp16."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.shortcut = nn.Conv2d(4, 32, 3, padding=1), nn.Conv2d(32, 16, 1)
        self.block, self.last = nn.Sequential(*_normed(32, 16), *_normed(16, 16)), nn.Sequential(*_normed(16, 4))
        self.halve, self.enlarge = nn.Conv2d(16, 16, 3, 2), nn.Conv2d(16, 16, 3, padding=1)
        self.norm, self.projections = nn.GroupNorm(4, 16), nn.ModuleList(nn.Conv2d(16, 16, 1) for _ in range(4))
        self.block.get_parameter("5.weight").mul_(2e5)

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        x = self.halve(functional.pad(self.shortcut(x) + self.block(x), (0, 1, 0, 1)))
        normed, (*projections, out) = self.norm(x), self.projections
        q, k, v = (layer(normed).flatten(2).mT for layer in projections)
        x = x + out(((q @ k.mT / 4).softmax(2) @ v).mT.reshape(x.shape))
        return self.last(self.enlarge(functional.interpolate(x, scale_factor=2)))


def _normed(before: int, after: int) -> tuple[nn.Module, ...]:
    return nn.GroupNorm(4, before), nn.SiLU(), nn.Conv2d(before, after, 3, padding=1)


def _vae(rungs: tuple[record.Rung, ...] = RUNGS, streams: bool = False) -> _Case:
    def on_each_rung(model: nn.Module, x: Tensor) -> Tensor:
        options = (record.Options(channels_last=True, wide_attention=r.parks, streams=streams, rung=r) for r in rungs)
        return torch.stack([record.run(lambda: model(x), each) for each in options])

    return _Vae(), torch.randn(1, 4, 36, 520), _Vae.forward, on_each_rung  # wide enough for the upsampler's rewrite


_BLOCKS: dict[str, Any] = {
    "residual": _residual,
    "upsample": _upsample,
    "geglu": _geglu,
    runner.CHECK: _vae,
    runner.WIDE_CHECK: _vae,
}
_BLOCKS[runner.STREAM_CHECK] = lambda: _vae(RUNGS[-1:], streams=True)
"""Each case is listed under the check that its rewrite needs, so that a failure switches both off."""


@torch.no_grad()
def try_on(device: torch.device, name: str) -> None:
    """Raise if the patched block is over twice as far from float64 as the stock one, or the VAE over 1% off."""
    is_half = name == runner.CHECK or (device.type == "cuda" and name in OPERATIONS)
    block, x, stock, ours = _BLOCKS[name]()
    block, x = (each.to(torch.float16 if is_half else torch.float32) for each in (block.eval(), x))
    exact = stock(copy.deepcopy(block).double(), x.double())
    x = x.to(device, memory_format=torch.channels_last if x.dim() == 4 else torch.contiguous_format)
    block.to(device)
    allowed = 0.01 if type(block) is _Vae else 2 * _error(stock(block, x), exact) + 1e-6
    walk.patch(block, edits.Options(channels_last=True, fuse=True))
    if not (error := _error(ours(block, x), exact)) <= allowed:
        raise CudaError(f"the rewritten block is off by {error:.1e}, where {allowed:.1e} is allowed")


def _error(y: Tensor, exact: Tensor) -> float:
    return float((y.cpu() - exact).norm() / exact.norm())


def main(index: int, *names: str) -> None:
    """Run the named checks, or all, on the card with that index. Print the verdict and exit."""
    try:
        for name in names or NAMES:
            compare(torch.device("cuda", index), name)
        verdict = PASSED
    except Exception as error:
        verdict = one_line(error)
    print(f"\n{REPORT}{json.dumps(verdict)}", flush=True)  # JSON is ASCII, whatever the console's code page
    sys.exit(verdict != PASSED)


def compare(device: torch.device, name: str) -> None:
    """Run one check, and raise if it fails."""
    card = cards.nvidia(device)
    torch.backends.cudnn.benchmark = bool(card and not card.has_tensor_cores)  # as the WebUIs do for a GTX 16
    torch.manual_seed(0)
    if name in OPERATIONS:
        OPERATIONS[name].on_cards.load_unchecked(cards.find(device))
        OPERATIONS[name].try_on_card(device)
    if name in _BLOCKS:
        try_on(device, name)
    if name == replay.CHECK and device.type == "cuda":
        replay_check.try_on(device)
    if name == cudnn_attention.CHECK and cudnn_attention.is_possible(device):
        cudnn_attention.try_on(device)
