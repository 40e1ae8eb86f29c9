"""The self-check's VAE: one of each kind of block, with a stream that overflows fp16, on each rung."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional

from ... import record
from ...runtime.cuda.errors import CudaError

_TOLERANCE = 0.01  # fp16 comes within a fifth of this
_RUNGS = {"when whole": record.Rung(), "in strips": record.Rung(8), "when parked": record.Rung(4, parks=True)}


class _Small(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.shortcut = nn.Conv2d(4, 32, 3, padding=1), nn.Conv2d(32, 16, 1)
        self.block = nn.Sequential(*_normed(32, 16), *_normed(16, 16))
        self.halve, self.enlarge = nn.Conv2d(16, 16, 3, 2), nn.Conv2d(16, 16, 3, padding=1)
        self.norm, self.projections = nn.GroupNorm(4, 16), nn.ModuleList(nn.Conv2d(16, 16, 1) for _ in range(4))
        self.last = nn.Sequential(*_normed(16, 4))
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


@torch.no_grad()
def try_on(device: torch.device, dtype: torch.dtype = torch.float16) -> None:
    torch.manual_seed(0)
    model, x = _Small().to(dtype), torch.randn(1, 4, 36, 520).to(dtype)  # wide enough for the upsampler's rewrite
    exact = copy.deepcopy(model).double()(x.double())
    model, x = model.to(device, memory_format=torch.channels_last), x.to(device)  # type: ignore[call-overload]
    for name, rung in _RUNGS.items():
        options = record.Options(channels_last=True, wide_attention=rung.parks, rung=rung)
        y = record.run(lambda: model(x), options, record.Outcome())
        if not (error := (y.cpu() - exact).norm() / exact.norm()) < _TOLERANCE:
            raise CudaError(f"a small VAE is off by {error:.1e} {name}")
