"""Record attention as one node, however the model spells it, so that its scores are never all in memory."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ...ops import widening
from ...runtime import torch_compat
from .. import meta
from ..keeper import is_plain
from ..lazy import handle_of, own_handle, placeholders_in
from ..nodes.attention import Attention
from ..nodes.graph import Node, RowMap, SampleMap, Value, gain, is_map
from ..nodes.moves import Permute, permuted
from ..tape import Tape
from .common import DTYPES, Function, are_usual, handles, meta_of, product_dtype, widened_dtype

_ON_SCORES = {"einsum", "max", "amax", "maximum", "sum", "stack", "cat", "logsumexp", "softmax"}
"""Attention that keeps a running softmax makes these calls on its scores, which fp16 may not hold."""


@handles("scaled_dot_product_attention")
def _attention(
    tape: Tape,
    _: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if attn_mask is not None or dropout_p or is_causal or not are_usual(query, key, value):
        return NotImplemented
    metas, dtype = [meta_of(x) for x in (query, key, value)], product_dtype(query, key, value)
    q, k, v = (x.shape for x in metas)
    if not (dtype and len(q) in (3, 4) and k == (*q[:-2], k[-2], q[-1]) and v[:-1] == k[:-1]):
        return NotImplemented
    factor = q[-1] ** -0.5 if scale is None else scale
    node = Attention(tape.node(query), tape.node(key), tape.node(value), factor, dtype)
    forms = tuple((x.shape, x.stride(), x.dtype) for x in metas)
    return tape.new(node, _meta_of_attention(node.device, forms, dtype, torch_compat.attention_choices()))


@functools.lru_cache(64)
def _meta_of_attention(device: torch.device, forms: Any, dtype: torch.dtype, _: tuple[bool, ...]) -> Tensor:
    """Return the meta tensor of an attention's result.

    The result's layout depends on the kernel that torch chooses. So torch is asked, with two tokens.
    """
    operands = []
    for shape, strides, own_dtype in forms:
        small = (*(min(size, 2) for size in shape[:-1]), shape[-1])
        operands.append(torch.empty_strided(small, meta.in_order(strides, small), dtype=own_dtype, device=device))
    attend = functools.partial(widening.widened, torch_compat.ATTENTION)
    shape = *forms[0][0][:-1], forms[2][0][-1]
    strides = meta.in_order(attend(*operands).stride(), shape)
    return torch.empty_strided(shape, strides, dtype=dtype, device=meta.META)


@handles("matmul bmm")
def _matmul(tape: Tape, function: Function, input: Tensor, other: Tensor, alpha: float = 1) -> Tensor:
    if other is None or not are_usual(input, other):
        return NotImplemented
    a, b, dtype = meta_of(input).shape, meta_of(other).shape, product_dtype(input, other)
    ranks = (3, 4) if function.__name__ == "matmul" else (3,)
    if not (dtype and len(a) in ranks and len(a) == len(b) and a[:-2] == b[:-2] and a[-1] == b[-2]):
        return NotImplemented
    node = _product(tape.node(input), tape.node(other), dtype)
    return tape.new(node if alpha == 1 else gain(node, alpha), meta.dense(node.shape, dtype))


@handles("baddbmm")
def _baddbmm(
    tape: Tape, function: Function, _: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    return _matmul(tape, function, batch1, batch2, alpha) if beta == 0 else NotImplemented


@handles("softmax")
def _softmax(
    tape: Tape, _: Function, input: Tensor, dim: int, dtype: torch.dtype | None = None, _stacklevel: int = 0
) -> Tensor:
    x = meta_of(input)
    if x.dim() < 2 or dim not in (-1, x.dim() - 1) or dtype not in (None, *DTYPES):
        return NotImplemented
    source, dtype = tape.node(input), dtype or widened_dtype(input)
    node = RowMap("softmax", lambda x: x.softmax(-1), [source], dtype=torch.promote_types(source.dtype, dtype))
    return tape.new(node, meta.dense(x.shape, dtype))


def _product(a: Node, b: Node, dtype: torch.dtype) -> Node:
    """Return a @ b. If either is a softmax of scaled products, that is attention."""
    if found := _scores(a):
        return Attention(found[0], _transposed(found[1]), b, found[2], dtype)
    if type(b) is Permute and (found := _scores(_transposed(b))):
        return _transposed(Attention(found[0], _transposed(found[1]), _transposed(a), found[2], dtype))
    wide = torch.float32 if dtype is torch.float16 else dtype  # SDXL's encoder has scores of 2e6
    return SampleMap("product", torch.matmul, [a, b], (*a.shape[:-1], b.shape[-1]), dtype=wide)


def _scores(node: Node) -> tuple[Node, Node, float] | None:
    """Return q, k.T and the factor, if the node is softmax(factor * q @ k.T) along the last axis."""
    names, factor = [], 1.0
    while is_map(node, "softmax", "gain", "cast"):
        names += [node.name] * (node.name != "cast")
        factor, node = factor * node.number, node.inputs[0]
    is_attention = names[:1] == ["softmax"] and "softmax" not in names[1:] and 0 < factor < math.inf
    return (node.inputs[0], node.inputs[1], factor) if is_attention and is_map(node, "product") else None


def _transposed(node: Node) -> Node:
    last = len(node.shape) - 1
    return permuted(node, (*range(last - 1), last, last - 1))


def on_scores(tape: Tape, name: str, function: Function, args: Any, kwargs: Any) -> Any:
    """Compute a call on attention's scores now. The model sees fp16 results, whose values stay in float32."""
    if name not in _ON_SCORES or kwargs.keys() & {"dtype", "out"}:
        return NotImplemented
    placeholders = placeholders_in((*args, *kwargs.values()))
    dtypes = {meta_of(x).dtype for x in (*placeholders, *filter(is_plain, torch_compat.tree_flatten(args)[0]))}
    is_wide = any(own_handle(x).buffer.node.dtype is torch.float32 for x in placeholders)
    if dtypes != {torch.float16} or not (is_wide or (name == "einsum" and len(placeholders) > 1)):
        return NotImplemented
    nodes = {id(x): tape.node(x) for x in placeholders}
    values = tape.compute(nodes.values())

    def widened(x: Tensor) -> Tensor:
        node = values.get(nodes[id(x)], nodes[id(x)]) if handle_of(x) else Value(x)
        assert type(node) is Value
        return node.unscaled(torch.float32)

    def narrowed(y: Tensor) -> Tensor:
        return tape.new(Value(y), meta.cast(y, torch.float16)) if y.is_floating_point() else y

    args, kwargs = torch_compat.tree_map_only(Tensor, widened, (args, kwargs))
    with torch_compat.without_autocast():
        return torch_compat.tree_map_only(Tensor, narrowed, function(*args, **kwargs))
