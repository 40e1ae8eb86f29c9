"""Compare a CUDA kernel's result with the expected one, for the operations' self-checks."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..runtime.cuda.errors import CudaError

LAYOUTS = (torch.channels_last, torch.contiguous_format)


def require(
    kernel: ModuleType, device: torch.device, tensors: Any, options: tuple[object, ...], expected: Tensor
) -> None:
    """Run the kernel twice on the card. The results must be equal, and within one rounding of `expected`."""
    x, arguments = tensors[0], (*(t if t is None else t.to(device) for t in tensors), *options)
    first, second = (kernel.plan(*arguments)(*arguments).cpu() for _ in range(2))
    tolerance = torch.finfo(first.dtype).eps / 2 + 1e-4
    if not (torch.allclose(first.double(), expected, rtol=tolerance, atol=1e-4) and first.equal(second)):
        raise CudaError(f"a wrong result for {x.dtype} of shape {tuple(x.shape)} and strides {x.stride()}")
