"""Blocks fuse when that changes nothing, and give the stock result whatever has been done to them."""

import functools
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

from lib_patch import apply
from support import models
from support.models import EDITS, assert_as_stock, assert_same, doubled

pytestmark = [pytest.mark.small_layers, pytest.mark.usefixtures("no_grad")]
each_block = pytest.mark.parametrize("build", [models.res_block, models.resnet_block])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@each_block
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
    assert apply(block).fused_blocks == 0
    assert_as_stock(block, inputs)
    assert [call.silu for call in kernel_calls] == [False] * 4


CHAINS = {
    "adds a second norm": lambda stock, self, x: stock(self, x) + functional.group_norm(x, 32),
    "scales the result": lambda stock, self, x: stock(self, x) * 2,
    "scales it in place": lambda stock, self, x: stock(self, x).mul_(2),
    "changes the input": lambda stock, self, x: stock(self, x.tanh()),
    "changes the input afterwards": lambda stock, self, x: [stock(self, h := x.clone()), h.zero_()][0] + 1,
    "reads the shapes": lambda stock, self, x: stock(self, x).view(x.shape),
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
    assert [call.x.dim() for call in kernel_calls] == [5, 5], "it should cost no wasted attempt"
    assert_as_stock(block, inputs)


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


def test_another_activation():
    block, inputs = models.res_block()
    apply(block)
    block.out_layers[1] = nn.ReLU()
    assert_as_stock(block, inputs)

    block, inputs = models.resnet_block()
    apply(block)
    block.nonlinearity = nn.ReLU()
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


@each_block
def test_a_chain_runs_once_and_what_it_keeps_has_stock_values(build, monkeypatch):
    block, inputs = build()
    kept, stock = [], nn.GroupNorm.forward

    def keeping(self, x):
        kept.extend([x, y := stock(self, x)])
        return y

    monkeypatch.setattr(nn.GroupNorm, "forward", keeping)
    expected = block(*inputs)
    apply(block)
    assert_same(block(*inputs), expected)
    assert len(kept) == 8
    assert_same([tensor.clone() for tensor in kept[4:]], kept[:4])


@pytest.mark.parametrize("build", [models.unet, lambda: models.vae("Decoder")])
@pytest.mark.parametrize("name", ["silu", "interpolate", "gelu", "group_norm", "conv2d", "linear", "pad"])
def test_a_function_replaced_after_apply(build, name, monkeypatch):
    model, inputs = build()
    apply(model)
    stock = getattr(functional, name)
    monkeypatch.setattr(functional, name, functools.wraps(stock)(lambda *a, **k: 1.1 * stock(*a, **k)))
    assert_as_stock(model, inputs)


def test_one_timestep_for_a_batch_of_two():
    model, (x, timesteps, context) = models.unet()
    apply(model)
    assert_as_stock(model, (x, timesteps[:1], context))


@pytest.mark.parametrize(
    ("old", "new", "fuses"),
    [("(x) + h\n", "(x)+(h)  # the residual\n", True), ("(x) + h\n", "(x) + h / 2\n", False)],
)
def test_a_block_is_known_by_its_formula(old, new, fuses, tmp_path):
    source = Path(models.library("ldm", "diffusionmodules.openaimodel").__file__).read_text()
    assert old in source
    (file := tmp_path / "fork.py").write_text(source.replace(old, new))
    block, inputs = models.res_block()
    block.__class__ = models.imported(file, "fork").ResBlock
    assert apply(block).fused_blocks == fuses
    assert_as_stock(block, inputs)


def test_a_file_changed_since_its_import_proves_nothing(tmp_path):
    source = Path(models.library("ldm", "diffusionmodules.openaimodel").__file__).read_text()
    (file := tmp_path / "fork.py").write_text(source.replace("(x) + h\n", "(x) - h\n"))
    block, _ = models.res_block()
    block.__class__ = models.imported(file, "fork").ResBlock
    file.write_text(source)
    assert apply(block).fused_blocks == 0
