"""diffusers' UNets and VAE get the same rules, on the CPU and on the emulated card."""

import contextlib
import copy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from diffusers import AutoencoderKL, ControlNetModel, Transformer2DModel, UNet2DConditionModel, UNet2DModel
from diffusers.models import resnet
from safetensors.torch import save

from lib_patch import apply, remove
from lib_patch.ops.convolution import linear
from support import emulator, models
from support.models import assert_same

pytestmark = [
    pytest.mark.small_layers,
    pytest.mark.usefixtures("no_grad", "place"),
    pytest.mark.filterwarnings("ignore"),
]
SIZES = {"block_out_channels": (32, 64), "layers_per_block": 1}


@pytest.fixture(params=["cpu", "emulated card"])
def place(request):
    with emulator.card() if request.param != "cpu" else contextlib.nullcontext() as card:
        yield card


def unet(**options):
    blocks = {
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    }
    model = UNet2DConditionModel(**SIZES, **blocks, cross_attention_dim=16, **options)
    return models.seeded(model), (torch.randn(2, 4, *options.get("sample_size", (8, 12))), 7, torch.randn(2, 5, 16))


def ddpm():
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    return models.seeded(UNet2DModel(**SIZES, **blocks, mid_block_scale_factor=2)), (torch.randn(2, 3, 8, 8), 7)


def vae():
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    return models.seeded(AutoencoderKL(**SIZES, **blocks)), (torch.randn(1, 3, 16, 8),)


@pytest.mark.parametrize(
    ("build", "blocks", "kernels"),
    [
        (unet, 8, {"residual", "upsample", "geglu"}),
        (lambda: unet(sample_size=(7, 9)), 8, {"residual", "geglu"}),
        (lambda: unet(resnet_time_scale_shift="scale_shift"), 0, {"upsample", "geglu"}),
        (ddpm, 8, {"residual", "upsample"}),
        (vae, 10, {"residual", "upsample"}),
    ],
    ids=["unet", "odd size", "scale-shift", "ddpm", "vae"],
)
def test_same_output(build, blocks, kernels, place):
    model, inputs = build()
    expected, stock, file = model(*inputs).sample, models.snapshot(model), save(model.state_dict())
    report = apply(model)
    assert (report.fused_blocks, report.channels_last) == (blocks, True)
    for y in (model(*inputs).sample, model(*inputs, return_dict=False)[0]):
        assert_same(y, expected)
        assert y.is_contiguous()
    assert place is None or {kernel.partition("_")[0] for kernel, *_ in place.launches()} == {"whole", *kernels}
    assert save(model.state_dict()) == file
    remove(model)
    assert models.snapshot(model) == stock


@pytest.mark.parametrize("place", ["cpu"], indirect=True)
@pytest.mark.parametrize("linear_projection", [False, True])
def test_a_transformer_stays_channels_last_and_fuses_its_gate_and_its_add(linear_projection, engine_calls, monkeypatch):
    monkeypatch.setattr(linear, "_MIN_WORK", 0)
    options = {"in_channels": 64, "cross_attention_dim": 16, "use_linear_projection": linear_projection}
    model = models.seeded(Transformer2DModel(4, 16, **options))
    inputs = torch.randn(2, 64, 6, 5).contiguous(memory_format=torch.channels_last), torch.randn(2, 5, 16)
    expected = model(*inputs).sample
    apply(model, channels_last=True)
    y = model(*inputs).sample
    assert_same(y, expected)
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert [call.fused for call in engine_calls if call.engine is linear and call.fused] == [["gate"], ["add"]]


def test_a_pipeline():
    pipeline = SimpleNamespace(unet=unet()[0], vae=vae()[0], text_encoder=torch.nn.GroupNorm(1, 1))
    stock = models.snapshot(pipeline.unet)
    assert apply(pipeline).fused_blocks == 18
    assert type(pipeline.text_encoder) is torch.nn.GroupNorm
    remove(pipeline)
    assert models.snapshot(pipeline.unet) == stock


def test_a_pipelines_controlnet():
    model = unet()[0]
    control = ControlNetModel.from_unet(model, conditioning_embedding_out_channels=(8,))
    inputs = (*unet()[1], torch.randn(2, 3, 8, 12))
    expected = models.seeded(control)(*inputs, return_dict=False)
    assert apply(SimpleNamespace(unet=model, controlnet=control)).fused_blocks == 8 + 4
    assert_same(control(*inputs, return_dict=False), expected)


def test_a_block_with_one_local_renamed_is_named_in_one_line(monkeypatch, tmp_path, caplog):
    source = Path(resnet.__file__).read_text(encoding="utf-8")
    (file := tmp_path / "resnet.py").write_text(source.replace("output_tensor", "result"), encoding="utf-8")
    monkeypatch.setattr(resnet.ResnetBlock2D, "forward", models.imported(file, resnet.__name__).ResnetBlock2D.forward)
    model, inputs = unet()
    expected = model(*inputs).sample
    report = apply(model)
    why_not = "FastNorm does not know forward in diffusers.models.resnet"
    assert {"rule": "diffusers block", "taken": 0, "total": 8, "why_not": [why_not]} in report.rules
    assert [f"diffusers block (8 of 8). {why_not}" in line for line in caplog.messages] == [True]
    assert_same(model(*inputs).sample, expected)


def test_a_peft_lora_added_merged_and_removed_after_apply():
    peft = pytest.importorskip("peft")
    stock, inputs = unet()
    plain = stock(*inputs).sample
    apply(patched := copy.deepcopy(stock))
    patched(*inputs)
    layers = ["conv1", "conv2", "conv_shortcut", "conv", "proj", "time_emb_proj"]
    config = peft.LoraConfig(r=2, lora_alpha=2, target_modules=layers, init_lora_weights=False)
    for step in (lambda m: m.add_adapter(config), lambda m: m.fuse_lora(), lambda m: m.unfuse_lora()):
        for model in (stock, patched):
            torch.manual_seed(1)
            step(model)
        assert_same(patched(*inputs).sample, stock(*inputs).sample)
    assert not torch.allclose(stock(*inputs).sample, plain, atol=1e-2)


@pytest.mark.parametrize("first", ["apply", "offload"])
def test_sequential_offloading(first):
    accelerate = pytest.importorskip("accelerate")
    model, inputs = unet()
    expected = model(*inputs).sample
    for step in (apply, lambda m: accelerate.cpu_offload(m, torch.device("cpu")))[:: 1 if first == "apply" else -1]:
        step(model)
    assert_same([model(*inputs).sample for _ in range(2)], [expected] * 2)


@pytest.mark.full
@pytest.mark.real_sizes
@pytest.mark.parametrize(
    ("cls", "name", "inputs"),
    [(UNet2DModel, "google/ddpm-cifar10-32", (2, 32, 500)), (AutoencoderKL, "stabilityai/sd-vae-ft-mse", (1, 64))],
)
def test_trained_weights(cls, name, inputs):
    try:
        model = cls.from_pretrained(name, low_cpu_mem_usage=False).eval()
    except OSError:
        pytest.skip(f"{name} cannot be had")
    inputs = (torch.randn(inputs[0], 3, inputs[1], inputs[1]).cumsum(2).cumsum(3).div(40).tanh(), *inputs[2:])
    expected = model(*inputs).sample
    assert apply(model).fused_blocks > 20
    assert (model(*inputs).sample - expected).norm() < 1e-4 * expected.norm()
