"""A VAE keeps its picture and its strips under hooks, LoRAs, offloading and classes that we have never seen."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from diffusers import AsymmetricAutoencoderKL, AutoencoderKL, AutoencoderTiny, VQModel
from torch.nn import functional

from lib_patch import apply, remove, runner
from lib_patch.measure import peak
from lib_patch.ops.convolution import onednn
from support import models, vaes
from support.vaes import CHANGES, LEVEL

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("ignore")]
needs_half = pytest.mark.skipif(torch.__version__ < "2.3", reason="this torch lacks half operations on the CPU")


def both_ways(vae, x, z):
    return vae.encode(x).latent_dist.mode(), vae.decode(z).sample


@needs_half
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("is_applied_first", [True, False])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_an_overflowing_vae_gives_its_picture(change, is_applied_first, device):
    exact, x, z = vaes.in_diffusers(overflows=True), torch.randn(2, 3, 26, 12), torch.randn(2, 4, 13, 6)
    vae = copy.deepcopy(exact).to(device, torch.float16)
    change(exact)
    expected = both_ways(exact, x, z)
    if is_applied_first:
        apply(vae)
    change(vae)
    for low_memory in (False, True):
        rows = apply(vae, low_memory=low_memory).rules
        assert all(row["taken"] == row["total"] for row in rows)
        for y, wanted in zip(both_ways(vae, x.to(device).half(), z.to(device).half()), expected, strict=True):
            assert (y.cpu() - wanted).abs().mean() < 0.2 * LEVEL
        for run in map(runner.last_run, (vae.encoder, vae.decoder)):
            assert (run.why_not, run.scaled, bool(run.strips)) == (None, True, low_memory)
    if change is not CHANGES["unseen subclasses"] or not is_applied_first:  # or they are subclasses of ours
        remove(vae)
        assert vae.decode(z.to(device).half()).sample.isnan().all()


@pytest.mark.parametrize("name", [name for name in CHANGES if "reads" not in name])
def test_strips_still_save_the_memory(name, monkeypatch):
    monkeypatch.setattr(onednn, "is_on", lambda: False)  # a CPU kernel's scratch would outweigh so small a picture
    vae, z, peaks = vaes.in_diffusers((1, 2, 2, 2)), torch.randn(1, 4, 96, 1), []
    CHANGES[name](vae)
    for low_memory in (False, True):
        apply(vae, low_memory=low_memory)
        peaks.append(peak.in_tensors(lambda: vae.decode(z)))
        assert not runner.last_run(vae.decoder).lost
    assert peaks[1] < 0.6 * peaks[0]


def test_an_encoder_whose_attention_needs_real_values_keeps_its_strips(monkeypatch):
    """This happens with xformers or A1111's sliced attention, while ldm's encoder holds all its earlier results."""
    monkeypatch.setattr(onednn, "is_on", lambda: False)
    model, x = models.vae("Encoder", ch_mult=(1, 1, 1, 1))[0], torch.randn(1, 3, 768, 16)
    expected = model(x)
    apply(model, low_memory=True)
    before = peak.in_tensors(lambda: model(x))
    model.mid.attn_1.q.register_forward_hook(lambda _, __, y: y.roll(0))
    assert peak.in_tensors(lambda: model(x)) < 1.05 * before
    models.assert_same(model(x), expected)


@needs_half
@pytest.mark.parametrize("stored", [torch.float32, torch.float16])
@pytest.mark.parametrize("low_memory", [False, True])
def test_under_a_cpus_autocast(stored, low_memory):
    vae, x, z = vaes.in_diffusers(overflows=True), torch.randn(1, 3, 16, 12), torch.randn(1, 4, 8, 6)
    expected = both_ways(vae, x, z)
    apply(vae.type(stored), low_memory=low_memory)
    with torch.autocast("cpu", torch.float16):
        for y, wanted in zip(both_ways(vae, x, z), expected, strict=True):
            assert y.dtype is torch.float16
            assert (y - wanted).abs().mean() < 0.2 * LEVEL


@needs_half
def test_a_hook_gets_what_fp16_can_hold_and_the_panel_learns_who_spoilt_the_picture():
    exact, z, seen = vaes.in_diffusers(overflows=True), torch.randn(1, 4, 8, 6), []
    apply(vae := copy.deepcopy(exact).half())
    for model in (exact, vae):
        model.decoder.mid_block.register_forward_hook(lambda _, __, y: seen.append(y.cpu().numpy().copy()))
    assert (vae.decode(z.half()).sample - exact.decode(z).sample).abs().mean() < 0.2 * LEVEL
    ours, true = map(torch.from_numpy, seen)
    assert ours[true.abs() > 7e4].isinf().all() > ours[true.abs() < 6e4].isinf().any()
    assert (ours - true)[true.abs() < 6e4].abs().mean() < 300

    vae.decoder.mid_block.register_forward_hook(lambda _, __, y: y.mul_(0.5))  # which is recorded
    assert not vae.decode(z.half()).sample.isnan().any()
    vae.decoder.mid_block.register_forward_hook(lambda _, __, y: y.flip(3))
    assert vae.decode(z.half()).sample.isnan().all()
    assert [runner.last_run(vae.decoder).lost, runner.last_run(vae.decoder).by] == ["range", __file__]


def keep(layer, inputs, output):
    layer.kept = output


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float16, marks=needs_half)])
def test_what_a_hook_stores_pickles_without_fastnorm(dtype):
    model, (z,) = models.vae("Decoder")
    layers = [model.mid.attn_1.q, model.mid.attn_1, model.up[0].block[0]]
    for layer in layers:
        layer.register_forward_hook(keep)
    model(z)
    expected = [layer.kept for layer in layers]
    apply(model.to(dtype))
    model(z.to(dtype))
    assert [runner.last_run(model).lost, runner.last_run(model).by] == ["memory", __file__]
    remove(model)
    assert b"lib_patch" not in pickle.dumps(model)
    for layer, stock in zip(layers, expected, strict=True):
        assert (type(layer.kept), layer.kept.dtype, layer.kept.stride()) == (torch.Tensor, dtype, stock.stride())
        assert (layer.kept - stock).norm() < (1e-5 if dtype is torch.float32 else 5e-3) * stock.norm()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("samples", [1, 2])
@pytest.mark.parametrize("casts", [False, True])
@pytest.mark.parametrize("library", ["ldm", "diffusers"])
def test_every_layers_result_has_stocks_dtype_and_layout(library, casts, samples, device):
    def note(layer, inputs, y):
        seen.append((id(layer), y.shape, y.dtype, y.device, y.stride()[1:]))

    vae = vaes.in_diffusers()
    parts = [models.vae(part)[0] for part in ("Encoder", "Decoder")] if library == "ldm" else [vae.encoder, vae.decoder]
    for model in parts:
        x, seen = torch.randn(samples, model.to(device).conv_in.in_channels, 8, 12, device=device), []
        for layer in model.modules():
            layer.register_forward_hook(note)
        with torch.autocast(device, enabled=casts):
            model(x)
            stock, seen = seen[:-1], []
            apply(model, channels_last=True)
            model(x)
        assert seen[:-1] == stock


def asymmetric():
    sizes = {"down_block_out_channels": (32, 64), "up_block_out_channels": (32, 64)}
    vae, x = AsymmetricAutoencoderKL(**sizes, **vaes.blocks((1, 2))), torch.randn(2, 3, 32, 32)
    mask = (torch.rand(2, 1, 32, 32) > 0.5).float()
    return vae, lambda: vae.decode(vae.encode(x).latent_dist.mode(), image=x, mask=mask).sample


def quantised(norm):
    vae = VQModel(block_out_channels=(32, 64), norm_type=norm, **vaes.blocks((1, 2)))
    x = torch.randn(2, 3, 22, 12)
    return vae, lambda: torch.cat([vae.encode(x).latents.flatten(), vae.decode(x).sample.flatten()])


def tiny():
    vae, x = AutoencoderTiny(), torch.randn(2, 3, 40, 24)
    return vae, lambda: vae.decode(vae.encode(x).latents).sample


OTHERS = {
    "tiny": tiny,
    "asymmetric": asymmetric,
    "VQ": lambda: quantised("group"),
    "MoVQ": lambda: quantised("spatial"),
}


@pytest.mark.parametrize("build", OTHERS.values(), ids=OTHERS)
def test_diffusers_other_vaes(build):
    vae, call = build()
    models.seeded(vae)
    expected = call()
    for low_memory in (False, True):
        apply(vae, low_memory=low_memory)
        models.assert_same(call(), expected)
        assert {bool(runner.last_run(part).strips) for part in (vae.encoder, vae.decoder)} == {low_memory}


def test_two_threads_decode_at_once():
    vae, latents = vaes.in_diffusers(), torch.randn(8, 1, 4, 12, 8)
    expected = [vae.decode(z).sample for z in latents]
    apply(vae, low_memory=True)
    with ThreadPoolExecutor(2) as pool:
        models.assert_same(list(pool.map(torch.no_grad()(lambda z: vae.decode(z).sample), latents)), expected)


def test_code_that_needs_a_real_tensor_gets_stocks_steps(caplog):
    model, (z,) = models.vae("Decoder")
    double = torch.jit.trace(lambda y: y * 2.0, z)
    model.mid.block_1.register_forward_hook(lambda _, __, y: double(y))
    apply(model)
    models.assert_as_stock(model, [z])
    assert ["runs its own code" in line for line in caplog.messages] == [True]


@pytest.mark.parametrize("place", ["the decoder", "a block", "a hook"])
def test_compiled_code_gives_stocks_result(place):
    model, (z,) = models.vae("Decoder")
    if place == "a hook":
        double = torch.compile(lambda y: y * 2, backend="aot_eager")
        model.mid.block_1.register_forward_hook(lambda _, __, y: double(y))
    expected = model(z)
    apply(model)
    if place == "a block":
        model.mid.block_1 = torch.compile(model.mid.block_1, backend="eager")
    models.assert_same((torch.compile(model, backend="eager") if place == "the decoder" else model)(z), expected)


def signal_to_noise(y, exact):
    return 10 * torch.log10(exact.square().sum((1, 2, 3)) / (y.float() - exact).square().sum((1, 2, 3)))


@pytest.fixture(scope="module", params=["stabilityai/sdxl-vae", "stabilityai/sd-vae-ft-mse"])
def trained(request):
    from skimage import data

    try:
        vae = AutoencoderKL.from_pretrained(request.param, low_cpu_mem_usage=False).eval()
    except OSError:
        pytest.skip(f"{request.param} cannot be had")
    photos = (data.astronaut, data.chelsea, data.coffee, data.rocket, data.immunohistochemistry, data.hubble_deep_field)
    pixels = [torch.tensor(photo()).permute(2, 0, 1)[None] / 127.5 - 1 for photo in photos]
    return vae, torch.cat([functional.interpolate(x, (128, 128), mode="area") for x in pixels])


@pytest.mark.full
@pytest.mark.parametrize("name", CHANGES)
def test_trained_weights_on_photos(trained, name):
    """With -s it prints the figures. It takes a card if there is one."""

    def changed(dtype):
        CHANGES[name](vae := copy.deepcopy(trained[0]).to(device).type(dtype))
        return vae

    device = "cuda" if torch.cuda.is_available() else "cpu"
    exact, x = changed(torch.float32), trained[1].to(device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        z = exact.encode(x).latent_dist.mode()
        picture = exact.decode(z).sample.clamp(-1, 1)
    in_bf16 = signal_to_noise(changed(torch.bfloat16).encode(x.bfloat16()).latent_dist.mode(), z)
    vae = changed(torch.float16)
    for low_memory in (False, True):
        apply(vae, low_memory=low_memory)
        latent, y = both_ways(vae, x.half(), z.half())
        levels, gain = (y.clamp(-1, 1) - picture).abs().mean((1, 2, 3)) / LEVEL, signal_to_noise(latent, z) - in_bf16
        print(
            f"\n{name}, {low_memory=}: {levels.min():.2f} to {levels.max():.2f} levels, {gain.mean():.1f} dB over bf16"
        )
        assert levels.max() < 0.2
        assert gain.mean() > 12


@pytest.mark.full
@pytest.mark.parametrize("power", range(0, -11, -1))
def test_trained_weights_with_a_smaller_stream(trained, power):
    """With -s it prints the figures. The reference has the same rounded weights."""
    vae, x = trained
    z = vae.post_quant_conv(vae.encode(x).latent_dist.mode()).half()
    decoder = vaes.rescaled(vae, 2.0**power).decoder.half()
    exact, stock = copy.deepcopy(decoder).float()(z.float()), vaes.with_fp16_rounding(decoder)(z.float())
    apply(decoder)
    ours, stock = (signal_to_noise(y, exact).mean() for y in (decoder(z), stock))
    print(f"\n2^{power}: {ours:.1f} dB, where stock has {stock:.1f}")
    assert ours > (stock - 1 if stock.isfinite() else 50)


@pytest.mark.full
def test_a_photo_through_the_encoder_and_the_decoder(trained):
    """With -s it prints the figures."""
    vae, x = trained
    exact = vae.decode(vae.encode(x).latent_dist.mode()).sample.clamp(-1, 1)
    apply(half := copy.deepcopy(vae).half())
    levels = (half.decode(half.encode(x.half()).latent_dist.mode()).sample.clamp(-1, 1) - exact).abs().mean((1, 2, 3))
    print(f"\n{levels.min() / LEVEL:.2f} to {levels.max() / LEVEL:.2f} levels")
    assert levels.max() < 2 * LEVEL
