"""Have torch prefer cuDNN's attention where it has no flash attention, as on Windows.

The two round differently, so the choice follows a rule and never a timing: one seed gives one picture.
"""

import contextlib
import functools
import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import torch_compat
from . import cards, self_check
from .errors import CudaError

CHECK = "cuDNN's attention"
FEW_ELEMENTS, WIDEST_HEAD = 2**17, 128
"""The limits of cuDNN's gain.

With smaller queries its launch costs more than its kernel saves, and it has no fast kernel for wider heads.
"""


def is_possible(device: torch.device) -> bool:
    card = cards.nvidia(device)
    return torch_compat.RELEASE >= (2, 6) and card is not None and card.arch >= 80


def is_wanted(device: torch.device) -> bool:
    return is_possible(device) and not torch.backends.cuda.is_flash_attention_available()


@functools.cache
def is_in_use(device: torch.device) -> bool:
    return is_wanted(device) and not self_check.obstacle(device, CHECK)


def suits(q: Tensor, heads: int) -> bool:
    """Return whether cuDNN suits queries of the shape (samples, tokens, channels).

    If the user has turned torch's efficient kernel off, we respect that choice.
    """
    width = q.shape[-1] // heads
    fits = q.numel() >= FEW_ELEMENTS and q.element_size() == 2 and width <= WIDEST_HEAD and width % 8 == 0
    return fits and torch.backends.cuda.mem_efficient_sdp_enabled()


def preferred(*, only: bool = False) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which torch tries cuDNN's kernel first.

    Unless `only` is set, torch goes on to its own kernels for a call that cuDNN refuses.
    """
    from torch.nn.attention import SDPBackend, sdpa_kernel  # which torch 2.1 lacks

    others = [] if only else [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel([SDPBackend.CUDNN_ATTENTION, *others], set_priority=True)


def try_on(device: torch.device) -> None:
    """Check cuDNN on Stable Diffusion's heads, for a picture and for a prompt.

    It may be at most twice as far from float64 as torch's own kernel.
    """
    for dtype, width, keys in itertools.product((torch.float16, torch.bfloat16), (40, 64, 80), (77, 256)):
        q, k, v = (torch.randn(2, tokens, 2, width).to(dtype).transpose(1, 2) for tokens in (256, keys, keys))
        exact = functional.scaled_dot_product_attention(q.double(), k.double(), v.double())
        q, k, v = (x.to(device) for x in (q, k, v))
        torchs = functional.scaled_dot_product_attention(q, k, v)
        with preferred(only=True):
            cudnns = functional.scaled_dot_product_attention(q, k, v)
        allowed, error = (float((y.cpu() - exact).norm() / exact.norm()) for y in (torchs, cudnns))
        if not error <= 2 * allowed:
            raise CudaError(f"with heads of {width} it is off by {error:.1e}, where {2 * allowed:.1e} is allowed")
