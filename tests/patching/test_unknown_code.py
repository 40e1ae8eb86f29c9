"""Code that we do not know sees what stock would show it, and every write to a weight reaches the result."""

import copy
import functools
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from diffusers import UNet2DConditionModel
from safetensors.torch import save
from torch import nn
from torch.nn import functional

from lib_patch import apply, remove
from lib_patch.ops.attention import ATTENTION
from lib_patch.ops.convolution import packs
from lib_patch.patching import filters, layout_guard
from support import models
from support.models import assert_same
from support.reference import is_channels_last

pytestmark = [pytest.mark.small_layers, pytest.mark.usefixtures("no_grad")]
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(autouse=True)
def in_full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def twins(build, device="cpu"):
    stock, inputs = build()
    apply(patched := copy.deepcopy(stock.to(device)), channels_last=True)
    inputs = [x.to(device) for x in inputs]
    patched(*inputs)
    return patched, stock, inputs


def in_diffusers():
    blocks = {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "up_block_types": ("UpBlock2D",) * 2}
    model = UNet2DConditionModel(block_out_channels=(32, 64), layers_per_block=1, cross_attention_dim=16, **blocks)
    model = copy.deepcopy(model)  # an older diffusers shares one SiLU among all models
    return models.seeded(model), (torch.randn(2, 4, 8, 12), torch.tensor([10.0, 500.0]), torch.randn(2, 5, 16))


def with_views(self, x, context=None):
    """This imitates A1111's transformer, after which stock's own pictures are channels-last."""
    tokens = self.proj_in(self.norm(x)).permute(0, 2, 3, 1).flatten(1, 2)
    for block in self.transformer_blocks:
        tokens = block(tokens, context=context)
    return self.proj_out(tokens.view(len(x), *x.shape[2:], -1).permute(0, 3, 1, 2)) + x


def places(model, patch, edit):
    def after(own):
        return lambda *args, **kwargs: edit(own(*args, **kwargs))

    block = [layer for layer in model.modules() if type(layer).__name__ in ("ResBlock", "ResnetBlock2D")][2]
    norm, conv = (next(m for m in block.modules() if isinstance(m, kind)) for kind in (nn.GroupNorm, nn.Conv2d))
    return {
        "a hook": lambda: block.register_forward_hook(lambda _, __, y: edit(y)),
        "a hook on a norm": lambda: norm.register_forward_hook(lambda _, __, y: edit(y)),
        "a hook before": lambda: conv.register_forward_pre_hook(lambda _, args: (edit(args[0]),)),
        "a layer's forward": lambda: patch.setattr(block, "forward", after(block.forward)),
        "a class's forward": lambda: patch.setattr(
            nn.Conv2d, "forward", lambda s, x, f=nn.Conv2d.forward: f(s, edit(x))
        ),
        "torch's function": lambda: patch.setattr(functional, "conv2d", after(functional.conv2d)),
        "a name in the model": lambda: patch.setattr(torch, "cat", functools.partial(after(torch.cat))),
    }


@each_device
@pytest.mark.parametrize("build", [models.unet, "with views", in_diffusers])
def test_unknown_code_gets_stocks_strides_dtype_and_noise(build, device, monkeypatch):
    def edit(y):
        seen.append((type(y), y.dtype, y.stride()[1:]))
        return y + 0.1 * torch.randn_like(y) if y.dim() == 4 else y

    if build == "with views":
        build, cls = models.unet, models.library("ldm", "attention").SpatialTransformer
        models.know(monkeypatch, "spatial transformer", with_views, "ldm")
        monkeypatch.setattr(cls, "forward", with_views)
    patched, stock, inputs = twins(build, device)
    for name in list(places(stock, monkeypatch, edit))[: 6 if build is in_diffusers else 7]:
        found = []
        for model in (patched, stock):
            with monkeypatch.context() as patch, torch.autocast("cuda", enabled=device == "cuda"):
                handle, seen = places(model, patch, edit)[name](), []
                torch.manual_seed(0)
                y = model(*inputs)
                found.append((y if torch.is_tensor(y) else y.sample, seen))
                handle and handle.remove()
            for layer in model.modules():
                vars(layer).pop("forward", None)
        assert found[0][1] == found[1][1] != [], name
        assert (found[0][0] - found[1][0]).norm() < (1e-4 if device == "cpu" else 1e-2) * found[1][0].norm(), name


def test_the_layout_is_lost_only_while_unknown_code_gets_pictures(kernel_calls, monkeypatch):
    def runs_channels_last():
        kernel_calls.clear()
        model(*inputs)
        return all(is_channels_last(call.x) for call in kernel_calls)

    def hook(*_):
        pass

    model, _, inputs = twins(models.unet)
    model.middle_block[1].transformer_blocks[0].attn2.register_forward_hook(hook)
    assert runs_channels_last()
    handle = model.middle_block.register_forward_hook(hook)
    assert not runs_channels_last()
    assert f"hook in {__name__}" in str(apply(model).rules)
    models.know(monkeypatch, "neighbour", hook, "neighbours")
    assert runs_channels_last()
    handle.remove()
    assert model.input_blocks[0](inputs[0], None).is_contiguous(), "called from outside the model's call"
    assert layout_guard.thread.calls == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_no_tensor_of_another_class_is_seen_or_kept(dtype, monkeypatch):
    if dtype is torch.float16 and torch.__version__ < "2.3":
        pytest.skip("this torch lacks half operations on the CPU")
    model, (x, steps, context), kinds = *in_diffusers(), set()
    apply(model.to(dtype))
    for layer in model.modules():
        layer.register_forward_hook(lambda _, args, y: kinds.update(type(t) for t in (*args, y) if torch.is_tensor(t)))
    for cls in (nn.GroupNorm, nn.Conv2d, nn.Linear):
        monkeypatch.setattr(cls, "forward", lambda self, x, own=cls.forward: kinds.add(type(x)) or own(self, x))
    model(x.to(dtype).repeat(1, 1, 2, 2), steps, context.to(dtype))
    assert kinds == {torch.Tensor}


@pytest.mark.parametrize("name", ["rearrange", "F.gelu", "checkpoint"])
def test_a_name_that_known_code_looks_up_is_followed(name, monkeypatch):
    patched, stock, inputs = twins(models.unet)
    before, owner = stock(*inputs), functional if name == "F.gelu" else models.library("ldm", "attention")
    monkeypatch.setattr(owner, name := name.removeprefix("F."), models.doubled(getattr(owner, name)))
    assert (stock(*inputs) - before).abs().max() > 0.01
    torch.testing.assert_close(patched(*inputs), stock(*inputs), rtol=1e-3, atol=1e-3)


def alias_across_state_dict(model, conv, call):
    kept = conv.weight.data
    call(), save(model.state_dict()), call()
    kept.mul_(2)


def parameter_held(model, conv, call):
    kept = conv.weight
    call()
    kept.data.view(-1)[::7] += 0.1


def as_one_vector(model, conv, call):
    vector = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(vector, model.parameters())
    call()
    vector.mul_(0.9)


WRITES = {
    "an alias across state_dict": alias_across_state_dict,
    "a parameter that is held": parameter_held,
    "one vector": as_one_vector,
    "state_dict": lambda model, conv, call: [entry.mul_(0.9) for entry in (model.state_dict(), call())[0].values()],
    "a new parameter": lambda model, conv, call: setattr(conv, "weight", nn.Parameter(conv.weight.flip(2))),
    "a cast": lambda model, conv, call: model.bfloat16().float(),
}


@each_device
@pytest.mark.parametrize("build", [models.unet, lambda: models.vae("Decoder")], ids=["unet", "vae"])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_reaches_the_result(write, build, device):
    patched, stock, inputs = twins(build, device)
    before = stock(*inputs)
    for model in (patched, stock):
        conv = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)][1]
        assert filters.peek(conv).is_contiguous() == (model is stock or device == "cpu")
        write(model, conv, functools.partial(model, *inputs))
    assert not torch.allclose(stock(*inputs), before, atol=1e-4)
    assert_same(patched(*inputs), stock(*inputs))
    assert save(copy.deepcopy(patched).state_dict()) == save(copy.deepcopy(stock).state_dict())


@pytest.mark.gpu
def test_converted_filters_are_pickled_and_removed_as_stocks():
    patched, stock, inputs = twins(models.unet, "cuda")
    assert b"filters" not in pickle.dumps(patched)
    assert filters.peek(patched.out[2]).is_contiguous()
    patched(*inputs)
    remove(patched)
    assert {type(layer._parameters) for layer in patched.modules()} <= {dict, type(stock._parameters)}
    assert torch.equal(patched(*inputs), stock(*inputs))


@pytest.mark.filterwarnings("ignore")
def test_converted_filters_are_compiled(monkeypatch):
    model, x = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Tanh()), torch.randn(1, 4, 6, 6)
    expected = model(x)
    monkeypatch.setattr(filters, "_may_convert", lambda _: True)  # as on a card
    assert filters.borrow(model[0], sys._getframe())
    filters.give_back(model[0])
    assert_same(torch.compile(model, backend="aot_eager", fullgraph=True)(x), expected)
    assert_same(torch.jit.trace(model, x)(x), expected)


@pytest.mark.parametrize("write", [lambda w: w.data[3, 5].add_(1), lambda w: w.detach().numpy()[3, 5].__iadd__(1)])
def test_a_write_to_part_of_a_packed_weight(write):
    conv, x = nn.Conv2d(256, 256, 3, stride=2), torch.randn(1, 256, 16, 16)
    apply(conv, pack=True)
    conv(x)
    assert packs.size(conv)
    write(conv.weight)
    models.assert_as_stock(conv, [x])


@each_device
@pytest.mark.parametrize("build", [models.unet, lambda: models.vae("Decoder")], ids=["unet", "vae"])
def test_state_dict_in_one_thread_while_two_others_run(build, device):
    def autosave():
        while not is_done.wait(0.002):
            assert all(entry.is_contiguous() for entry in patched.state_dict().values())

    (patched, stock, inputs), is_done = twins(build, device), threading.Event()
    with ThreadPoolExecutor(3) as pool:
        saving = pool.submit(autosave)
        try:
            results = list(pool.map(torch.no_grad()(lambda _: patched(*inputs)), range(12)))
        finally:
            is_done.set()
    saving.result()
    assert_same(results, [stock(*inputs)] * 12)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6, nn.Hardtanh, nn.Hardsigmoid, nn.Hardswish, nn.LeakyReLU])
@pytest.mark.parametrize("stride", [1, 2], ids=["Winograd", "oneDNN"])
def test_a_nan_is_where_stock_has_it(stride, activation, bad, engine_calls):
    model, x = nn.Sequential(nn.Conv2d(128, 128, 3, stride, 1), activation()), torch.randn(1, 128, 24, 24)
    x[0, 7, 9, 9] = bad
    expected = model(x)
    apply(model, pack=True)
    torch.testing.assert_close(model(x), expected, rtol=1e-4, atol=3e-5, equal_nan=True)
    assert engine_calls


def test_attention_that_overflows_gives_stocks_nan():
    q, k, v = torch.randn(3, 1, 1, 1024, 16)
    q[0, 0, 5], k[0, 0, 9] = 3e38, 3e38
    expected = functional.scaled_dot_product_attention(q, k, v)
    torch.testing.assert_close(ATTENTION.run("auto", (q, k, v)), expected, equal_nan=True)
    assert expected.isnan().any()


def test_a_report_without_fusing_has_no_fused_block():
    rows = {row["rule"]: row["taken"] for row in apply(models.unet()[0], fuse=False).rules}
    assert rows["transformer block"] == rows["UNet block"] == rows["GEGLU"] == 0
