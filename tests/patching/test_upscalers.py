"""spandrel's models give the same picture in strips as on the whole picture."""

import copy
import dataclasses

import pytest
import torch
from torch import nn
from torch.nn import functional

from lib_patch import apply, record, remove, runner
from lib_patch.cli.bench.libraries import esrgan, from_spandrel
from lib_patch.record import ladder
from lib_patch.record.nodes import convolution, moves
from lib_patch.runtime import shortage
from support import models, upscalers
from support.upscalers import BUILDERS, Upscaler

pytestmark = pytest.mark.usefixtures("no_grad")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def levels(a, b):
    assert a.shape == b.shape
    return (a.cpu().float() - b.cpu().float()).abs().mean().item() * 255


def _pixels(name, usual):
    return 5000 if "CUGAN" in name else usual  # it is wide, and pads its picture by 18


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
    options = record.Options(
        is_local=True, channels_last=True, rung=record.Rung(by_samples=True, parks=True, pixels=_pixels(name, 300))
    )
    assert levels(record.run_local(upscaler, x.to(device), options), expected) < 0.01
    if device != "cpu" or torch.__version__ >= "2.3":  # an older one lacks half operations on the CPU
        assert levels(record.run_local(upscaler.half(), x.to(device).half(), options), expected) < 0.3


def test_the_cpu_reads_a_dense_block_where_it_lies(monkeypatch):
    model, x, copied = esrgan()(num_blocks=1).eval(), torch.rand(1, 3, 150, 61), []
    expected, own = model(x), moves.Join.compute
    monkeypatch.setattr(moves.Join, "compute", lambda *arguments: copied.append(1) or own(*arguments))
    options = record.Options(is_local=True, channels_last=True, rung=record.Rung(pixels=61 * 50))
    assert (levels(record.run_local(model, x, options), expected) < 0.01, copied) == (True, [])
    assert levels(record.run_local(model, x, dataclasses.replace(options, backend="naive")), expected) < 0.01
    assert copied


@pytest.mark.parametrize("name", BUILDERS)
def test_a_texture_still_tiles(name):
    upscaler, x = Upscaler(name), torch.rand(1, 3, 24, 20)
    y, rolled = (runner.upscale(upscaler.model, upscaler, each, wraps=True) for each in (x, x.roll((6, 4), (2, 3))))
    assert levels(rolled, y.roll((6 * upscaler.scale, 4 * upscaler.scale), (2, 3))) < 0.01
    options = record.Options(is_local=True, wraps=True, rung=record.Rung(pixels=_pixels(name, 100)))
    assert levels(record.run_local(upscaler, x, options), y) < 0.01
    if "CUGAN" not in name:  # which pads by itself
        models.pad_with(upscaler, "circular")
        assert levels(y, upscaler(x)) < 0.01


@pytest.mark.parametrize(("scale", "size"), [(2, (34, 34)), (1, (42, 38)), (2, (33, 35))])
def test_a_texture_that_spandrel_would_pad_is_the_middle_of_its_repeats(scale, size):
    def descriptor(x):
        """It pads as spandrel's does."""
        height, width = x.shape[2:]
        y = model(functional.pad(x, (0, -width % 4, 0, -height % 4), "reflect"))
        return y[..., : height * scale, : width * scale]

    factor = 4 // scale
    model = upscalers.gentle(esrgan()(in_nc=3 * factor**2, num_blocks=1, num_filters=8, shuffle_factor=factor))
    x, (height, width) = torch.rand(1, 3, *size), (side * scale for side in size)
    expected = descriptor(x.repeat(1, 1, 11, 11))[..., 5 * height : 6 * height, 5 * width : 6 * width]
    assert levels(runner.upscale(model, descriptor, x, wraps=True), expected) < 0.01


@pytest.mark.parametrize("step", [nn.AdaptiveAvgPool2d(2), nn.InstanceNorm2d(4), nn.Flatten(2)])
def test_any_other_model_is_refused_before_any_work_and_is_not_tried_again(step, monkeypatch):
    monkeypatch.delattr(convolution.Conv, "compute")
    model, calls = nn.Sequential(nn.Conv2d(3, 4, 3), step, nn.Tanh()), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    for _ in range(2):
        with pytest.raises(runner.Refusal, match=r"^FastNorm cannot run Sequential without tiles$"):
            runner.upscale(model, model, torch.rand(1, 3, 8, 8))
    assert calls == [1]


def test_a_transformer_under_low_memory_runs_once_as_it_is(caplog):
    sizes = {"img_size": 8, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 4}
    model, x, kept = from_spandrel("SwinIR", "SwinIR").SwinIR(**sizes).eval(), torch.rand(1, 3, 8, 8), []
    model.conv_first.register_forward_hook(lambda _, __, y: y + 0.1 * torch.randn_like(y))
    model.conv_first.register_forward_hook(lambda _, __, y: kept.append(y))
    results = []
    for is_patched in (False, True, True):
        apply(model, low_memory=is_patched)
        torch.manual_seed(1)
        results.append(model(x))
    models.assert_same([*results[1:], *kept[1:]], [results[0]] * 2 + [kept[0]] * 2)
    assert ["SwinIR runs whole" in line for line in caplog.messages] == [True]


def test_a_write_to_the_input_reaches_it_under_apply_but_not_from_a_host():
    model, x = Upscaler("RCAN 2x").model, torch.rand(1, 3, 8, 8)
    expected, before = model(edited := x.clone()), x.clone()
    assert (levels(runner.upscale(model, model, x), expected) < 0.01, torch.equal(x, before)) == (True, True)
    apply(model, low_memory=True)
    models.assert_same([model(x), x], [expected, edited])
    assert not torch.equal(x, before)


def test_a_huge_picture_is_refused_before_it_is_planned(monkeypatch):
    model = Upscaler("Compact 3x").model
    monkeypatch.setattr(shortage, "room", lambda _: shortage.Room(5e9, 5e9, "the limit"))
    monkeypatch.delattr(ladder, "Plan")
    apply(model, low_memory=True)
    with pytest.raises(torch.cuda.OutOfMemoryError, match="at least 10800 MB"):
        model(torch.zeros(1).expand(1, 3, 10_000, 10_000))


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
    apply(model, low_memory=True)
    model.model[0].register_forward_hook(lambda _, __, y: y / y.std())  # which needs the whole picture
    stock.model[0].register_forward_hook(lambda _, __, y: y / y.std())
    assert levels(model(x), stock(x)) < 0.01
    remove(model)
    assert type(model) is type(stock)
