"""Attention as one node, however the model spells it, so that its scores are never all in memory."""

import math

import torch
from torch import Tensor

from ...ops import attention
from ...runtime import torch_compat
from ...runtime.cuda import cards
from ...runtime.operands import widened
from .graph import Node, Read

QUERIES, KEYS = 2048, 4096
"""The numbers of queries and of keys that meet at once where the scores are built."""


class Attention(Node):
    """softmax(factor * q @ k.T) @ v, for three or four axes. It can take the keys in parts, with a running softmax.

    Its inputs are q, k and v. Where attention spans a video, the keys and the values of each further frame follow.
    """

    is_row_wise = False
    is_wide = False
    """Whether to compute in float32 although the result is fp16."""
    _so_far: "_Part | None" = None
    _keys_seen = 0

    def __init__(self, q: Node, k: Node, v: Node, factor: float, dtype: torch.dtype) -> None:
        super().__init__([q, k, v], (*q.shape[:-1], v.shape[-1]), dtype)
        self.factor = factor

    def spans_frames(self) -> bool:
        return len(self.inputs) > 3

    def awaited(self) -> list[Node]:
        return self.inputs[self.by_rows :]

    def made_apart(self) -> list[Node]:
        return [self, *self.inputs[1:]] if self.spans_frames() else []

    def reads(self, start: int, stop: int) -> list[Read]:
        q, *others = self.inputs
        return [(q, start, stop) if self.by_rows else (q, 0, q.height), *((n, 0, n.height) for n in others)]

    def reads_by_turns(self, start: int, stop: int) -> list[list[Read]]:
        """Return the rows that each turn of this strip reads.

        The keys and the values come a few at a time, so that the others can wait in RAM.
        """
        (queries, *others), (_, k, v, *_), rows = self.reads(start, stop), self.inputs, self._key_rows()
        if rows == k.height:
            return [[queries, *pair] for pair in zip(others[::2], others[1::2], strict=True)]
        spans = ((low, min(low + rows, k.height)) for low in range(0, k.height, rows))
        return [[queries, (k, *span), (v, *span)] for span in spans]

    def _key_rows(self) -> int:
        (_, k, v, *_), rung = self.inputs, self.options.rung
        are_rows = k.axis == v.axis == len(k.shape) - 2 and k.height == v.height < k.shape[-2]
        return min(rung.rows, k.height) if rung and rung.rows and are_rows else k.height

    def compute(self, start: int, stop: int, *inputs: Tensor) -> Tensor | None:
        (q, k, v), keys = map(self._operand, inputs), self.inputs[1].shape[-2] * (len(self.inputs) // 2)
        if k.shape[2] == keys and q.is_cpu and self.has_kernel():
            y = _on_a_cpu(q, k, v, self.factor)
        elif k.shape[2] == keys and self._is_fused():
            y = torch_compat.ATTENTION(q, k, v, scale=self.factor)
        else:
            attend = torch_compat.attention_with_sums if self._is_fused() else _in_chunks
            self._so_far = _merged(self._so_far, attend(q, k, v, self.factor))
            self._keys_seen += k.shape[2]
            if self._keys_seen < keys:
                return None
            y, self._so_far, self._keys_seen = self._so_far[0], None, 0
        return (y if len(self.shape) == 4 else y[:, 0]).to(self.dtype)

    def workspace(self, rows: int) -> int:
        """Count copies of the operands, the result so far and a part of it, and the scores."""
        k, in_float32 = self.inputs[1], 4 / self.dtype.itemsize
        queries, keys = self.shape[-2] * rows // self.height, k.shape[-2] * self._key_rows() // k.height
        scores = math.prod(self.shape[:-2]) * min(QUERIES, queries) * min(KEYS, keys) * (not self._is_fused())
        return int(in_float32 * 3 * self.size(rows) + 2 * k.size(self._key_rows()) + 4 * scores)

    def _operand(self, x: Tensor) -> Tensor:
        """Return `x` as the fused kernels want it, with four axes of which the last is dense."""
        is_wide = self.dtype is torch.float16 and self.is_wide
        x = (x if x.dim() == 4 else x[:, None]).to(torch.float32 if is_wide else self.dtype)
        return x if x.stride(3) == 1 else x.contiguous()

    def _is_fused(self) -> bool:
        """Return whether torch has a fused kernel for this attention.

        NVIDIA's memory-efficient kernel takes any head of this kind, but bfloat16 only from the RTX 30s on.
        """
        card = cards.nvidia(self.device)
        takes = card and (
            self.dtype in (torch.float16, torch.float32) or (self.dtype is torch.bfloat16 and card.arch >= 80)
        )
        return (
            bool(takes)
            and torch.backends.cuda.mem_efficient_sdp_enabled()
            and not any(n.shape[-1] % 8 for n in self.inputs[:3])
        )


_Part = tuple[Tensor, Tensor]
"""Attention to some of the keys, and for each query the logarithm of its softmax's sum."""


def _on_a_cpu(q: Tensor, k: Tensor, v: Tensor, factor: float) -> Tensor:
    """Attend with FastNorm's kernel where that gains, and otherwise with torch's function.

    Torch's own function gets float32, as it has no fast products in fp16.
    """
    if attention.gains(q, k, v):
        return attention.ATTENTION.run("auto", (q, k, v), (factor,))
    q, k, v = (x.float() if x.dtype is torch.float16 else x for x in (q, k, v))
    return torch_compat.ATTENTION(q, k, v, scale=factor)


def _in_chunks(q: Tensor, k: Tensor, v: Tensor, factor: float) -> _Part:
    """Attend in float32 with plain operations. Torch's function may build all the scores, and widen all the keys."""
    wide = widened(q.dtype)
    y, sums = (q.new_empty((*q.shape[:3], size), dtype=wide) for size in (v.shape[3], 1))
    for some, result, total in zip(*(x.split(QUERIES, 2) for x in (q, y, sums)), strict=True):
        so_far = None
        queries = some.to(wide) * factor
        for keys, values in zip(k.split(KEYS, 2), v.split(KEYS, 2), strict=True):
            so_far = _merged(so_far, _attended(queries, keys.to(wide), values.to(wide)))
        assert so_far is not None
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
