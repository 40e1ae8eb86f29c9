"""Fused transformer blocks give stock's result. With SD_WEBUI_DIR, they also run under A1111's own code."""

import functools
import os
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

from lib_patch.patching import walk
from lib_patch.patching.edits import Options
from lib_patch.patching.walk import patch
from support import ROOT, a1111_code, models
from support.models import EDITS, assert_as_stock, doubled

pytestmark = [pytest.mark.small_layers, pytest.mark.usefixtures("no_grad")]


@pytest.fixture(params=["stand-in", "A1111"])
def sdp(request, monkeypatch):
    if request.param == "A1111":
        return a1111_code.sdp(os.environ.get("SD_WEBUI_DIR") or pytest.skip("needs SD_WEBUI_DIR"))
    return a1111_code.stand_in_for_sdp(monkeypatch)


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


class ForksAttention(nn.Module):
    def forward(self, x, context=None, transformer_options=None):
        source = x if context is None else context
        return self.to_out(attention_function(self.to_q(x), self.to_k(source), self.to_v(source), self.heads, None))


def attention_function(q, k, v, heads, mask):
    return (q @ k.mT / heads).softmax(-1) @ v


class ForksBlock(nn.Module):
    def forward(self, x, context=None, transformer_options=None):
        patches = [
            *transformer_options["patches"].get("attn2_output_patch", ()),
            *transformer_options["patches_replace"].values(),
        ]
        x = self.attn1(self.norm1(x)) + x
        x = functools.reduce(lambda h, patch: patch(h), patches, self.attn2(self.norm2(x), context)) + x
        return self.ff(self.norm3(x)) + x


@pytest.mark.parametrize("patch", [None, "output_block_patch", "attn2_output_patch", "replace"])
def test_a_forks_block_runs_itself_for_a_patch_of_its_own(patch, monkeypatch):
    model = models.library("ldm", "attention").SpatialTransformer(32, 2, 16, context_dim=32, use_checkpoint=False)
    (block,) = models.seeded(model).transformer_blocks
    stock = models.imported(ROOT / "tests/support/fork_classes.py", "backend.nn.unet").SpatialTransformer
    model.__class__ = stock
    models.know(monkeypatch, "spatial transformer", stock.forward, "Forge")
    block.__class__, block.attn1.__class__, block.attn2.__class__ = ForksBlock, ForksAttention, ForksAttention
    models.know(monkeypatch, "transformer steps", ForksBlock.forward, "reForge")
    models.know(monkeypatch, "attention", ForksAttention.forward, "Forge")
    options = {"patches": {patch: [torch.neg]}, "patches_replace": {"attn2": torch.neg} if patch == "replace" else {}}
    x, context, called, call = torch.randn(2, 32, 3, 2), torch.randn(2, 5, 32), [], nn.Module.__call__
    expected = model(x, context, options)
    walk.patch(model, Options(channels_last=True, fuse=True))
    monkeypatch.setattr(nn.Module, "__call__", lambda self, *a, **k: called.append(self) or call(self, *a, **k))
    models.assert_same(model(x, context, options), expected)
    assert (block in called) == (block.attn1.to_q in called) == (patch in ("attn2_output_patch", "replace"))
