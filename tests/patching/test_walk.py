"""Test `apply` and `remove` on real ldm and sgm models."""

import copy
import gc
import pickle
import sys
import weakref

import pytest
import torch
from torch import nn

import lib_patch
from lib_patch import CLGroupNorm, apply, remove
from lib_patch.patching.rules import layers
from support import models
from support.models import assert_same, each_model, snapshot

pytestmark = [pytest.mark.small_layers, pytest.mark.usefixtures("no_grad")]


@each_model
def test_same_output_with_every_norm_on_the_kernel(build, kernel_calls):
    model, inputs = build()
    expected = model(*inputs)
    report = apply(model)
    assert_same(model(*inputs), expected)
    assert report.norms == len(kernel_calls) == sum(isinstance(layer, nn.GroupNorm) for layer in model.modules())
    assert sum(call.silu for call in kernel_calls) == 2 * report.fused_blocks + 1


@each_model
def test_twice_equals_once_and_remove_gives_stock_bits(build):
    model, inputs = build()
    stock, stock_state, torch_kernel = model(*inputs), snapshot(model), torch.group_norm
    report, once, patched_state = apply(model), model(*inputs), snapshot(model)
    assert apply(model) == report
    assert torch.equal(model(*inputs), once)
    assert snapshot(model) == patched_state
    remove(model)
    remove(model)
    assert snapshot(model) == stock_state
    assert torch.group_norm is torch_kernel
    assert torch.equal(model(*inputs), stock)


def test_new_options_replace_the_old(kernel_calls):
    model, inputs = models.unet()
    expected = model(*inputs)
    apply(model)
    report = apply(model, backend="naive", channels_last=False, fuse=False)
    assert (report.fused_blocks, report.channels_last) == (0, False)
    assert all(parameter.is_contiguous() for parameter in model.parameters())
    assert_same(model(*inputs), expected)
    assert kernel_calls == []


def test_a_model_that_was_channels_last_stays_so():
    model, inputs = models.unet()
    stock_state, stock = snapshot(model.to(memory_format=torch.channels_last)), model(*inputs)
    apply(model)
    assert model(*inputs).stride() == stock.stride()
    remove(model)
    assert snapshot(model) == stock_state


def test_other_devices_keep_their_layout():
    assert not apply(models.unet()[0].to("meta")).channels_last


def test_vae_changes_dtype_between_calls():
    model, (z,) = models.vae("Decoder")
    expected = model(z)
    apply(model)
    old_torch = torch.__version__ < "2.2"  # no fp16 convolution on the CPU
    for dtype in (torch.float32, torch.bfloat16) if old_torch else (torch.float16, torch.float32, torch.bfloat16):
        y = model.to(dtype)(z.to(dtype))
        assert y.dtype == dtype
        assert (y - expected).abs().mean() < 0.02


@pytest.mark.parametrize("checkpointing", [False, True])
def test_training(checkpointing):
    model, (x, *rest) = models.unet(use_checkpoint=checkpointing)

    @torch.enable_grad()
    def gradients():
        model.zero_grad()
        model(x.clone().requires_grad_(), *rest).square().mean().backward()
        return [parameter.grad for parameter in model.parameters()]

    expected = gradients()
    with torch.inference_mode():  # as some hosts load their models
        apply(model)
    torch.testing.assert_close(gradients(), expected, rtol=1e-3, atol=1e-6, check_stride=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_independent(duplicate):
    model, inputs = models.unet()
    stock, stock_layers = model(*inputs), snapshot(model)[0]
    apply(model)
    patched, twin = model(*inputs), duplicate(model)
    assert torch.equal(twin(*inputs), patched)
    remove(twin)
    assert snapshot(twin)[0] == stock_layers
    assert torch.equal(twin(*inputs), stock)
    assert torch.equal(model(*inputs), patched)


def test_a_patched_model_is_freed_without_the_collector():
    model, inputs = models.unet()
    apply(model)
    model(*inputs)
    layers = [weakref.ref(layer) for layer in model.modules()]
    gc.disable()
    try:
        del model
        assert all(layer() is None for layer in layers)
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore")
def test_tracing_and_compiling():
    block, inputs = models.res_block()
    expected = block(*inputs)
    apply(block)
    if hasattr(torch.jit, "trace"):
        assert_same(torch.jit.trace(block, [torch.randn_like(t) for t in inputs])(*inputs), expected)
    if sys.platform != "win32":  # where torch 2.1 has no compiler
        assert_same(torch.compile(block, backend="eager")(*inputs), expected)


def test_failure_leaves_the_model_stock(monkeypatch):
    model, inputs = models.unet()
    stock, stock_state, make = model(*inputs), snapshot(model), layers.RULE.make

    def fail_at_the_end(conv):
        if conv is model.input_blocks[0][0]:
            raise MemoryError
        make(conv)

    monkeypatch.setattr(layers.RULE, "make", fail_at_the_end)
    with pytest.raises(MemoryError):
        apply(model)
    assert snapshot(model) == stock_state
    assert torch.equal(model(*inputs), stock)


def test_only_norms_that_we_know_are_swapped():
    class Conditional(nn.GroupNorm):
        def forward(self, x, scale):
            return super().forward(x) * scale

    model = nn.ModuleList([nn.GroupNorm(2, 4), Conditional(2, 4), CLGroupNorm(2, 4)])
    assert apply(model).norms == 2
    assert [type(layer) for layer in model] == [CLGroupNorm, Conditional, CLGroupNorm]
    remove(model)
    assert [type(layer) for layer in model] == [nn.GroupNorm, Conditional, CLGroupNorm]


@pytest.mark.parametrize("name", ["model", "backend", "channels_last", "fuse", "pack"])
def test_bad_arguments_are_named(name):
    with pytest.raises((TypeError, ValueError), match=f"^{name}"):
        apply(**{"model": nn.Identity(), name: "yes"})


def test_public_names():
    assert lib_patch.__all__ == ["CLGroupNorm", "Report", "apply", "ops", "remove"]
    assert (
        " ".join(lib_patch.ops.__all__) == "fused_leaky_relu group_norm local_response_norm resample rms_norm upfirdn2d"
    )
