"""The self-check's subprocess: run every kernel of a program, and compare it with float64."""

import functools
import itertools
import json
import sys

import torch
from torch import Tensor
from torch.nn import functional

from ..fir import Axis
from ..notices import one_line
from ..operands import ALL_KINDS, KINDS
from . import cards, group_norm, upfirdn2d
from .errors import CudaError
from .self_check import PASSED, REPORT

_LAYOUTS = (torch.channels_last, torch.contiguous_format)


def main(index: int, *files: str) -> None:
    """Try the named programs, or all."""
    try:
        for file in files or TRIALS:
            compare(torch.device("cuda", index), file)
        verdict = PASSED
    except Exception as error:
        verdict = one_line(error)
    print(f"\n{REPORT}{json.dumps(verdict)}", flush=True)  # JSON is ASCII, whatever the console's code page
    sys.exit(verdict != PASSED)


def compare(device: torch.device, file: str) -> None:
    kernels, try_cases = TRIALS[file]
    kernels.load_unchecked(cards.find(device))
    torch.manual_seed(0)
    try_cases(device)


def _try_group_norm(device: torch.device) -> None:
    """With vectors and without, in one launch and in three, and all with ragged tiles."""
    shapes = [(2, 40, 12, 10), (2, 10, 5, 7), (2, 72, 40, 34), (1, 10, 61, 59)]
    for shape, dtype, layout in itertools.product(shapes, KINDS, _LAYOUTS):
        x, weight, bias, add = (torch.randn(size).to(dtype) for size in (shape, shape[1], shape[1], shape[:2]))
        x = (x * 3 + 10).contiguous(memory_format=layout)
        h = x.double() + add.double()[..., None, None]
        plain = functional.group_norm(h.contiguous(), 2, weight.double(), bias.double(), 1e-5)
        x, weight, bias, add = (tensor.to(device) for tensor in (x, weight, bias, add))
        norm = functools.partial(group_norm.run, x, 2, weight, bias, 1e-5, add)
        without, first, second = (norm(silu) for silu in (False, True, True))
        _require(_is_near(without, plain) and _is_near(first, functional.silu(plain)) and first.equal(second), x)


def _try_upfirdn2d(device: torch.device) -> None:
    factors = [(2, 1), (1, 1), (1, 2), (3, 2)]
    for (up, down), dtype, layout, channels in itertools.product(factors, ALL_KINDS, _LAYOUTS, (3, 8)):
        x, kernel = torch.randn(2, channels, 37, 21).to(dtype, memory_format=layout), torch.randn(4, 4)
        full = functional.conv_transpose2d(x.double().reshape(-1, 1, 37, 21), kernel.double()[None, None], stride=up)
        expected = functional.pad(full, (-1, up - 3, -2, up - 2))[:, 0, ::down, ::down].unflatten(0, (2, channels))
        y = upfirdn2d.run(x.to(device), kernel.to(device), Axis(37, 4, up, down, 1, 2), Axis(21, 4, up, down, 2, 1))
        _require(_is_near(y, expected), x)


def _is_near(actual: Tensor, expected: Tensor) -> bool:
    return torch.allclose(actual.cpu().double(), expected, rtol=torch.finfo(actual.dtype).eps / 2 + 1e-4, atol=1e-4)


def _require(right: bool, x: Tensor) -> None:
    if not right:
        raise CudaError(f"a wrong result for {x.dtype} of shape {tuple(x.shape)} and strides {x.stride()}")


TRIALS = {
    group_norm.PROGRAM.file: (group_norm.KERNELS, _try_group_norm),
    upfirdn2d.PROGRAM.file: (upfirdn2d.KERNELS, _try_upfirdn2d),
}
