"""Blocks fuse when that changes nothing, and give the stock result whatever has been done to them."""

import functools

import models
import pytest
import torch
from models import assert_same
from torch import nn
from torch.nn import functional

from lib_patch import apply, remove

pytestmark = pytest.mark.usefixtures("no_grad")
each_block = pytest.mark.parametrize("build", [models.res_block, models.resnet_block])


def assert_as_stock(block, inputs):
    results = [block(*inputs), block(*inputs)]
    remove(block)
    assert_same(results[0], block(*inputs))
    assert torch.equal(*results)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "build", [models.res_block, models.resnet_block, lambda: models.resnet_block(conv_shortcut=True)]
)
def test_silu_and_embedding_are_fused(build, mode, kernel_calls):
    block, inputs = build()
    apply(block)
    with mode():
        block(*inputs)
    assert [(call.silu, call.add is not None) for call in kernel_calls] == [(True, False), (True, True)]
    assert_as_stock(block, inputs)


@each_block
def test_a_norm_called_alone_gives_no_silu(build):
    block, (x, _) = build()
    apply(block)
    norm = next(layer for layer in block.modules() if isinstance(layer, nn.GroupNorm))
    assert_same(norm(x), functional.group_norm(x, 32, norm.weight, norm.bias, norm.eps))


@pytest.mark.parametrize("variant", ["use_scale_shift_norm", "up", "down"])
def test_variants_stay_unfused(variant, kernel_calls):
    block, inputs = models.res_block(**{variant: True})
    apply(block)
    assert_as_stock(block, inputs)
    assert [call.silu for call in kernel_calls] == [False] * 4


CHAINS = {
    "adds a second norm": lambda stock, self, x: stock(self, x) + functional.group_norm(x, 32),
    "scales the result": lambda stock, self, x: stock(self, x) * 2,
    "scales it in place": lambda stock, self, x: stock(self, x).mul_(2),
    "changes the input": lambda stock, self, x: stock(self, x.tanh()),
    "skips the norm": lambda stock, self, x: x,
}


@each_block
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)
def test_chain_that_does_more_than_normalise(build, chain, mode, monkeypatch):
    block, inputs = build()
    apply(block)
    stock = nn.GroupNorm.forward
    monkeypatch.setattr(nn.GroupNorm, "forward", lambda self, x: chain(stock, self, x))
    with mode():
        assert_as_stock(block, inputs)


def test_groupnorm32_wrapped_to_regroup_frames(monkeypatch, kernel_calls):
    block, inputs = models.res_block()
    cls = type(block.in_layers[0])
    plain, stock = block(*inputs), cls.forward
    apply(block)
    monkeypatch.setattr(cls, "forward", lambda self, x: stock(self, x.transpose(0, 1)[None])[0].transpose(0, 1))
    assert not torch.allclose(block(*inputs), plain, atol=1e-2)
    kernel_calls.clear()
    block(*inputs)
    assert [call.x.dim() for call in kernel_calls] == [5, 5], "a known regrouping should cost no wasted attempt"
    assert_as_stock(block, inputs)


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


EDITS = {
    "hook": lambda layer: layer.register_forward_hook(lambda layer, inputs, output: 2 * output),
    "pre-hook": lambda layer: layer.register_forward_pre_hook(lambda layer, inputs: (inputs[0].tanh(), *inputs[1:])),
    "forward": lambda layer: setattr(layer, "forward", doubled(layer.forward)),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize(
    "name", ["in_layers", "in_layers.0", "in_layers.1", "out_layers.0", "out_layers.3", "norm2", ""]
)
def test_edited_layer(name, edit):
    block, inputs = models.resnet_block() if name in ("norm2", "") else models.res_block()
    apply(block)
    edit(block.get_submodule(name))
    assert_as_stock(block, inputs)


def test_global_hook():
    block, inputs = models.res_block()
    apply(block)
    with nn.modules.module.register_module_forward_hook(lambda layer, inputs, output: 1.1 * output):
        assert_as_stock(block, inputs)


def test_another_activation(monkeypatch):
    block, inputs = models.res_block()
    apply(block)
    block.out_layers[1] = nn.ReLU()
    assert_as_stock(block, inputs)

    block, inputs = models.resnet_block()
    apply(block)
    monkeypatch.setattr(models.library("ldm", "diffusionmodules.model"), "nonlinearity", functional.relu)
    assert_as_stock(block, inputs)


@pytest.mark.parametrize(
    ("file", "name", "method"),
    [
        ("diffusionmodules.openaimodel", "ResBlock", "_forward"),
        ("diffusionmodules.openaimodel", "ResBlock", "forward"),
        ("diffusionmodules.model", "ResnetBlock", "forward"),
        ("attention", "SpatialTransformer", "forward"),
    ],
)
def test_method_replaced_on_the_class(file, name, method, monkeypatch):
    model, inputs = models.vae("Decoder") if name == "ResnetBlock" else models.unet()
    apply(model)
    cls = getattr(models.library("ldm", file), name)
    monkeypatch.setattr(cls, method, doubled(getattr(cls, method)))
    assert_as_stock(model, inputs)
