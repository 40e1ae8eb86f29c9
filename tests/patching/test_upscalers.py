"""spandrel's models, untiled, against the model on the whole picture."""

import copy

import pytest
import torch
from torch import nn

from lib_patch import apply, record, remove, runner
from lib_patch.cli.bench.libraries import esrgan
from lib_patch.record import calls, graph, products
from lib_patch.runtime import shortage
from support.upscalers import BUILDERS, Upscaler

pytestmark = pytest.mark.usefixtures("no_grad")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def levels(a, b):
    assert a.shape == b.shape
    return (a.cpu().float() - b.cpu().float()).abs().mean().item() * 255


@pytest.fixture(autouse=True)
def _exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", BUILDERS)
def test_every_rung_gives_the_whole_picture(name, device):
    upscaler, x = Upscaler(name), torch.rand(1, 3, 37, 23)
    expected = upscaler(x)
    assert expected.std() > 0.02
    upscaler.to(device)
    assert levels(y := runner.upscale(upscaler.model, upscaler, x.to(device)), expected) < 0.01
    assert (type(y), y.device.type) == (torch.Tensor, "cpu")
    options = record.Options(channels_last=True, rung=record.Rung(by_samples=True, parks=True, pixels=300))
    assert levels(record.run_local(upscaler, x.to(device), options), expected) < 0.01
    if device != "cpu" or torch.__version__ >= "2.3":  # an older one lacks half operations on the CPU
        assert levels(record.run_local(upscaler.half(), x.to(device).half(), options), expected) < 0.3


def test_the_cpu_reads_a_dense_block_where_it_lies(monkeypatch):
    model, x, copied = esrgan()(num_blocks=1).eval(), torch.rand(1, 3, 150, 61), []
    expected, own = model(x), graph.side_by_side

    def watched(parts):
        (node := own(parts)).function = lambda *some: copied.append(1) or torch.cat(some, 1)
        return node

    monkeypatch.setattr(calls, "side_by_side", watched)
    options = record.Options(channels_last=True, rung=record.Rung(pixels=61 * 50))
    assert (levels(record.run_local(model, x, options), expected) < 0.01, copied) == (True, [])
    assert levels(record.run_local(model, x, options._replace(backend="naive")), expected) < 0.01
    assert copied


@pytest.mark.parametrize("name", BUILDERS)
def test_a_texture_still_tiles(name):
    upscaler, x = Upscaler(name), torch.rand(1, 3, 20, 16)
    y, rolled = (runner.upscale(upscaler.model, upscaler, each, wraps=True) for each in (x, x.roll((6, 4), (2, 3))))
    assert levels(rolled, y.roll((6 * upscaler.scale, 4 * upscaler.scale), (2, 3))) < 0.01
    options = record.Options(wraps=True, rung=record.Rung(pixels=100))
    assert levels(record.run_local(upscaler, x, options), y) < 0.01
    for layer in upscaler.model.modules():
        layer.padding_mode = "circular"
    assert levels(y, upscaler(x)) < 0.01


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (nn.AdaptiveAvgPool2d(1), "adaptive_avg_pool2d"),
        (nn.GroupNorm(1, 4), "whole picture"),
        (nn.Softmax(-1), "whole picture"),
        (nn.Flatten(2), "whole picture"),
    ],
)
def test_any_other_model_is_refused_before_any_work(step, reason, monkeypatch):
    monkeypatch.delattr(products.Conv, "compute")
    model = nn.Sequential(nn.Conv2d(3, 4, 3), step, nn.Tanh())
    with pytest.raises(runner.Refusal, match=reason):
        runner.upscale(model, model, torch.rand(1, 3, 8, 8))


def test_a_result_that_ram_cannot_hold_is_refused(monkeypatch):
    upscaler = Upscaler("Compact 3x")
    monkeypatch.setattr(shortage, "room", lambda _: shortage.Room(5e7, 5e7, "RAM"))
    with pytest.raises(torch.cuda.OutOfMemoryError, match="at least 108 MB, and RAM has 50 MB"):
        runner.upscale(upscaler, upscaler, torch.rand(1, 3, 1000, 1000))


def test_apply_with_low_memory():
    model, x, told = Upscaler("ESRGAN").model, torch.rand(2, 3, 9, 12), []
    stock = copy.deepcopy(model)
    apply(model, low_memory=True, progress=told.append)
    assert levels(y := model(x), stock(x)) < 0.01
    assert (y.is_contiguous(), told[-1], told == sorted(told)) == (True, 1, True)
    apply(model, low_memory=True, progress=lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(x)
    model.model[0].register_forward_hook(lambda _, __, y: y / y.std())  # which needs the whole picture
    stock.model[0].register_forward_hook(lambda _, __, y: y / y.std())
    assert levels(model(x), stock(x)) < 0.01
    remove(model)
    assert type(model) is type(stock)
