"""A CPU's known attention runs on our kernel where that pays, and any other call is torch's."""

import functools
from unittest import mock

import pytest
import torch
from diffusers.models.attention_processor import Attention, AttnProcessor
from torch import nn
from torch.nn import functional

from lib_patch import apply
from lib_patch.ops import attention
from support import a1111_code, models
from support.models import assert_as_stock

pytestmark = [pytest.mark.small_layers, pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def runs(monkeypatch):
    monkeypatch.setattr(attention.ATTENTION, "run", spy := mock.Mock(wraps=attention.ATTENTION.run))
    return spy


@pytest.fixture(params=["A1111", "diffusers"])
def layer(request, monkeypatch):
    if request.param == "diffusers":
        return Attention(32, heads=2, dim_head=16).eval()
    cls = models.library("ldm", "attention").CrossAttention
    monkeypatch.setattr(cls, "forward", a1111_code.stand_in_for_sdp(monkeypatch))
    return cls(32, heads=2, dim_head=16).eval()


@pytest.mark.parametrize(("queries", "keys", "taken"), [(1024, None, True), (1024, 40, False), (64, None, False)])
def test_by_size(layer, runs, queries, keys, taken):
    inputs = [torch.randn(1, count, 32) for count in (queries, keys) if count]
    apply(layer)
    assert type(layer(*inputs)) is torch.Tensor
    assert runs.called == taken
    assert_as_stock(layer, inputs)


def test_in_half_precision(layer, runs):
    x = torch.randn(1, 1024, 32)
    expected = layer(x)
    apply(layer.half())
    torch.testing.assert_close(layer(x.half()), expected.half(), rtol=0, atol=1e-3)
    assert runs.called


@pytest.mark.parametrize("options", [{"fuse": False}, {"backend": "naive"}])
def test_options_leave_it_out(layer, runs, options):
    apply(layer, **options)
    layer(torch.randn(1, 1024, 32))
    assert not runs.called


@pytest.mark.parametrize("case", ["mask", "another processor", "another scale"])
def test_anything_else_is_torchs(runs, case, monkeypatch):
    layer, inputs = Attention(32, heads=2, dim_head=16).eval(), [torch.randn(1, 1024, 32), None, None]
    apply(layer)
    own = functional.scaled_dot_product_attention
    {
        "mask": lambda: inputs.__setitem__(2, torch.randn(1, 1, 1024)),
        "another processor": lambda: layer.set_processor(AttnProcessor()),
        "another scale": lambda: monkeypatch.setattr(functional, own.__name__, lambda *a, **k: own(*a, **k, scale=2)),
    }[case]()
    assert_as_stock(layer, inputs)
    assert not runs.called


def attention_function(q, k, v, heads, mask=None):
    """Like Forge's attention on a CPU, this never calls torch's scaled dot-product attention."""
    q, k, v = (tokens.unflatten(2, (heads, -1)).transpose(1, 2) for tokens in (q, k, v))
    scores = q @ k.mT / q.shape[-1] ** 0.5 + (0 if mask is None else mask)
    return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)


class CrossAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = 2
        self.to_q, self.to_k, self.to_v, self.to_out = (nn.Linear(32, 32) for _ in range(4))

    def forward(self, x, context=None, value=None, mask=None, transformer_options=None):
        context = x if context is None else context
        q, k, v = self.to_q(x), self.to_k(context), self.to_v(context if value is None else value)
        return self.to_out(attention_function(q, k, v, self.heads, mask))


@pytest.mark.parametrize("case", ["self", "values", "mask", "replaced", "unfused"])
def test_forges_attention(runs, case, monkeypatch):
    models.know(monkeypatch, "attention", CrossAttention.forward, "Forge")
    models.know(monkeypatch, "slow attention", own := attention_function, "Forge")
    layer, (x, context, value) = CrossAttention(), torch.randn(3, 1, 1024, 32)
    apply(layer, fuse=case != "unfused")
    if case == "replaced":
        monkeypatch.setitem(globals(), own.__name__, functools.wraps(own)(lambda *args: 2 * own(*args)))
    assert_as_stock(layer, {"values": [x, context, value], "mask": [x, None, None, torch.randn(1024)]}.get(case, [x]))
    assert runs.called == (case in ("self", "values"))
