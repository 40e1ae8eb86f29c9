"""Attention as one node, however the model spells it, so that its scores are never all in memory."""

import math
from typing import Any

import torch
from torch import Tensor

from ..runtime import torch_compat
from ..runtime.cuda import cards
from ..runtime.operands import widened
from .graph import Map, Node, Read, View

QUERIES, KEYS = 2048, 4096
"""So many meet at once where the scores are built."""


class Attention(Node):
    """softmax(factor * q @ k.T) @ v, for three or four axes. It can take the keys in parts, with a running softmax."""

    by_rows = False
    is_wide = False

    def __init__(self, q: Node, k: Node, v: Node, factor: float, dtype: torch.dtype) -> None:
        super().__init__([q, k, v], (*q.shape[:-1], v.shape[-1]), dtype)
        self.factor = factor
        self._so_far: _Part | None = None
        self._keys_seen = 0

    def awaited(self) -> list[Node]:
        return self.inputs[self.by_rows :]

    def reads(self, start: int, stop: int) -> list[Read]:
        q, k, v = self.inputs
        return [(q, start, stop) if self.by_rows else (q, 0, q.height), (k, 0, k.height), (v, 0, v.height)]

    def reads_by_turns(self, start: int, stop: int) -> list[list[Read]]:
        """So the keys and values can wait in RAM."""
        (queries, *_), (_, k, v), rows = self.reads(start, stop), self.inputs, self._key_rows()
        spans = ((low, min(low + rows, k.height)) for low in range(0, k.height, rows))
        return [[queries, (k, *span), (v, *span)] for span in spans] if rows < k.height else [self.reads(start, stop)]

    def _key_rows(self) -> int:
        (_, k, v), rung = self.inputs, self.options.rung
        are_rows = k.axis == v.axis == len(k.shape) - 2 and k.height == v.height < k.shape[-2]
        return min(rung.rows, k.height) if rung and rung.rows and are_rows else k.height

    def compute(self, start: int, stop: int, *inputs: Tensor) -> Any:
        (q, k, v), keys = map(self._operand, inputs), self.inputs[1].shape[-2]
        if k.shape[2] == keys and (self._is_fused() or (q.is_cpu and self.has_kernel())):
            y = torch_compat.ATTENTION(q, k, v, scale=self.factor)
        else:
            attend = torch_compat.attention_with_sums if self._is_fused() else _in_chunks
            self._so_far, self._keys_seen = (
                _merged(self._so_far, attend(q, k, v, self.factor)),
                self._keys_seen + k.shape[2],
            )
            if self._keys_seen < keys:
                return None
            y, self._so_far, self._keys_seen = self._so_far[0], None, 0
        return (y if len(self.shape) == 4 else y[:, 0]).to(self.dtype)

    def workspace(self, rows: int) -> int:
        """Copies of the operands, the result so far and a part of it, and the scores."""
        k, in_float32 = self.inputs[1], 4 / self.dtype.itemsize
        queries, keys = self.shape[-2] * rows // self.height, k.shape[-2] * self._key_rows() // k.height
        scores = math.prod(self.shape[:-2]) * min(QUERIES, queries) * min(KEYS, keys) * (not self._is_fused())
        return int(in_float32 * 3 * self.size(rows) + 2 * k.size(self._key_rows()) + 4 * scores)

    def _operand(self, x: Tensor) -> Tensor:
        """The fused kernels want four axes, of which the last is dense. A CPU has no fast half products."""
        is_wide = self.dtype is torch.float16 and (self.is_wide or x.is_cpu)
        x = (x if x.dim() == 4 else x[:, None]).to(torch.float32 if is_wide else self.dtype)
        return x if x.stride(3) == 1 else x.contiguous()

    def _is_fused(self) -> bool:
        """NVIDIA's memory-efficient kernel takes any head of this kind, but bfloat16 only from the RTX 30s on."""
        card = cards.nvidia(self.device)
        takes = card and (
            self.dtype in (torch.float16, torch.float32) or (self.dtype is torch.bfloat16 and card.arch >= 80)
        )
        return (
            bool(takes)
            and torch.backends.cuda.mem_efficient_sdp_enabled()
            and not any(n.shape[-1] % 8 for n in self.inputs)
        )


_Part = tuple[Tensor, Tensor]
"""Attention to some of the keys, and for each query the logarithm of its softmax's sum."""


def _in_chunks(q: Tensor, k: Tensor, v: Tensor, factor: float) -> _Part:
    """In float32 and plain torch, whose own function may build all the scores, and widen all the keys."""
    wide = widened(q.dtype)
    y, sums = (q.new_empty((*q.shape[:3], size), dtype=wide) for size in (v.shape[3], 1))
    for some, result, total in zip(*(x.split(QUERIES, 2) for x in (q, y, sums)), strict=True):
        so_far: Any = None
        queries = some.to(wide) * factor
        for keys, values in zip(k.split(KEYS, 2), v.split(KEYS, 2), strict=True):
            so_far = _merged(so_far, _attended(queries, keys.to(wide), values.to(wide)))
        result.copy_(so_far[0])
        total.copy_(so_far[1])
    return y, sums


def _attended(q: Tensor, k: Tensor, v: Tensor) -> _Part:
    scores = q @ k.mT
    top = scores.amax(3, keepdim=True)
    total = scores.sub_(top).exp_().sum(3, keepdim=True)
    return (scores @ v).div_(total), total.log_().add_(top)


def _merged(so_far: _Part | None, part: _Part) -> _Part:
    if so_far is None:
        return part[0].to(part[1].dtype), part[1]
    share = torch.sigmoid(part[1] - so_far[1])
    return so_far[0].mul_(1 - share).addcmul_(part[0], share), torch.logaddexp(so_far[1], part[1])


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
    return View(node, [node.shape[axis] for axis in _swap(node)], order=_swap(node))
