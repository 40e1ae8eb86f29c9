"""Check that CUDA graphs work on a card: capture and replay, break a capture on purpose, and replay again."""

import contextlib

import torch
from torch import Tensor
from torch.nn import functional

from .. import ops
from ..runtime.cuda import graphs
from ..runtime.cuda.errors import CudaError


def try_on(device: torch.device) -> None:
    _replay(device)  # after which the libraries' workspaces exist
    reserved = torch.cuda.memory_reserved(device)
    _break_a_capture(device)
    torch.randn(4, device=device)  # this raises if the generator still takes itself to be captured
    _replay(device)
    if (kept := torch.cuda.memory_reserved(device) - reserved) > 0:
        raise CudaError(f"{kept} bytes were not given back")


def _replay(device: torch.device) -> None:
    _compare(device)
    graphs.release()


def _compare(device: torch.device) -> None:
    """Capture two graphs in one pool, with cuDNN, cuBLAS, attention and our kernel, and replay them in reverse."""
    x, other, filters, matrix = (
        torch.randn(shape).to(device, torch.float16) / 8
        for shape in ((2, 64, 8, 8), (2, 64, 8, 8), (64, 64, 3, 3), (64, 64))
    )

    def block(x: Tensor = x) -> list[Tensor]:
        h = torch.conv2d(ops.group_norm(x, 8), filters, padding=1)
        tokens = functional.linear(h.flatten(2).mT, matrix, matrix[0])[:, None]
        return [functional.scaled_dot_product_attention(tokens, tokens, tokens)]

    block()
    pair = [graphs.capture(device, block, [x]) for _ in range(2)]
    filters.neg_()
    found = [*pair[1].replay([other]), *pair[0].replay([-other])]
    if not all(map(torch.equal, found, block(other) + block(-other))):
        raise CudaError("a replay did not give the bits of the usual run")


def _break_a_capture(device: torch.device) -> None:
    def read_a_value() -> list[Tensor]:
        large = torch.ones(2**22, device=device)  # so that a pool that stays behind shows
        return [large * large[0].item()]

    with contextlib.suppress(RuntimeError):
        graphs.capture(device, read_a_value, [])
        raise AssertionError("a capture went on past a read of a value")
