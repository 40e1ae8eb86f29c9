"""The CUDA branch gives stock's values in each mode that users run. The hosts' wrappers are stand-ins here.

It needs a card: a real one, or the simulated one that test_simulated_gpu.py gives it. tests/host has the real WebUIs.
"""

import collections
import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lib_patch import apply, remove, runner
from support import ROOT, a1111_code, models, simulated_gpu

pytestmark = [pytest.mark.small_layers, pytest.mark.gpu, pytest.mark.usefixtures("no_grad")]
each_model = pytest.mark.parametrize("name", ["sd1", "sd2", "ldm encoder", "ldm decoder"])
dtype_inference = torch.float16  # as in the globals of A1111's manual_cast


class Counts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = collections.Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls[function.overloadpacket.__name__] += 1
        return function(*args, **kwargs or {})


@pytest.fixture(autouse=True)
def sdp(monkeypatch):
    """ldm's own attention needs autocast."""
    monkeypatch.setattr(
        models.library("ldm", "attention").CrossAttention, "forward", a1111_code.stand_in_for_sdp(monkeypatch)
    )


def on_the_card(name, dtype=torch.float16):
    small = {"model_channels": 32, "attention_resolutions": (2,), "use_linear_in_transformer": name == "sd2"}
    model, inputs = models.unet(**small) if name.startswith("sd") else models.MODELS[name]()
    if hasattr(model, "time_embed"):  # as the hosts see to
        model.dtype = dtype
        model.time_embed.register_forward_pre_hook(lambda _, args: args[0].to(dtype))
    return model.to("cuda", dtype), [x.to("cuda", dtype) for x in inputs]


def compare(model, inputs, context=contextlib.nullcontext, **options):
    """Switch FastNorm on, off and on again. Return the counts of torch's calls with it on and off."""
    results, counts = [], []
    for change in (lambda: apply(model, **options), lambda: remove(model)) * 2:
        change()
        with context():
            model(*inputs)
            with Counts() as counted:
                results.append(model(*inputs))
        counts.append(counted.calls)
    assert results[0].dtype == results[1].dtype
    assert (results[0] - results[1]).float().norm() < 5e-3 * results[1].float().norm()
    assert all(map(torch.equal, results[:2], results[2:]))
    as_products = 3 * hasattr(model, "conv_out")  # a VAE's queries, keys and values
    assert counts[0]["convolution"] == counts[1]["convolution"] - as_products
    return counts[:2]


def assert_fused(ours, stock):
    assert ours["native_group_norm"] == 0 < stock["native_group_norm"]
    assert ours["silu"] + ours["sigmoid"] <= 1 + 8  # the time embedding's, or the encoder's last


def in_fp8(model):
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.to(torch.float8_e4m3fn)
    return model


def autocast():
    return torch.autocast("cuda")


@each_model
@pytest.mark.parametrize("tiling", [False, True])
@pytest.mark.parametrize("weights", [lambda model: model, in_fp8, nn.Module.float], ids=["fp16", "FP8", "fp32"])
def test_under_autocast(name, weights, tiling):
    model, inputs = on_the_card(name)
    for layer in model.modules():
        if tiling and type(layer) is nn.Conv2d:
            layer.padding_mode = "circular"
    assert_fused(*compare(weights(model), inputs, autocast, channels_last=True))


def test_norms_in_fp8_are_left_to_torch():
    model, inputs = on_the_card("sd1")
    ours, stock = compare(model.to(torch.float8_e4m3fn), inputs, autocast)
    assert ours["native_group_norm"] == stock["native_group_norm"]


@pytest.mark.parametrize("name", ["ldm encoder", "ldm decoder"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_vae_with_no_casting(name, dtype):
    assert_fused(*compare(*on_the_card(name, dtype)))


@pytest.mark.parametrize("name", ["ldm encoder", "ldm decoder"])
def test_in_bfloat16_a_vae_is_as_near_to_float32_as_stock(name):
    """The forks choose that from the RTX 30s on."""
    exact, (x,) = on_the_card(name, torch.float32)
    model = copy.deepcopy(exact).bfloat16()
    stock = (model(x.bfloat16()) - exact(x)).abs().mean()
    apply(model)
    assert (model(x.bfloat16()) - exact(x)).abs().mean() < 1.05 * stock


def casting_to(dtype):
    def forward(layer, x):
        stored = layer.weight.dtype
        y = layer.to(dtype).org_forward(x.to(dtype))
        layer.to(stored)
        return y

    return forward


@each_model
@pytest.mark.parametrize("weights", [lambda model: model, in_fp8], ids=["fp16", "FP8"])
def test_under_manual_cast(name, weights, monkeypatch):
    """A1111 does this on a GTX 16 card."""
    models.know(monkeypatch, "layer", casting_to(None), "A1111", "manual_cast_forward.forward_wrapper")
    for cls in a1111_code.LAYERS:
        monkeypatch.setattr(cls, "org_forward", cls.forward, raising=False)
        monkeypatch.setattr(cls, "forward", casting_to(torch.float16))
    model, inputs = on_the_card(name)
    stored = [parameter.dtype for parameter in weights(model).parameters()]
    assert_fused(*compare(model, inputs, channels_last=False))
    assert [parameter.dtype for parameter in model.parameters()] == stored


def test_blocks_that_wait_on_the_host():
    """This happens under --lowvram."""
    model, inputs = on_the_card("sd1")
    for block in (*model.input_blocks, model.middle_block, *model.output_blocks):
        block.cpu().register_forward_pre_hook(lambda block, _: block.cuda() and None)
        block.register_forward_hook(lambda block, *_: block.cpu() and None)
    assert_fused(*compare(model, inputs, autocast, channels_last=True))


@pytest.mark.parametrize("online_lora", [False, True])
@pytest.mark.parametrize("storage", ["fp16", "FP8", "offloaded", "streamed"])
def test_forges_layers(storage, online_lora, monkeypatch):
    forge = models.imported(ROOT / "tests/support/fork_classes.py", "backend.operations")
    forge.enter_in_the_table(monkeypatch)
    forge.stream.should_use_stream = lambda: storage == "streamed"
    model, inputs = on_the_card("sd1")
    for layer in (layer for layer in model.modules() if isinstance(layer, a1111_code.LAYERS)):
        layer.__class__ = getattr(forge, type(layer).__name__.removesuffix("32"))
        layer.parameters_manual_cast = storage != "fp16"
        layer.to(**{"fp16": {}, "FP8": {"dtype": torch.float8_e4m3fn}}.get(storage, {"device": "cpu"}))
        if online_lora:
            layer.forge_online_loras = 0.002
    ours, stock = compare(model, inputs, channels_last=True)
    assert ours["native_group_norm"] == 0
    assert (ours["silu"] == stock["silu"]) == (storage == "streamed")


@pytest.fixture
def transformer():
    library = models.library("ldm", "attention")
    model = models.seeded(library.SpatialTransformer(32, 2, 16, context_dim=[32], use_checkpoint=False))
    return model.to("cuda", torch.half), [
        torch.randn(shape).to("cuda", torch.half) for shape in ((2, 32, 4, 6), (2, 5, 32))
    ]


def test_a_known_transformer_makes_no_copies_for_autocast(transformer):
    ours, stock = compare(*transformer, autocast, channels_last=True)
    assert (ours["_to_copy"], stock["_to_copy"]) == (0, 14 + 4)


def with_a_hypernetwork(block, seen):
    a1111_code.shared.loaded_hypernetworks.append("one")
    a1111_code.hypernetwork.apply_hypernetworks = lambda _, x: (seen(x), x)


CONSUMERS = {
    "hypernetwork": with_a_hypernetwork,
    "attention": lambda block, seen: block.attn2.register_forward_pre_hook(lambda _, args: seen(*args)),
    "linear layer": lambda block, seen: block.attn1.to_k.register_forward_pre_hook(lambda _, args: seen(*args)),
    "gate": lambda block, seen: block.ff.net[0].proj.register_forward_pre_hook(lambda _, args: seen(*args)),
    "feed-forward": lambda block, seen: block.ff.register_forward_pre_hook(lambda _, args: seen(*args)),
}


@pytest.mark.parametrize("consumer", CONSUMERS.values(), ids=CONSUMERS)
def test_any_other_consumer_of_a_layer_norm_gets_float32(transformer, consumer):
    dtypes = []
    consumer(transformer[0].transformer_blocks[0], lambda x: dtypes.append(x.dtype) or x)
    compare(*transformer, autocast, channels_last=True)
    assert dtypes[0] == torch.float32
    assert dtypes == dtypes[-len(dtypes) // 4 :] * 4


def test_remove_on_a_full_card(monkeypatch):
    if not vars(simulated_gpu.card):
        pytest.skip("it fills the simulated GPU")
    model, inputs = on_the_card("sd1")
    stock = copy.deepcopy(model)
    apply(model)
    with monkeypatch.context() as patch:
        patch.setattr(simulated_gpu.card.cap, "value", simulated_gpu.card.used.value)
        remove(model)
    assert all(parameter.is_contiguous() for parameter in model.parameters())
    with autocast():
        assert torch.equal(model(*inputs), stock(*inputs))


@pytest.mark.parametrize("part", ["Encoder", "Decoder"])
@pytest.mark.parametrize("low_memory", [False, True])
@pytest.mark.parametrize("mode", ["fp16", "autocast", "contiguous", "no fused attention"])
def test_a_vae_that_overflows(part, low_memory, mode):
    model, (x,) = models.vae(part)
    model.load_state_dict(models.overflowing(model.state_dict()))
    expected, dtype = model(x), torch.float32 if mode == "autocast" else torch.float16
    model, x = model.to("cuda", dtype), x.to("cuda", dtype)
    with torch.autocast("cuda", enabled=mode == "autocast"), contextlib.ExitStack() as stack:
        assert model(x).isnan().all()
        if mode == "no fused attention":
            stack.callback(torch.backends.cuda.enable_mem_efficient_sdp, True)
            torch.backends.cuda.enable_mem_efficient_sdp(False)
        apply(model, low_memory=low_memory, channels_last=mode != "contiguous")
        y = model(x)
    assert (y.dtype, y.is_contiguous(), runner.last_run(model).scaled) == (torch.float16, True, True)
    assert (y.cpu() - expected).abs().mean() < 0.2 * 2 / 255
