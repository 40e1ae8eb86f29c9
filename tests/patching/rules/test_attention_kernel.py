"""A CPU's known attention runs on our kernel where that pays, and any other call is torch's."""

from unittest import mock

import pytest
import torch
from diffusers.models.attention_processor import Attention, AttnProcessor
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


@pytest.mark.parametrize(("queries", "keys", "taken"), [(1024, None, True), (1024, 77, False), (64, None, False)])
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
