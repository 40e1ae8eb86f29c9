"""Forge, reForge and unknown hosts, on stand-ins. tests/host/test_forks.py runs the real ones."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import lib_patch
from lib_patch import CLGroupNorm, runner
from support import ROOT, models

pytestmark = pytest.mark.usefixtures("no_grad")
_LDM = "ldm_patched.ldm.modules"
HOMES = {
    "forge": {
        "ops": "backend.operations",
        **{"unet": "backend.nn.unet", "attention": "backend.nn.unet", "vae": "backend.nn.vae"},
        **{"control": "backend.nn.cnets.cldm", "manager": "backend.memory_management"},
    },
    "reforge": {
        "ops": "ldm_patched.modules.ops",
        "unet": f"{_LDM}.diffusionmodules.openaimodel",
        **{"attention": f"{_LDM}.attention", "vae": f"{_LDM}.diffusionmodules.model"},
        **{"control": "ldm_patched.controlnet.cldm", "manager": "ldm_patched.modules.model_management"},
    },
}


@pytest.fixture(params=HOMES)
def fork(request, monkeypatch):
    found = SimpleNamespace(name=request.param)
    for role, home in HOMES[request.param].items():
        setattr(found, role, module := models.imported(ROOT / "tests/support/fork_classes.py", home))
        monkeypatch.setitem(sys.modules, home, module)
    module.enter_in_the_table(monkeypatch)
    monkeypatch.setitem(sys.modules, "modules_forge", SimpleNamespace())
    found.manager.args = SimpleNamespace(all_in_fp16=False, all_in_fp32=False)
    found.manager.unet_dtype = lambda: torch.float16 if found.manager.args.all_in_fp16 else torch.float32
    return found


def in_the_forks_classes(fork, block, cls):
    block.__class__ = cls
    for norm in (layer for layer in block.modules() if isinstance(layer, nn.GroupNorm)):
        norm.half().__class__ = fork.ops.GroupNorm
        norm.forge_online_loras = 0.5
    return block


@pytest.mark.small_layers
def test_res_block_with_cast_weights_and_an_online_lora(fork, kernel_calls):
    block, inputs = models.res_block()
    in_the_forks_classes(fork, block, fork.unet.ResBlock)
    wrapping = {"group_norm_wrapper": lambda norm, x, options: -norm(x)}
    expected = block(*inputs), block(*inputs, wrapping)
    assert lib_patch.apply(block).norms == 2
    models.assert_same((block(*inputs), block(*inputs, wrapping)), expected)
    assert [call.silu for call in kernel_calls] == [True, True, False, False]


@pytest.mark.parametrize("activation", [nn.SiLU, nn.Tanh])
def test_a_vae_with_cast_weights_and_an_online_lora_fuses_only_a_silu(fork, kernel_calls, activation, monkeypatch):
    model, inputs = models.vae("Decoder")
    in_the_forks_classes(fork, model, type(model))
    monkeypatch.setattr(models.library("ldm", "diffusionmodules.model"), "nonlinearity", activation())
    expected = model(*inputs)
    lib_patch.apply(model)
    models.assert_same(model(*inputs), expected)
    assert sum(call.silu for call in kernel_calls) == 13 * (activation is nn.SiLU)


@pytest.mark.parametrize(("change", "fused"), [("  # a remark", 1), (" * 0.5", 0), (" * options.get('scale', 2)", 0)])
def test_a_block_that_the_fork_has_changed_is_not_fused(fork, change, fused, tmp_path):
    line = "self.out_layers(h + self.emb_layers(emb)[..., None, None])"
    source = (ROOT / "tests/support/fork_classes.py").read_text()
    assert line in source
    (file := tmp_path / "changed.py").write_text(source.replace(line, line + change))
    block, inputs = models.res_block()
    expected = in_the_forks_classes(fork, block, models.imported(file, fork.unet.__name__).ResBlock)(*inputs)
    report = lib_patch.apply(block)
    assert (report.norms, report.fused_blocks) == (2, fused)
    models.assert_same(block(*inputs), expected)


def test_transformer_keeps_the_layout_and_tells_its_blocks_their_place(fork):
    class Block(nn.Module):
        def forward(self, x, context, transformer_options):
            return x * context + transformer_options["block_index"] * transformer_options["patch"]

    model = fork.attention.SpatialTransformer([Block(), Block()])
    x = torch.randn(2, 8, 3, 5).contiguous(memory_format=torch.channels_last)
    expected = model(x, 3, {"patch": 7})
    lib_patch.apply(model, channels_last=True, pack=False)
    actual = model(x, 3, {"patch": 7})
    models.assert_same(actual, expected)
    assert expected.is_contiguous()
    assert actual.is_contiguous(memory_format=torch.channels_last)


def load_model(host, fork):
    cls = fork.unet.IntegratedUNet2DConditionModel if fork.name == "forge" else fork.unet.UNetModel
    unet = cls(nn.Conv2d(4, 4, 3), fork.ops.GroupNorm(2, 4))
    patcher = SimpleNamespace(model=nn.ModuleDict({"diffusion_model": unet}))
    objects = SimpleNamespace(unet=patcher, vae=SimpleNamespace(first_stage_model=fork.ops.GroupNorm(2, 4)))
    host.model_data.sd_model = SimpleNamespace(forge_objects=objects)
    host.generate()
    return unet


def test_a_forks_weights_stay_where_and_as_they_are(host, fork):
    """It saves them under a LoRA to put them back later, and may register their addresses with CUDA."""
    host.options["fastnorm_enabled"] = False
    host.load_scripts()
    weight = load_model(host, fork)[0].weight
    before = weight.data_ptr(), weight.stride()
    host.options["fastnorm_enabled"] = True
    host.generate()
    assert host.status()["norms"] == {"unet": 1, "vae": 1}
    assert (weight.data_ptr(), weight.stride()) == before


def test_control_net_built_while_torchs_classes_are_rebound(host, fork, monkeypatch):
    host.load_scripts()
    with monkeypatch.context() as patch:
        patch.setattr(nn, "GroupNorm", fork.ops.GroupNorm)
        control = fork.control.ControlNet()
    assert isinstance(control.norm, CLGroupNorm)
    host.fire("script_unloaded")
    assert type(control.norm) is fork.ops.GroupNorm


@pytest.mark.parametrize(("name", "arch"), [("GeForce GTX 1660", 75), ("GeForce GTX 1080", 61)])
def test_half_mode_leaves_the_forks_guards_for_gtx_cards(card, host, fork, caplog, name, arch):
    card.name, card.variable("card_arch").value = name, arch
    host.flags.force_fp16, host.devices.device = True, torch.device("cuda")
    host.load_scripts()
    assert not fork.manager.args.all_in_fp16
    assert [name in line for line in caplog.messages] == [True]


@pytest.mark.parametrize("fork", ["forge"], indirect=True)
def test_neo_has_other_flags_and_a_vae_in_inference_mode(host, fork, kernel_calls, monkeypatch):
    fork.manager.args = SimpleNamespace(force_fp16=True, force_fp32=False)
    host.load_scripts()
    assert host.status()["half_mode"]
    assert "Forge Neo" in host.client.get("/fastnorm/panel/report").json()

    model, inputs = models.vae("Decoder")
    for cls in {type(model), type(model.mid.block_1)}:
        monkeypatch.setattr(cls, "forward", torch.inference_mode()(cls.forward))
    assert lib_patch.apply(model).fused_blocks == 6
    models.assert_as_stock(model, inputs)
    assert sum(call.silu for call in kernel_calls) == 2 * 13


@pytest.mark.parametrize("in_fp32", [False, True])
def test_force_fp16_is_the_forks_own_flag(host, fork, caplog, in_fp32):
    host.flags.force_fp16, fork.manager.args.all_in_fp32 = True, in_fp32
    host.load_scripts()
    assert fork.manager.args.all_in_fp16 == host.status()["half_mode"] != in_fp32
    assert ["--all-in-fp32" in line for line in caplog.messages] == [True] * in_fp32
    host.fire("script_unloaded")
    assert (fork.manager.args.all_in_fp16, host.flags.precision) == (False, "autocast")


def test_an_unknown_host_gets_the_generic_swap(host, caplog):
    host.load_scripts()
    host.model_data.sd_model = SimpleNamespace(unet=nn.Sequential(nn.GroupNorm(2, 4)), vae=None)
    assert host.generate() == {"FastNorm": True}
    assert (host.status()["norms"], caplog.messages) == ({"unet": 1, "vae": 0}, [])


@pytest.mark.parametrize(
    ("missing", "still_swaps"),
    [
        ("call_queue", False),
        ("sd_models.model_data", False),
        ("script_callbacks.on_script_unloaded", False),
        ("initialize_util", True),
        ("processing", True),
        ("shared.OptionInfo", True),
    ],
)
def test_a_host_that_lacks_something_gets_one_line(host, caplog, capsys, monkeypatch, missing, still_swaps):
    host.load_model()
    capsys.readouterr()
    stock, (*owner, name) = models.snapshot(host.unet), missing.split(".")
    monkeypatch.delattr(getattr(host.modules, *owner) if owner else host.modules, name)
    host.load_scripts()
    (line,) = caplog.messages + capsys.readouterr().out.splitlines()
    assert line.startswith("FastNorm: ")
    assert name in line
    assert (models.snapshot(host.unet) != stock) == (host.script is not None) == still_swaps


def test_the_fork_is_told_what_the_vae_needs(host, fork):
    def stock(shape, dtype):
        return 2178 * 64 * shape[2] * shape[3] * dtype.itemsize

    class Wrapper(SimpleNamespace):
        """Which can be referred to weakly."""

    host.load_scripts()
    load_model(host, fork)
    decoder, (z,), fork.manager.load_models_gpu = *models.vae("Decoder", ch=128), mock.Mock()
    vae = Wrapper(first_stage_model=nn.ModuleDict({"decoder": decoder}), memory_used_decode=stock, patcher="patcher")
    vars(vae).update(downscale_ratio=8, device=z.device)
    host.model_data.sd_model.forge_objects.vae = vae
    host.generate()
    question = (1, 4, 256, 256), torch.float16
    assert (answer := vae.memory_used_decode)(*question) < 3e8
    runner.state_of(decoder).make_room(1e12)
    fork.manager.load_models_gpu.assert_called_once_with(["patcher"], memory_required=stock(*question))
    with mock.patch.dict(vars(decoder), forward="Tiled VAE's"):
        assert answer(*question) == stock(*question)
    host.generate(fastnorm_vae=False)
    assert (vae.memory_used_decode, answer(*question)) == (stock, stock(*question))
