"""The runner gives an encoder or decoder exact strips and fp16 that does not overflow, or else steps aside."""

import contextlib
import copy
import functools
import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from lib_patch import apply, runner
from lib_patch.measure import peak
from lib_patch.ops.convolution import engines, onednn
from lib_patch.ops.group_norm import GROUP_NORM, cuda, parts
from lib_patch.record import Rung, ladder
from lib_patch.record.nodes import attention, convolution, pieces
from lib_patch.record.passes import precision
from lib_patch.runtime import shortage
from lib_patch.runtime.cuda import self_check
from lib_patch.runtime.cuda.errors import CudaError
from lib_patch.self_checks import on_card
from support import emulator, models, vaes
from support.models import EDITS, assert_as_stock, pad_with
from support.vaes import LEVEL

pytestmark = [pytest.mark.small_layers, pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("ignore")]
each_part = pytest.mark.parametrize("part", ["Encoder", "Decoder"])


@functools.cache
def _built(library, part, widths):
    torch.manual_seed(0)
    if library == "diffusers":
        return getattr(vaes.in_diffusers(widths), part.lower())
    return models.vae(part, library, ch_mult=widths)[0]


def build(part, library="ldm", widths=(1, 2), height=8, width=12, samples=1):
    model = copy.deepcopy(_built(library, part, widths))
    torch.manual_seed(1)
    return model, torch.randn(samples, model.conv_in.in_channels, height, width)


@settings(max_examples=25)
@given(
    part=st.sampled_from(["Encoder", "Decoder"]),
    library=st.sampled_from(["ldm", "diffusers"]),
    widths=st.sampled_from([(1,), (2, 1), (1, 2, 2), (1, 1, 1, 2)]),
    sides=st.tuples(st.integers(1, 11), st.integers(4, 7)),
    samples=st.integers(1, 3),
    rows=st.sampled_from([1, 2, 3, 8, 32]),
    mode=st.sampled_from(["zeros", "circular"]),
    place=st.sampled_from(["cpu", "cpu", "naive", "emulated"]),
    spare=st.integers(0, 7),
)
def test_strips_give_the_whole_picture(part, library, widths, sides, samples, rows, mode, place, spare):
    factor = 2 ** (len(widths) - 1) if part == "Encoder" else 1
    height, width = (side * factor + spare % factor for side in sides)
    model, x = build(part, library, widths, height, width, samples)
    pad_with(model, mode)
    expected = model(x)
    with pytest.MonkeyPatch.context() as patch, emulator.card() if place == "emulated" else contextlib.nullcontext():
        if place != "cpu":  # as on a card
            patch.setattr(convolution.Conv, "is_on_engines", lambda _: False)
            patch.setattr(pieces, "WIDTHS", (16, 4))
        apply(model, backend="naive" if place == "naive" else "auto")
        for rung in (Rung(), Rung(rows=rows, by_samples=True), Rung(rows=rows, by_samples=True, parks=True)):
            patch.setattr(ladder.Ladder, "_rungs", lambda _, rung=rung: [rung])
            patch.setattr(shortage, "room", lambda _: shortage.Room(0, math.inf, ""))
            y = model(x)
            assert bool(runner.last_run(model).strips) == bool(rung.rows)
            assert (y.shape, y.is_contiguous()) == (expected.shape, True)
            assert (y - expected).abs().max() < 0.01 * LEVEL


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("channels", [6, 32])
def test_a_norm_in_parts_loses_nothing_at_a_large_mean(backend, dtype, channels, monkeypatch):
    x = (torch.randn(1, channels, 37, 70) + torch.linspace(90, 110, 37)[:, None]).to(dtype)
    weight, bias, add = torch.randn(3, channels).to(dtype)
    expected = functional.silu(
        functional.group_norm(x.double() + add[:, None, None], 2, weight.double(), bias.double())
    )
    strips = [piece.contiguous(memory_format=torch.channels_last) for piece in x.split([1, 30, 6], 2)]
    module = parts if backend == "naive" else GROUP_NORM.kernels[x.device.type]
    assert GROUP_NORM.suits(x)
    monkeypatch.setattr(parts, "CHUNK", 9000)
    monkeypatch.setattr(cuda, "MOST_MOMENTS", 0)
    first, *others = (module.measure(strip, add, 2) for strip in strips)
    normalise = module.normaliser([first, *module.condensed(others)], strips[0], weight, bias, add, 2, 1e-5, True)
    results = [*map(torch.empty_like, strips)]
    for piece, y in zip(strips, results, strict=True):
        normalise(piece, y)
    torch.testing.assert_close(torch.cat(results, 2).double(), expected, rtol=torch.finfo(dtype).eps + 1e-5, atol=1e-4)


def in_half(model, x, **options):
    if torch.__version__ < "2.3" and hasattr(model, "up"):
        pytest.skip("this torch cannot interpolate in half precision on the CPU")
    half = copy.deepcopy(model).half()
    apply(half, **options)
    y = half(x.half()).float()
    assert all(
        torch.equal(ours, stock.half()) for ours, stock in zip(half.parameters(), model.parameters(), strict=True)
    )
    return y


@each_part
@pytest.mark.parametrize("low_memory", [False, True])
@pytest.mark.parametrize("place", [contextlib.nullcontext, emulator.card], ids=["cpu", "emulated"])
def test_a_vae_that_overflows_without_the_scale(part, low_memory, place, monkeypatch):
    model, x = build(part)
    model.load_state_dict(models.overflowing(model.state_dict()))
    with place():
        assert (in_half(model, x, low_memory=low_memory) - model(x)).abs().mean() < 0.2 * LEVEL
        monkeypatch.setattr(precision, "streams", lambda *_, **__: {})
        assert in_half(model, x, low_memory=low_memory).isnan().all()


@pytest.mark.skipif(torch.__version__ < "2.3", reason="this torch lacks half operations on the CPU")
@pytest.mark.parametrize("power", [0, -4, -7, -10])
def test_a_stream_that_is_small_already_is_not_scaled_further(power):
    exact, z = vaes.rescaled(vaes.in_diffusers(), 2.0**power).decoder, torch.randn(1, 4, 8, 12)
    expected = exact.half().float()(z)
    stock = vaes.with_fp16_rounding(exact)(z)
    assert (in_half(exact, z) - expected).norm() < 10 ** (1 / 20) * (stock - expected).norm()


@pytest.mark.skipif(torch.__version__ < "2.3", reason="this torch lacks half operations on the CPU")
def test_a_stream_that_was_underestimated_is_computed_again(monkeypatch):
    model, x = build("Decoder")
    model.load_state_dict(models.overflowing(model.state_dict()))
    monkeypatch.setattr(precision, "TARGET", 2.0**19)
    assert (in_half(model, x) - model(x)).abs().mean() < 0.2 * LEVEL


@each_part
@pytest.mark.parametrize("low_memory", [False, True])
@pytest.mark.parametrize("kernels", ["auto", "naive"])
def test_eps_is_scaled_with_the_stream(part, low_memory, kernels, monkeypatch):
    """Here the stream's variance is near `eps`, so any other `eps` would show."""
    monkeypatch.setattr(precision, "TARGET", 2.0**-4)
    model, x = build(part)
    for layer in model.modules():
        if isinstance(layer, nn.GroupNorm):
            layer.eps = 0.1
    assert (in_half(model, x, low_memory=low_memory, backend=kernels) - model(x)).abs().mean() < 0.2 * LEVEL


@pytest.mark.parametrize("part", ["Encoder", "Decoder"])
def test_an_overflowing_encoder_takes_no_integer_products(part, monkeypatch):
    (model, x), seen, own = build(part), set(), engines.run
    model.load_state_dict(models.overflowing(model.state_dict()))
    monkeypatch.setattr(engines, "run", lambda call, *rest: seen.add(call.may_round) or own(call, *rest))
    in_half(model, x)
    assert seen == {part == "Decoder"}


def test_an_encoders_scores_may_pass_fp16s_range():
    model, x = build("Encoder")
    for layer in (model.mid.attn_1.q, model.mid.attn_1.k):
        layer.bias.fill_(200)
    model.half().float()
    assert (in_half(model, x) - model(x)).abs().mean() < 0.5 * LEVEL


@each_part
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize(
    "name", ["conv_in", "mid.block_1", "mid.block_2.conv2", "mid.attn_1", "mid.attn_1.k", "norm_out"]
)
def test_an_edited_layer_is_recorded_with_its_edit(part, name, edit):
    model, x = build(part)
    edit(model.get_submodule(name))
    (row,) = (row for row in apply(model, low_memory=True).rules if row["rule"] == f"VAE {part.lower()}")
    assert (row["taken"], row["why_not"]) == (1, [])
    assert_as_stock(model, [x])
    assert runner.last_run(model).strips


def another(name, method="forward"):
    def change(model, patch):
        cls = getattr(models.library("ldm", "diffusionmodules.model"), name)
        patch(cls, method, models.doubled(getattr(cls, method)))

    return change


UNKNOWN = {
    **{name: another(name) for name in ("AttnBlock", "ResnetBlock", "Upsample", "Downsample")},
    "another block": lambda model, _: setattr(model.mid, "attn_1", nn.Tanh()),
    "another activation": lambda _, patch: patch(
        models.library("ldm", "diffusionmodules.model"), "nonlinearity", torch.tanh
    ),
    "reflection": lambda model, _: pad_with(model, "reflect"),
    "a wrapper": lambda _, patch: patch(
        nn.Conv2d, "forward", lambda self, x, own=nn.Conv2d.forward: own(self, x).tanh()
    ),
    "a dilation": lambda model, _: vars(model.mid.block_1.conv1).update(dilation=(2, 2), padding=(2, 2)),
    "another convolution": lambda model, _: setattr(
        model.conv_in, "_conv_forward", models.doubled(model.conv_in._conv_forward)
    ),
    "another norm": lambda model, _: setattr(model.mid.block_2, "norm2", nn.Identity()),
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_code_that_we_have_never_seen_is_recorded(name, monkeypatch):
    model, x = build("Encoder" if name == "Downsample" else "Decoder")
    apply(model, low_memory=True)
    UNKNOWN[name](model, monkeypatch.setattr)
    assert_as_stock(model, [x])
    assert runner.last_run(model).strips


@each_part
@pytest.mark.parametrize("library", ["ldm", "sgm", "diffusers"])
def test_weights_that_change_between_calls_are_followed(part, library):
    model, x = build(part, library)
    assert all(row["taken"] == row["total"] for row in apply(model, low_memory=True).rules)
    first = model(x)
    model.load_state_dict(models.seeded(copy.deepcopy(model)).state_dict())
    assert not torch.allclose(model(x), first)
    assert runner.last_run(model).strips
    assert_as_stock(model, [x])


@each_part
def test_gradients_and_bad_input_go_to_stock(part):
    model, x = build(part)
    apply(model)
    with torch.enable_grad():
        assert model(x).requires_grad
    with pytest.raises(RuntimeError, match="channels"):
        model(x[:, :2])
    assert "failed" in runner.last_run(model).why_not
    with pytest.raises(ValueError, match="low_memory"):
        apply(model, low_memory="on")


def test_an_operation_that_fails_leaves_the_picture_to_stock(monkeypatch, caplog):
    model, x = build("Decoder")
    apply(model)
    monkeypatch.setattr(
        attention.Attention, "compute", mock.Mock(side_effect=NotImplementedError("not on this device"))
    )
    assert_as_stock(model, [x])
    assert ["not on this device" in line for line in caplog.messages] == [True]


@each_part
def test_memory_is_as_counted_and_grows_no_faster_than_the_pixels(part, monkeypatch):
    monkeypatch.setattr(onednn, "is_on", lambda: False)  # a CPU kernel's scratch would outweigh so small a picture
    factor, found = 8 if part == "Encoder" else 1, []
    for low_memory, height, width in ((False, 96, 2), (True, 96, 2), (True, 192, 3)):
        model, x = build(part, widths=(1, 2, 4, 4), height=height * factor, width=width * factor)
        apply(model, low_memory=low_memory)
        most = peak.in_tensors(lambda: model(x))  # noqa: B023
        assert most < ladder.MARGIN * runner.last_run(model).bytes < 2 * most
        found.append(most / (height * width))
    assert max(found[2:]) <= found[1] < (0.75 if part == "Encoder" else 0.6) * found[0]


@pytest.mark.skipif(torch.__version__ < "2.3", reason="this torch lacks half operations on the CPU")
@pytest.mark.parametrize("rung", on_card.RUNGS)
def test_the_self_check_tries_each_rung(card, rung, monkeypatch):
    def compute(conv, *arguments, own=convolution.Conv.compute):
        is_wrong = conv.doubles and conv.options.rung == rung
        return own(conv, *arguments).flip(3) if is_wrong else own(conv, *arguments)

    on_card.try_on(emulator.CPU, runner.CHECK)
    assert "upsample" in card.driver.launches().decode()
    monkeypatch.setattr(convolution.Conv, "compute", compute)
    with pytest.raises(CudaError, match="off by"):
        on_card.try_on(emulator.CPU, runner.CHECK)


def test_a_card_that_fails_in_fp16_keeps_its_strips_in_float32(monkeypatch):
    monkeypatch.setattr(self_check, "obstacle", lambda _, name: "all NaN" if name == runner.CHECK else None)
    model, x = build("Decoder")
    apply(model, low_memory=True)
    model(x)
    assert runner.last_run(model).rung == "strips"
    assert runner.obstacle(model, x.device, torch.float16) == "all NaN"
