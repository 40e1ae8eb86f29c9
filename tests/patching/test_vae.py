"""The runner for a whole encoder or decoder: exact strips, fp16 that does not overflow, and when it steps aside."""

import contextlib
import copy
import functools
from unittest import mock

import pytest
import torch
from diffusers import AutoencoderKL
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from lib_patch import apply, remove
from lib_patch.measure import peak
from lib_patch.ops.convolution import onednn
from lib_patch.ops.group_norm import GROUP_NORM, parts
from lib_patch.patching.vae import arithmetic, memory, runner, strips, trial, whole
from lib_patch.runtime import shortage
from lib_patch.runtime.cuda.errors import CudaError
from support import emulator, models
from support.models import EDITS, assert_as_stock, assert_same

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("ignore")]
LEVEL = 2 / 255
each_part = pytest.mark.parametrize("part", ["Encoder", "Decoder"])


@functools.cache
def _built(library, part, widths):
    torch.manual_seed(0)
    if library == "diffusers":
        blocks = {
            "down_block_types": ("DownEncoderBlock2D",) * len(widths),
            "up_block_types": ("UpDecoderBlock2D",) * len(widths),
        }
        vae = AutoencoderKL(block_out_channels=[32 * width for width in widths], layers_per_block=1, **blocks)
        return models.seeded(getattr(vae, part.lower()))
    return models.vae(part, library, ch_mult=widths)[0]


def build(part, library="ldm", widths=(1, 2), height=8, width=12, samples=1):
    model = copy.deepcopy(_built(library, part, widths))
    torch.manual_seed(1)
    return model, torch.randn(samples, model.conv_in.in_channels, height, width)


def pad_with(model, mode):
    for layer in model.modules():
        if type(layer) is nn.Conv2d:  # as A1111's Tiling does
            layer.padding_mode = mode


@settings(max_examples=60)
@given(
    part=st.sampled_from(["Encoder", "Decoder"]),
    library=st.sampled_from(["ldm", "diffusers"]),
    widths=st.sampled_from([(1,), (2, 1), (1, 2, 2), (1, 1, 1, 2)]),
    sides=st.tuples(st.integers(1, 11), st.integers(4, 7)),
    samples=st.integers(1, 3),
    count=st.sampled_from([1, 2, 3, 7, 16, 64]),
    mode=st.sampled_from(["zeros", "circular"]),
    place=st.sampled_from(["cpu", "cpu", "naive", "emulated"]),
    spare=st.integers(0, 7),
)
def test_strips_give_the_whole_picture(part, library, widths, sides, samples, count, mode, place, spare):
    factor = 2 ** (len(widths) - 1) if part == "Encoder" else 1
    height, width = (side * factor + spare % factor for side in sides)
    model, x = build(part, library, widths, height, width, samples)
    pad_with(model, mode)
    expected = model(x)
    with pytest.MonkeyPatch.context() as patch, emulator.card() if place == "emulated" else contextlib.nullcontext():
        patch.setattr(runner, "STRIPS", (count,))
        for low_memory in (False, True):
            apply(model, low_memory=low_memory, backend="naive" if place == "naive" else "auto")
            y = model(x)
            assert runner.LAST_RUNS[model]["strips"] == count * low_memory
            assert (y.shape, y.is_contiguous()) == (expected.shape, True)
            assert (y - expected).abs().max() < 0.01 * LEVEL


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("channels", [6, 32])
def test_a_norm_in_parts_loses_nothing_at_a_large_mean(backend, dtype, channels):
    x = (torch.randn(1, channels, 37, 70) + torch.linspace(90, 110, 37)[:, None]).to(dtype)
    weight, bias, add = torch.randn(3, channels).to(dtype)
    expected = functional.silu(
        functional.group_norm(x.double() + add[:, None, None], 2, weight.double(), bias.double())
    )
    pieces = [piece.contiguous(memory_format=torch.channels_last) for piece in x.split([1, 30, 6], 2)]
    module = parts.module_for(GROUP_NORM, backend, x)
    assert (module is parts) == (backend == "naive")
    normalise = module.normaliser(
        [module.measure(piece, add, 2) for piece in pieces], pieces[0], weight, bias, add, 2, 1e-5
    )
    results = [*map(torch.empty_like, pieces)]
    for piece, y in zip(pieces, results, strict=True):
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
        monkeypatch.setattr(arithmetic, "SCALE", 1.0)
        assert in_half(model, x, low_memory=low_memory).isnan().all()


@each_part
@pytest.mark.parametrize("low_memory", [False, True])
@pytest.mark.parametrize("kernels", ["auto", "naive"])
def test_eps_is_scaled_with_the_stream(part, low_memory, kernels):
    """Here the stream's variance is near `eps`, so any other `eps` would show."""
    model, x = build(part)
    for layer in model.modules():
        if isinstance(layer, nn.GroupNorm):
            layer.eps = 0.1
    assert (in_half(model, x, low_memory=low_memory, backend=kernels) - model(x)).abs().mean() < 0.2 * LEVEL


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
def test_a_watched_layer_keeps_the_runner_off_the_whole_vae(part, name, edit):
    model, x = build(part)
    edit(model.get_submodule(name))
    (row,) = (row for row in apply(model, low_memory=True).rules if row["rule"] == f"VAE {part.lower()}")
    assert (row["taken"], row["why_not"]) == (0, ["another extension has hooked or replaced some of its layers"])
    assert_as_stock(model, [x])
    assert runner.LAST_RUNS[model] == {"why_not": row["why_not"][0]}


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
def test_anything_unknown_gets_stocks_result_and_a_reason(name, monkeypatch):
    model, x = build("Encoder" if name == "Downsample" else "Decoder")
    apply(model, low_memory=True)
    UNKNOWN[name](model, monkeypatch.setattr)
    assert_as_stock(model, [x])
    assert runner.LAST_RUNS[model]["why_not"]


@each_part
@pytest.mark.parametrize("library", ["ldm", "sgm", "diffusers"])
def test_weights_that_change_between_calls_are_followed(part, library):
    model, x = build(part, library)
    assert all(row["taken"] == row["total"] for row in apply(model, low_memory=True).rules)
    first = model(x)
    model.load_state_dict(models.seeded(copy.deepcopy(model)).state_dict())
    assert not torch.allclose(model(x), first)
    assert runner.LAST_RUNS[model]["strips"]
    assert_as_stock(model, [x])


@each_part
def test_gradients_and_bad_input_go_to_stock(part):
    model, x = build(part)
    apply(model)
    with torch.enable_grad():
        assert model(x).requires_grad
    with pytest.raises(RuntimeError, match="channels"):
        model(x[:, :2])
    with pytest.raises(ValueError, match="low_memory"):
        apply(model, low_memory="on")


@pytest.mark.parametrize(("free", "expected"), [(1.3, 0), (1.2, 16), (0, 64), (None, 0)])
def test_auto_decides_from_free_memory(free, expected, monkeypatch):
    model, x = build("Decoder", widths=(1, 2, 2, 2), height=16)
    apply(model)
    whole_picture = model(x)
    needed = runner.LAST_RUNS[model]["bytes"]
    monkeypatch.setattr(shortage, "free", lambda _: free and free * needed)
    assert_same(model(x), whole_picture)
    assert runner.LAST_RUNS[model]["strips"] == expected


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")])
def test_it_tries_strips_after_running_out_then_says_what_it_needs(error, monkeypatch):
    def fail(*_):
        raise error

    model, x = build("Decoder")
    expected = model(x)
    apply(model)
    monkeypatch.setattr(whole, "double", fail)
    assert_same(model(x), expected)
    assert runner.LAST_RUNS[model]["strips"] == 16
    with monkeypatch.context() as patch:
        patch.setattr(strips, "double", fail)
        with pytest.raises(
            torch.cuda.OutOfMemoryError, match=r"at 24 x 16, even in strips.* \d+ MB, and cpu has \d+ MB"
        ):
            model(x)
    assert_same(model(x), expected)
    apply(model, low_memory=False)
    with pytest.raises(type(error)):
        model(x)


def test_an_operation_that_fails_leaves_the_picture_to_stock(monkeypatch, caplog):
    model, x = build("Decoder")
    apply(model)
    monkeypatch.setattr(whole, "attention", mock.Mock(side_effect=NotImplementedError("not on this device")))
    assert_as_stock(model, [x])
    assert ["not on this device" in line for line in caplog.messages] == [True]


@each_part
def test_memory_is_as_counted_and_grows_no_faster_than_the_pixels(part, monkeypatch):
    monkeypatch.setattr(onednn, "is_on", lambda: False)  # a CPU kernel's scratch would outweigh so small a picture
    factor, found = 8 if part == "Encoder" else 1, []
    for low_memory, height, width in ((False, 32, 4), (True, 32, 4), (True, 64, 8), (True, 64, 20)):
        model, x = build(part, widths=(1, 2, 4, 4), height=height * factor, width=width * factor)
        apply(model, low_memory=low_memory)
        most = peak.in_tensors(lambda: model(x))  # noqa: B023
        assert most < memory.MARGIN * runner.LAST_RUNS[model]["bytes"] < 2 * most
        found.append(most / (height * width))
    assert max(found[2:]) <= found[1] < (0.7 if part == "Encoder" else 0.6) * found[0]


@pytest.mark.skipif(torch.__version__ < "2.3", reason="this torch lacks half operations on the CPU")
@pytest.mark.parametrize("path", [whole, strips], ids=["whole", "strips"])
def test_the_self_check_tries_both_paths(card, path, monkeypatch):
    trial.try_on(emulator.CPU)
    monkeypatch.setattr(
        path,
        "double",
        lambda how, x, conv, own=path.double: own(how, x, copy.deepcopy(conv).apply(nn.Conv2d.reset_parameters)),
    )
    with pytest.raises(CudaError, match="in strips" if path is strips else "when whole"):
        trial.try_on(emulator.CPU)


def signal_to_noise(y, exact):
    return 10 * torch.log10(exact.square().sum((1, 2, 3)) / (y.float() - exact).square().sum((1, 2, 3)))


@pytest.mark.full
@pytest.mark.real_sizes
@pytest.mark.parametrize("name", ["stabilityai/sdxl-vae", "stabilityai/sd-vae-ft-mse"])
def test_trained_weights_on_photos(name):
    """With -s it prints the figures. On a card, or with --solid-card: a CPU's stock fp16 would take hours."""
    if not torch.cuda.is_available():
        pytest.skip("needs a card, or --solid-card")
    from skimage import data

    try:
        exact = AutoencoderKL.from_pretrained(name, low_cpu_mem_usage=False).eval().cuda()
    except OSError:
        pytest.skip(f"{name} cannot be had")
    photos = (data.astronaut, data.chelsea, data.coffee, data.rocket, data.immunohistochemistry, data.hubble_deep_field)
    x = torch.cat(
        [
            functional.interpolate(torch.tensor(photo()).permute(2, 0, 1)[None] / 127.5 - 1, (128, 128), mode="area")
            for photo in photos
        ]
    ).cuda()
    z = exact.encode(x).latent_dist.mode()
    picture, found = exact.decode(z).sample, {}
    for contender in ("bf16", "unscaled", "FastNorm"):
        model = copy.deepcopy(exact).type(torch.bfloat16 if contender == "bf16" else torch.float16)
        remove(model) if contender == "bf16" else apply(model)
        for part in (model.encoder, model.decoder) if contender == "unscaled" else ():
            part.conv_in.register_forward_hook(lambda *_: None)  # so the runner declines
        y, latent = model.decode(z.to(model.dtype)).sample, model.encode(x.to(model.dtype)).latent_dist.mode()
        levels = (y.float().clamp(-1, 1) - picture.clamp(-1, 1)).abs().mean((1, 2, 3)) / LEVEL
        found[contender] = levels, signal_to_noise(y, picture), signal_to_noise(latent, z)
        print(
            name, contender, "levels, decode dB, encode dB:", *(row.cpu().numpy().round(2) for row in found[contender])
        )
    assert found["FastNorm"][0].max() < 0.2
    assert (found["FastNorm"][2] - found["bf16"][2]).mean() > 12
    if "sdxl" in name:
        assert found["unscaled"][0].isnan().any()
    else:
        assert all((found["unscaled"][row] - found["FastNorm"][row]).mean() < 1 for row in (1, 2))
