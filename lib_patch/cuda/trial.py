"""The self-check's subprocess: run every kernel, and compare it with float64."""

import functools
import itertools
import json
import sys

import torch
from torch import Tensor
from torch.nn import functional

from ..notices import one_line
from ..operands import KINDS
from . import cards, group_norm
from .errors import CudaError
from .group_norm_plan import PROGRAM
from .self_check import PASSED, REPORT

GROUPS = 2
# Each in both layouts: with vectors and without, in one launch and in three, and all with ragged tiles.
SHAPES = [(2, 40, 12, 10), (2, 10, 5, 7), (2, 72, 40, 34), (1, 10, 61, 59)]


def main(index: int) -> None:
    try:
        compare(torch.device("cuda", index))
        verdict = PASSED
    except Exception as error:
        verdict = one_line(error)
    print(f"\n{REPORT}{json.dumps(verdict)}", flush=True)  # JSON is ASCII, whatever the console's code page
    sys.exit(verdict != PASSED)


def compare(device: torch.device) -> None:
    card = cards.find(device)
    module = PROGRAM.load(card)
    torch.manual_seed(0)
    for shape, dtype, channels_last in itertools.product(SHAPES, KINDS, (True, False)):
        x, weight, bias, add = (torch.randn(size).to(dtype) for size in (shape, shape[1], shape[1], shape[:2]))
        x = (x * 3 + 10).contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
        h = x.double() + add.double()[..., None, None]
        plain = functional.group_norm(h.contiguous(), GROUPS, weight.double(), bias.double(), 1e-5)
        x, weight, bias, add = (tensor.to(device) for tensor in (x, weight, bias, add))
        norm = functools.partial(group_norm.launch, card, module, x, GROUPS, weight, bias, 1e-5, add)
        results = [norm(silu) for silu in (False, True, True)]  # all kept, so that none finds another's in its memory
        without, first, second = (result.cpu() for result in results)
        if not (_is_near(without, plain) and _is_near(first, functional.silu(plain)) and first.equal(second)):
            layout = "channels-last" if channels_last else "contiguous"
            raise CudaError(f"a wrong result for {layout} {dtype} of shape {shape}")


def _is_near(actual: Tensor, expected: Tensor) -> bool:
    return torch.allclose(actual.double(), expected, rtol=torch.finfo(actual.dtype).eps / 2 + 1e-4, atol=1e-4)
