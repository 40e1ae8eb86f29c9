"""The self-check's subprocess: run an operation's kernels, then a small block that uses them, against float64."""

import copy
import json
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..ops.geglu import GEGLU
from ..ops.registry import OPERATIONS
from ..runtime.cuda import cards
from ..runtime.cuda.errors import CudaError
from ..runtime.cuda.self_check import PASSED, REPORT
from ..runtime.notices import one_line
from . import edits, walk
from .rules import resblock, upsample
from .vae import runner, trial

NAMES = (*OPERATIONS, runner.CHECK)
_Forward = Callable[[Any, Tensor], Tensor]


def _residual() -> tuple[nn.Module, Tensor, _Forward, _Forward]:
    steps = [nn.GroupNorm(4, 32), nn.Conv2d(32, 64, 3, padding=1), nn.GroupNorm(4, 64), nn.Dropout(0.0)]
    layers = nn.ModuleList([*steps, nn.Conv2d(64, 64, 3, padding=1), nn.Conv2d(32, 64, 1)])

    def embedding(x: Tensor) -> Tensor:
        return x[:, :, :2, 0].flatten(1)

    def stock(layers: Any, x: Tensor) -> Tensor:
        h = layers[1](functional.silu(layers[0](x))) + embedding(x)[..., None, None]
        return layers[5](x) + layers[4](functional.silu(layers[2](h)))

    def ours(layers: Any, x: Tensor) -> Tensor:
        return resblock.run(layers[0], x, tuple(layers[:5]), layers[5], lambda _: embedding(x))

    return layers, torch.randn(2, 32, 13, 10), stock, ours


def _upsample() -> tuple[nn.Module, Tensor, _Forward, _Forward]:
    layers = nn.ModuleList(nn.Conv2d(16, 16, 3, padding=1, padding_mode=mode) for mode in ("zeros", "circular"))

    def stock(layers: Any, x: Tensor) -> Tensor:
        return layers[1](functional.interpolate(layers[0](functional.interpolate(x, scale_factor=2)), scale_factor=2))

    return (
        layers,
        torch.randn(2, 16, 27, 19),
        stock,
        lambda layers, x: upsample.run(layers[1], upsample.run(layers[0], x)),
    )


def _geglu() -> tuple[nn.Module, Tensor, _Forward, _Forward]:
    def stock(linear: Any, x: Tensor) -> Tensor:
        return GEGLU.reference(linear(x))

    return nn.Linear(32, 128), 4 * torch.randn(2, 19, 32), stock, lambda linear, x: GEGLU("auto", (linear(x),))


_BLOCKS = {"residual": _residual, "upsample": _upsample, "geglu": _geglu}
"""By the operation that the rewrite needs, so that a failure switches it off with that."""


@torch.no_grad()
def try_on(device: torch.device, operation: str) -> None:
    """The patched block may be at most twice as far from float64 as the stock one."""
    if operation not in _BLOCKS:
        return
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    block, x, stock, ours = _BLOCKS[operation]()
    block, x = block.eval().to(dtype), x.to(dtype)
    exact = stock(copy.deepcopy(block).double(), x.double())
    x = x.to(device, memory_format=torch.channels_last if x.dim() == 4 else torch.contiguous_format)
    expected = stock(block.to(device), x)
    walk.patch(block, edits.Options(channels_last=True, fuse=True))
    allowed, error = ((y.cpu() - exact).norm() / exact.norm() for y in (expected, ours(block, x)))
    if not error <= 2 * allowed + 1e-6:
        raise CudaError(f"the rewritten block is off by {error:.1e}, and the stock one by {allowed:.1e}")


def main(index: int, *names: str) -> None:
    """Try what is named, or all."""
    try:
        for name in names or NAMES:
            compare(torch.device("cuda", index), name)
        verdict = PASSED
    except Exception as error:
        verdict = one_line(error)
    print(f"\n{REPORT}{json.dumps(verdict)}", flush=True)  # JSON is ASCII, whatever the console's code page
    sys.exit(verdict != PASSED)


def compare(device: torch.device, name: str) -> None:
    if name in (runner.CHECK, runner.WIDE_CHECK):
        card = cards.nvidia(device)
        torch.backends.cudnn.benchmark = bool(card and not card.has_tensor_cores)  # as the WebUIs do for a GTX 16
        trial.try_on(device, torch.float16 if name == runner.CHECK else torch.float32)
        return
    OPERATIONS[name].on_cards.load_unchecked(cards.find(device))
    torch.manual_seed(0)
    OPERATIONS[name].try_on_card(device)
    try_on(device, name)
