"""Attention as one node, however the model spells it, so that its scores are never all in memory."""

import math

import torch
from torch import Tensor

from ..runtime import torch_compat
from ..runtime.cuda import cards
from .graph import Map, Node, View

QUERIES = 1024
"""So many attend at once where the scores may be built."""


class Attention(Node):
    """softmax(factor * q @ k.T) @ v, for three or four axes."""

    by_rows = False
    is_wide = False

    def __init__(self, q: Node, k: Node, v: Node, factor: float, dtype: torch.dtype) -> None:
        super().__init__([q, k, v], (*q.shape[:-1], v.shape[-1]), dtype)
        self.factor = factor

    def compute(self, start: int, stop: int, *inputs: Tensor) -> Tensor:
        q, k, v = (self._operand(x) for x in inputs)
        pieces = [torch_compat.ATTENTION(some, k, v, scale=self.factor) for some in q.split(self._queries(), 2)]
        y = (torch.cat(pieces, 2) if len(pieces) > 1 else pieces[0]).to(self.dtype)
        return y if len(self.shape) == 4 else y[:, 0]

    def workspace(self, rows: int) -> int:
        scores = math.prod(self.shape[:-2]) * self._queries() * self.inputs[1].shape[-2]
        builds_scores = self.device.type != "cpu" and not self._is_fused()
        return 4 * self.size() // self.dtype.itemsize * self._working_dtype().itemsize + 8 * scores * builds_scores

    def _operand(self, x: Tensor) -> Tensor:
        """The fused kernels want four axes, of which the last is dense."""
        x = x.to(self._working_dtype()) if x.dim() == 4 else x.to(self._working_dtype())[:, None]
        return x if x.stride(3) == 1 else x.contiguous()

    def _working_dtype(self) -> torch.dtype:
        """A CPU has no fast half products."""
        is_wide = self.dtype is torch.float16 and (self.is_wide or self.device.type == "cpu")
        return torch.float32 if is_wide else self.dtype

    def _queries(self) -> int:
        return self.shape[-2] if self._is_fused() else min(QUERIES, self.shape[-2])

    def _is_fused(self) -> bool:
        """NVIDIA's memory-efficient kernel takes any head of this kind, and needs many queries to fill the card."""
        is_on = cards.nvidia(self.device) is not None and torch.backends.cuda.mem_efficient_sdp_enabled()
        return is_on and not any(node.shape[-1] % 8 for node in self.inputs)


def product(a: Node, b: Node, dtype: torch.dtype) -> Node:
    """a @ b. If either is a softmax of scaled products, that is attention."""
    if found := _scores(a):
        return Attention(found[0], _transposed(found[1]), b, found[2], dtype)
    if type(b) is View and b.order == _swap(b) and (found := _scores(b.inputs[0])):
        return _transposed(Attention(found[0], _transposed(found[1]), _transposed(a), found[2], dtype))
    wide = torch.float32 if dtype is torch.float16 else dtype  # SDXL's encoder has scores of 2e6
    return Map(torch.matmul, [a, b], (*a.shape[:-1], b.shape[-1]), name="product", by_rows=False, dtype=wide)


def _scores(node: Node) -> tuple[Node, Node, float] | None:
    """q, k.T and the factor, if the node is softmax(factor * q @ k.T) along the last axis."""
    names, factor = [], 1.0
    while type(node) is Map and node.name in ("softmax", "gain", "cast"):
        names += [node.name] * (node.name != "cast")
        factor, node = factor * node.factor, node.inputs[0]
    is_attention = names[:1] == ["softmax"] and "softmax" not in names[1:] and 0 < factor < math.inf
    if is_attention and type(node) is Map and node.name == "product":
        return node.inputs[0], node.inputs[1], factor
    return None


def _swap(node: Node) -> tuple[int, ...]:
    axes = len(node.shape)
    return *range(axes - 2), axes - 1, axes - 2


def _transposed(node: Node) -> View:
    return View(node, [node.shape[axis] for axis in _swap(node)], function=lambda x: x.mT, order=_swap(node))
