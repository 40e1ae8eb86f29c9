"""Transformer blocks that call torch directly. With SD_WEBUI_DIR, also under A1111's own attention and LoRA code."""

import os
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional

from lib_patch.patching import known
from lib_patch.patching.edits import Options
from lib_patch.patching.rules import transformer_block
from lib_patch.patching.walk import patch
from support import a1111_code, models
from support.models import EDITS, assert_as_stock, doubled

pytestmark = pytest.mark.usefixtures("no_grad")
shared = hypernetwork = None  # as the globals of A1111's attention


def like_a1111s(self, x, context=None, **_):
    sources = hypernetwork.apply_hypernetworks(shared.loaded_hypernetworks, x if context is None else context)
    q, k, v = (
        layer(source).unflatten(2, (self.heads, -1)).transpose(1, 2)
        for layer, source in zip((self.to_q, self.to_k, self.to_v), (x, *sources), strict=True)
    )
    return self.to_out[1](self.to_out[0](functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)))


@pytest.fixture(params=["stand-in", "A1111"])
def sdp(request, monkeypatch):
    if request.param == "A1111":
        return a1111_code.sdp(os.environ.get("SD_WEBUI_DIR") or pytest.skip("needs SD_WEBUI_DIR"))
    options = SimpleNamespace(upcast_attn=False)
    monkeypatch.setitem(globals(), "shared", SimpleNamespace(opts=options, loaded_hypernetworks=[]))
    monkeypatch.setitem(globals(), "hypernetwork", SimpleNamespace(apply_hypernetworks=lambda _, x: (x, x)))
    monkeypatch.setitem(transformer_block.SDP_FORMULAS, known.formula(like_a1111s), "stand-in")
    return like_a1111s


@pytest.fixture(params=["ldm", "sgm"])
def transformer(request, sdp, monkeypatch):
    """As on a card, no layer has a hook of ours."""
    library = models.library(request.param, "attention")
    monkeypatch.setattr(library.CrossAttention, "forward", sdp)
    model = models.seeded(library.SpatialTransformer(32, 2, 16, context_dim=[32], dropout=0.5, use_checkpoint=False))
    patch(model, Options(channels_last=True, fuse=True))
    return model, (torch.randn(2, 32, 4, 6), torch.randn(2, 5, 32))


def modules_called(model, inputs, monkeypatch):
    called, call = [], nn.Module.__call__
    with monkeypatch.context() as scope:
        scope.setattr(nn.Module, "__call__", lambda self, *a, **k: called.append(self) or call(self, *a, **k))
        model(*inputs)
    return {name for name, module in model.transformer_blocks[0].named_modules() if module in called}


def test_no_module_is_called(transformer, monkeypatch):
    assert modules_called(*transformer, monkeypatch) == set()
    assert_as_stock(*transformer)


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize(
    "name",
    [
        *("", "norm1", "norm3", "attn1", "attn2", "attn1.to_q", "attn2.to_v", "attn2.to_out.0", "attn1.to_out.1"),
        *("ff", "ff.net", "ff.net.0", "ff.net.0.proj", "ff.net.1", "ff.net.2"),
    ],
)
def test_an_edited_layer(transformer, name, edit):
    edit(transformer[0].transformer_blocks[0].get_submodule(name))
    assert_as_stock(*transformer)


@pytest.mark.parametrize("name", ["", "norm2", "attn1", "attn1.to_k", "ff", "ff.net.0"])
@pytest.mark.parametrize("how", ["subclassed", "patched"])
def test_an_edited_class(transformer, name, how, monkeypatch):
    """Token merging subclasses the block."""
    layer = transformer[0].transformer_blocks[0].get_submodule(name)
    cls, method = getattr(layer, "_fastnorm_stock", type(layer)), "forward" if name else "_forward"
    if how == "subclassed":
        layer.__class__ = type(cls.__name__, (type(layer),), {method: doubled(getattr(type(layer), method))})
    else:
        monkeypatch.setattr(cls, method, doubled(getattr(cls, method)))
    assert_as_stock(*transformer)


def with_an_adapter(block, _):
    block.attn2.to_k = nn.Sequential(block.attn2.to_k, nn.Tanh())


def with_a_weight_norm(block, _):
    nn.utils.parametrizations.weight_norm(block.attn1.to_v)


def with_a_weight_that_is_no_parameter(block, _):
    block.attn1.to_q.weight = 2 * block.attn1.to_q._parameters.pop("weight")


CHANGES = {
    "ControlNet's reference mode": lambda block, _: setattr(block, "_forward", doubled(block._forward)),
    "no self-attention": lambda block, _: setattr(block, "disable_self_attn", True),
    "checkpointing": lambda block, _: setattr(block, "checkpoint", True),
    "another checkpoint function": lambda block, replace: replace(
        library := sys.modules[type(block).__module__], "checkpoint", doubled(library.checkpoint)
    ),
    "a hypernetwork": lambda block, replace: replace(
        block.attn1.forward.__globals__["hypernetwork"], "apply_hypernetworks", lambda _, x: (x.tanh(), 2 * x)
    ),
    **{
        f"another {name}": lambda _, replace, name=name: replace(functional, name, doubled(getattr(functional, name)))
        for name in ("linear", "layer_norm", "scaled_dot_product_attention")
    },
    **{f.__name__: f for f in (with_an_adapter, with_a_weight_norm, with_a_weight_that_is_no_parameter)},
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_after_apply(transformer, change, monkeypatch):
    change(transformer[0].transformer_blocks[0], monkeypatch.setattr)
    assert_as_stock(*transformer)


def test_upcast_attention_and_dropout_run_as_stock(transformer, sdp, monkeypatch):
    transformer[0].transformer_blocks[0].attn2.train()
    assert {"attn1", "attn2"} & modules_called(*transformer, monkeypatch) == {"attn2"}
    sdp.__globals__["shared"].opts.upcast_attn = True
    assert {"attn1", "attn2"} <= modules_called(*transformer, monkeypatch)


@pytest.mark.parametrize("is_functional", [False, True])
def test_a1111s_loras(transformer, is_functional, monkeypatch):
    networks = a1111_code.loras(os.environ.get("SD_WEBUI_DIR") or pytest.skip("needs SD_WEBUI_DIR"))
    networks["shared"].opts.lora_functional = is_functional
    networks["network_forward"] = lambda layer, x, forward: 1.1 * forward(layer, x)
    networks["network_apply_weights"] = lambda layer: setattr(
        layer, "bias", nn.Parameter(layer.weight.flatten()[: len(layer.weight)] + 1)
    )
    for cls in (nn.Linear, nn.LayerNorm):
        monkeypatch.setattr(cls, "forward", networks[f"network_{cls.__name__}_forward"])
    first = transformer[0](*transformer[1])
    assert bool(modules_called(*transformer, monkeypatch)) == is_functional
    assert torch.equal(first, transformer[0](*transformer[1]))
    assert_as_stock(*transformer)
