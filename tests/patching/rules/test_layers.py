"""A packed layer never uses a stale weight, and is stock to everything but the clock."""

import copy
import gc
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from lib_patch import apply, remove
from lib_patch.ops.convolution import engines, linear, packs, winograd
from lib_patch.runtime import torch_compat
from lib_patch.runtime.cpu import identity
from support import models
from support.models import assert_same

pytestmark = [pytest.mark.small_layers, pytest.mark.usefixtures("no_grad")]
LAYERS = {
    "1x1": lambda: (nn.Conv2d(8, 8, 1), torch.randn(2, 8, 3, 5).contiguous(memory_format=torch.channels_last)),
    "3x3": lambda: (nn.Conv2d(24, 24, 3, padding=1), torch.randn(2, 24, 6, 5)),
    "winograd": lambda: (nn.Conv2d(64, 64, 3, padding=1), torch.randn(1, 64, 33, 34)),
    "few pixels": lambda: (nn.Conv2d(416, 384, 3, padding=1), torch.randn(1, 416, 2, 2)),
    "transposed": lambda: (nn.ConvTranspose2d(24, 8, 4, 2, 1), torch.randn(2, 24, 6, 5)),
    "linear": lambda: (nn.Linear(48, 40), torch.randn(2, 3, 48)),
    "large linear": lambda: (nn.Linear(512, 512), torch.randn(2, 130, 512)),
}
OUR_KERNELS = {"winograd": winograd, "large linear": linear, "few pixels": linear}
each_packed_layer = pytest.mark.parametrize("build", [LAYERS[name] for name in ("1x1", "3x3", "transposed")])
each_layer = pytest.mark.parametrize("build", LAYERS.values(), ids=LAYERS)
CHANGES = {
    "copy_": lambda layer, new: layer.weight.copy_(new),
    "data.copy_": lambda layer, new: layer.weight.data.copy_(new),
    "data": lambda layer, new: setattr(layer.weight, "data", new),
    "Parameter": lambda layer, new: setattr(layer, "weight", nn.Parameter(new)),
    "load_state_dict": lambda layer, new: layer.load_state_dict({"weight": new}, strict=False),
    "one element": lambda layer, new: layer.weight[1, 1].add_(1),
    "bias": lambda layer, new: layer.bias.data.add_(1),
}


@pytest.fixture(autouse=True)
def _linear_layers_go_to_onednn(monkeypatch):
    monkeypatch.setattr(identity, "is_amd", lambda: True)


def stock(model, *inputs):
    remove(twin := copy.deepcopy(model))
    return twin(*inputs)


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize(("name", "engine"), OUR_KERNELS.items())
def test_our_kernels_read_the_parameter_itself(name, engine, pack, engine_calls):
    layer, x = LAYERS[name]()
    apply(layer, pack=pack)
    layer(x)
    layer.weight.data[1, 1] += 1  # which a pack would not notice
    assert_same(layer(x), stock(layer, x))
    assert ([call.engine for call in engine_calls], packs.size(layer)) == ([engine] * 2, 0)


@each_packed_layer
def test_packed_once_and_freed_by_remove(build, engine_calls):
    layer, x = build()
    expected = layer(x)
    assert apply(layer).packed_layers == 1
    y = layer(x)
    apply(layer)
    assert torch.equal(layer(x), y)
    assert_same(y, expected)
    assert engine_calls[0].packed is engine_calls[1].packed is not None
    assert packs.size(layer) == layer.weight.nbytes
    remove(layer)
    assert packs.size(layer) == 0
    assert torch.equal(layer(x), expected)


@each_layer
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_changed_weight(build, change, mode):
    with mode():
        layer, x = build()
        apply(model := nn.Sequential(layer, nn.ReLU()))
        before = model(x)
        change(layer, 2 * layer.weight)
        assert not torch.allclose(model(x), before)
        assert_same(model(x), stock(model, x))


@each_layer
@pytest.mark.parametrize("edit", [lambda w: w[1, 1].add_(1), lambda w: w[1].neg_(), lambda w: w[1].copy_(w[1].flip(0))])
def test_apply_finds_a_small_edit_through_data(build, edit):
    layer, x = build()
    apply(layer)
    layer(x)
    edit(layer.weight.data)
    apply(layer)
    assert_same(layer(x), stock(layer, x))


def test_a_reused_address():
    layer, x = LAYERS["3x3"]()
    apply(layer)
    values = layer.weight.numpy().copy()
    for _ in range(3):
        values[1, 1] += 1  # between the samples
        layer.weight = nn.Parameter(torch.from_numpy(values))
        assert_same(layer(x), stock(layer, x))


def test_lora_merged_inside_the_hosts_forward(monkeypatch):
    model, x, wanted = nn.Sequential(nn.Conv2d(1, 1, 1, bias=False), nn.ReLU()), torch.ones(1, 1, 1, 1), []
    original = nn.Conv2d.forward

    def merging(self, x):
        self.weight.fill_(wanted[-1])
        return original(self, x)

    apply(model)
    monkeypatch.setattr(nn.Conv2d, "forward", merging)
    for weight in (1, 2, 1):
        wanted.append(weight)
        assert model(x).item() == weight


@pytest.mark.parametrize(("channels", "side"), [(1, 3), (64, 32)])
def test_tiling_turned_on_after_packing(channels, side):
    conv, x = nn.Conv2d(channels, channels, 3, padding=1, bias=False), torch.ones(1, channels, side, side)
    conv.weight.fill_(1 / channels)
    apply(conv)
    for conv.padding_mode, corner in (("zeros", 4), ("circular", 9), ("zeros", 4)):
        assert conv(x)[0, 0, 0, 0].item() == pytest.approx(corner, rel=1e-5)


def test_another_size_gets_its_own_pack(engine_calls):
    conv, x = LAYERS["3x3"]()
    apply(conv)
    first, _, again = conv(x), conv(x[:1, :, :3]), conv(x)
    assert torch.equal(first, again)
    assert engine_calls[0].packed is not engine_calls[1].packed


@each_layer
@pytest.mark.parametrize("trained", ["input", "layer"])
def test_gradients(build, trained):
    layer, x = build()
    model = nn.Sequential(layer.requires_grad_(trained == "layer"), nn.Tanh())
    leaves = [x.requires_grad_()] if trained == "input" else list(layer.parameters())

    @torch.enable_grad()
    def gradients():
        return torch.autograd.grad(model(x).square().mean(), leaves)

    expected = gradients()
    apply(model)
    model(x)
    assert_same(gradients(), expected)


@each_packed_layer
def test_packs_go_with_their_model_and_keep_no_old_weight(build):
    layer, x = build()
    apply(layer)
    layer(x)
    old, pack = StorageWeakRef(layer.weight.untyped_storage()), weakref.ref(packs._packs[layer])
    gc.disable()
    try:
        layer.double()
        assert old.expired()
        del layer
        assert pack() is None
    finally:
        gc.enable()


def test_pack_false_frees_them():
    layer, x = LAYERS["3x3"]()
    apply(layer)
    y = layer(x)
    assert apply(layer, pack=False).packed_layers == 0
    assert_same(layer(x), y)
    assert packs.size(layer) == 0


def test_a_weight_made_for_each_call_is_not_packed():
    layer, x = LAYERS["3x3"]()
    expected = nn.utils.parametrizations.weight_norm(layer)(x)
    apply(layer)
    assert_same(layer(x), expected)
    assert packs.size(layer) == 0


def test_threads():
    model, inputs = models.unet()
    apply(model)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(lambda _: model(*inputs)), range(8)))
    assert all(torch.equal(y, results[0]) for y in results)
    assert_same(results[0], stock(model, *inputs))


@each_layer
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("reason", ["oneDNN off", "autocast", "bfloat16", "float64"])
def test_eager(build, reason, engine_calls):
    layer, x = build()
    dtype = getattr(torch, reason) if "float" in reason else torch.float32
    layer, x = layer.to(dtype), x.to(dtype)
    with torch.backends.mkldnn.flags(reason != "oneDNN off"), torch.autocast("cpu", enabled=reason == "autocast"):
        expected = layer(x)
        apply(layer, channels_last=False)
        assert torch.equal(layer(x), expected)
    assert engine_calls == []


def test_threads_whose_sizes_differ():
    conv, inputs = nn.Conv2d(160, 160, 3), [torch.randn(1, 160, side, side) for side in (9, 10, 14)]
    expected = [conv(x) for x in inputs]
    apply(conv)

    @torch.no_grad()
    def run(index):
        for _ in range(300):
            assert_same(conv(inputs[index]), expected[index])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, range(3)))


@each_layer
@pytest.mark.parametrize("negated", ["input", "weight", "bias"])
def test_a_lazily_negated_tensor(build, negated):
    layer, x = build()
    x = x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x
    if negated == "input":
        x = torch._neg_view(x)
    else:
        setattr(layer, negated, nn.Parameter(torch._neg_view(getattr(layer, negated))))
    expected = layer(x)
    apply(layer)
    assert_same(layer(x), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space")
def test_no_room_for_the_packs():
    code = """
import resource, psutil, torch, lib_patch
torch.set_grad_enabled(False)
model = torch.nn.Sequential(*(torch.nn.Conv2d(1272, 1272, 3, padding=1) for _ in range(6)))
x = torch.randn(1, 1272, 8, 8)
expected = model(x)
lib_patch.apply(warm := torch.nn.Conv2d(1272, 64, 3)), warm(x), lib_patch.apply(model)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 200 * 10**6, resource.RLIM_INFINITY))
for _ in range(2):
    torch.testing.assert_close(model(x), expected)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("FastNorm: there is too little memory for packed weights") == 1


def test_fewer_instructions():
    code = """
import torch, lib_patch
torch.set_grad_enabled(False)
for dtype, tolerance in ((torch.bfloat16, 0), (torch.float32, 1e-5)):
    layer, x = torch.nn.Linear(10, 1).to(dtype), torch.randn(4, 10).to(dtype)
    expected = layer(x)
    lib_patch.apply(layer)
    assert (layer(x) - expected).abs().max() <= tolerance
"""
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}, check=True)


def test_private_operators_that_have_changed(monkeypatch, caplog):
    layer, x = LAYERS["linear"]()
    expected = layer(x)
    apply(layer)
    monkeypatch.setitem(torch_compat.ONEDNN_OPERATORS, "linear", ("_renamed",) * 2)
    engines._works.cache_clear()
    try:
        assert all(torch.equal(layer(x), expected) for _ in range(2))
    finally:
        engines._works.cache_clear()
    assert ["oneDNN cannot run linear" in line for line in caplog.messages] == [True]


@each_layer
def test_bad_input_fails_as_stock(build):
    layer, x = build()
    for bad in (x[:, :5, :5] if x.dim() == 4 else x[..., :5], x.double(), x.flatten()):
        errors = []
        for patch in (remove, apply):
            patch(layer)
            with pytest.raises(RuntimeError) as error:
                layer(bad)
            errors.append(str(error.value))
        assert errors[0] == errors[1]
    assert layer(x[:0]).shape == stock(layer, x[:0]).shape
