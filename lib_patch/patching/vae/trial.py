"""The self-check's VAE: one of each stage, with a stream that overflows fp16, whole and in strips."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...runtime.cuda.errors import CudaError
from . import runner
from .arithmetic import Arithmetic
from .stages import Stage

_TOLERANCE = 0.01  # fp16 comes within a fifth of this


def _layers() -> Any:
    def convs(*sizes: tuple[int, ...]) -> list[nn.Module]:
        return [nn.Conv2d(before, after, side, padding=side // 2) for before, after, side in sizes]

    stages: dict[str, Any] = {
        "first": convs((4, 32, 3)),
        "block": [nn.GroupNorm(4, 32), *convs((32, 16, 3)), nn.GroupNorm(4, 16), *convs((16, 16, 3), (32, 16, 1))],
        "halve": [nn.Conv2d(16, 16, 3, 2)],
        "attention": [nn.GroupNorm(4, 16), *convs(*[(16, 16, 1)] * 4)],
        "double_": convs((16, 16, 3)),  # a module has a method by the plain name
        "last": [nn.GroupNorm(4, 16), *convs((16, 4, 3))],
    }
    layers: Any = nn.ModuleDict({kind: nn.ModuleList(parts) for kind, parts in stages.items()})
    layers.block[3].weight.mul_(2e5)
    return layers.half()


def _exactly(layers: Any, x: Tensor) -> Tensor:
    x, (norm1, conv1, norm2, conv2, shortcut) = layers.first[0](x), layers.block
    x = shortcut(x) + conv2(functional.silu(norm2(conv1(functional.silu(norm1(x))))))
    x = layers.halve[0](functional.pad(x, (0, 1, 0, 1)))
    q, k, v = (layer(layers.attention[0](x)).flatten(2) for layer in layers.attention[1:4])
    x = x + layers.attention[4]((v @ (q.mT @ k / 4).softmax(2).mT).view_as(x))
    x = layers.double_[0](functional.interpolate(x, scale_factor=2))
    return layers.last[1](functional.silu(layers.last[0](x)))


@torch.no_grad()
def try_on(device: torch.device) -> None:
    torch.manual_seed(0)
    layers, x = _layers(), torch.randn(1, 4, 70, 132).half()  # wide enough for the upsampler's rewrite, in strips too
    exact = _exactly(copy.deepcopy(layers).double(), x.double())
    layers, x = layers.to(device, memory_format=torch.channels_last), x.to(device)
    steps = [Stage(kind.rstrip("_"), tuple(parts), parts[-1].out_channels) for kind, parts in layers.items()]
    for count, is_encoder in ((0, False), (2, True)):
        y = runner.run_stages(Arithmetic(x.new_empty(0), "auto", False, is_encoder), steps, x, count)
        if not (error := (y.cpu() - exact).norm() / exact.norm()) < _TOLERANCE:
            raise CudaError(f"a small VAE is off by {error:.1e} {'in strips' if count else 'when whole'}")
