"""The WebUI layer on real ldm models and a stand-in for the host. tests/host runs it in a real one."""

import sys
from unittest import mock

import pytest
import torch
from PIL import Image
from torch import nn

from lib_patch import CLGroupNorm
from lib_patch.cli.bench import libraries
from lib_patch.ops.group_norm import cpu as cpu_kernel
from lib_patch.patching.families import ldm
from lib_patch.patching.rules import layers, norm
from support import models
from support.fake_host import STATUS


def ldm_namespaces():
    modules = [models.library("ldm", file.removeprefix("modules.")) for file in (ldm.UTIL, ldm.UNET, ldm.VAE)]
    owners = modules + [value for module in modules for value in vars(module).values() if isinstance(value, type)]
    return [dict(vars(owner)) for owner in owners]


@pytest.mark.small_layers
def test_loaded_three_times_and_unloaded_once(host):
    host.flags.force_fp16 = True
    host.load_model()
    stock = models.snapshot(host.unet), ldm_namespaces(), dict(vars(host.devices)), dict(vars(host.flags))
    host.load_scripts()
    once = models.snapshot(host.unet)
    host.load_scripts()
    host.load_scripts()
    assert models.snapshot(host.unet) == once != stock[0]
    assert max(len(m._forward_pre_hooks) for m in host.unet.modules()) == 1
    host.fire("script_unloaded")
    assert (models.snapshot(host.unet), ldm_namespaces(), vars(host.devices), vars(host.flags)) == stock


def test_status_and_infotext_follow_the_settings(host):
    host.load_scripts()
    assert host.status()["norms"] == {"unet": 0, "vae": 0}
    host.load_model()
    assert host.generate() == {"FastNorm": True}
    status = host.status()
    assert {row["rule"]: (row["taken"], row["total"]) for row in status.pop("rules")} == {
        **{"UNet block": (8, 8), "spatial transformer": (7, 7), "transformer block": (7, 7)},
        **{"feed-forward": (7, 7), "GEGLU": (7, 7), "VAE decoder": (1, 1), "upsampler": (1, 1)},
        **{"group norm": (38, 38), "convolution": (59, 59), "linear layer": (80, 80)},
    }
    assert status == {
        "enabled": True,
        "model": "model.safetensors",
        "norms": {"unet": 24, "vae": 14},
        "dtypes": {"unet": "float32", "vae": "float32"},
        "device": "cpu",
        "backend": "cpu",
        "channels_last": True,
        "packed_bytes": 0,
        "attention": None,
        "cudnn_attention": False,
        "replay": None,
        "last_decode": {"why_not": "the WebUI used another decoder, such as TAESD"},
        "last_upscale": None,
        "half_mode": False,
        "half_mode_flag": None,
        "pending": False,
        "fallback": None,
        "notices": [],
    }
    host.options.update(fastnorm_vae=False, fastnorm_backend="naive", fastnorm_channels_last=["nonsense"])
    assert host.generate() == {"FastNorm": True, "FastNorm VAE": False, "FastNorm backend": "naive"}
    assert (host.status()["norms"], host.status()["backend"]) == ({"unet": 24, "vae": 0}, "naive")
    host.options["fastnorm_enabled"] = False
    assert host.generate() == {"FastNorm": False}
    assert host.status()["norms"] == {"unet": 0, "vae": 0}


@pytest.mark.parametrize("key", ["fastnorm_enabled", "fastnorm_half_mode"])
def test_a_setting_changed_during_a_picture_waits_though_a_refiner_is_loaded(host, key):
    host.load_scripts()
    host.load_model()
    first = host.generate()
    host.shared.state.begin("txt2img")
    with host.queue_lock:
        host.options[key] = key != "fastnorm_enabled"
        host.labels[key].onchange()
        host.load_model(name="refiner.safetensors")
        assert (host.status()["norms"]["unet"], host.status()["half_mode"], host.status()["pending"]) == (
            24,
            False,
            True,
        )
    host.shared.state.end()
    assert host.generate() != first


def test_unknown_code_is_named_once_in_the_log_and_in_the_status(host, monkeypatch, caplog):
    host.load_scripts()
    host.load_model()
    cls = models.library("ldm", "attention").GEGLU
    with monkeypatch.context() as patch:
        patch.setattr(cls, "forward", models.doubled(cls.forward))
        host.generate(), host.generate()
        (row,) = (row for row in host.status()["rules"] if row["taken"] < row["total"])
        assert row == {
            "rule": "GEGLU",
            "taken": 0,
            "total": 7,
            "why_not": [f"FastNorm does not know forward in {models.__name__}"],
        }
        assert ["GEGLU (7 of 7). FastNorm does not know" in line for line in caplog.messages] == [True]
        assert "0 of 7; FastNorm does not know" in host.client.get("/fastnorm/panel/report").json()
        assert ["GEGLU" in advice["text"] for advice in host.panel()["advice"]] == [True]
    host.generate()
    assert host.status()["notices"] == []


@pytest.mark.usefixtures("no_grad")
def test_a_setting_that_has_nothing_to_do_with_packs_keeps_them(host):
    host.load_scripts()
    host.load_model()
    host.unet(*models.unet()[1])
    packed = host.status()["packed_bytes"]
    host.options.update(fastnorm_attention=False, fastnorm_low_memory="on", fastnorm_fp16_sums=True)
    assert host.status()["packed_bytes"] == packed > 0
    host.options["fastnorm_pack"] = False
    assert host.status()["packed_bytes"] == 0


def test_a_running_job_is_left_alone(host):
    host.load_scripts()
    host.load_model()
    host.options["fastnorm_enabled"] = False
    with host.modules.call_queue.queue_lock:
        assert host.status()["norms"]["unet"] > 0
        assert [item["remedy"] for item in host.panel()["advice"]] == ["It applies from the next generation."]
    assert host.status()["norms"]["unet"] == 0


def test_status_gives_the_reason_for_a_fallback(host, monkeypatch):
    monkeypatch.setattr(cpu_kernel, "prepare", lambda device, dtype: "no Numba")
    host.load_scripts()
    host.load_model()
    assert (host.status()["backend"], host.status()["fallback"]) == ("torch", "no Numba")


def test_another_device_gets_torchs_kernel_and_keeps_its_layout(host):
    host.devices.device = torch.device("mps")
    host.load_scripts()
    host.load_model()  # on the CPU for now, as under --medvram
    status = host.status()
    assert (status["backend"], status["channels_last"]) == ("torch", False)
    assert "mps" in status["fallback"]
    assert all(parameter.is_contiguous() for parameter in host.unet.parameters())


@pytest.mark.parametrize(("scale", "size"), [(1.5, (144, 104)), (1, (96, 64)), (0.3, (24, 16)), (0.05, (5, 3))])
def test_upscalers_give_the_hosts_size(host, scale, size):
    host.load_scripts()
    (cls,) = sys.modules["modules.upscaler"].Upscaler.__subclasses__()
    image = Image.new("RGB", (100, 70), "teal")
    for _, path, upscaler in cls(None).scalers:
        assert upscaler.upscale(image, scale, path) == Image.new("RGB", size, "teal")
        assert upscaler.do_upscale(image, path).size == (int(100 * scale), int(70 * scale))


def test_an_unknown_vae_keeps_its_layout(host):
    """SD3's draws its noise with `randn_like`, which depends on the layout."""
    host.load_scripts()
    host.load_model(vae=nn.Sequential(nn.Conv2d(4, 8, 3), nn.GroupNorm(2, 8)))
    assert host.status()["norms"]["vae"] == 1
    assert host.vae[0].weight.is_contiguous()


@pytest.mark.usefixtures("no_grad")
def test_packs_follow_their_setting(host):
    def packed_bytes():
        infotext = host.generate()
        host.unet(*models.unet()[1])
        return host.status()["packed_bytes"], infotext.get("FastNorm pack")

    host.load_scripts()
    host.load_model()
    assert 0 < packed_bytes()[0] <= sum(parameter.nbytes for parameter in host.unet.parameters())
    host.options["fastnorm_pack"] = False
    assert packed_bytes() == (0, False)
    host.options["fastnorm_pack"], host.devices.fp8 = True, True
    assert packed_bytes() == (0, None)


def test_layers_of_a_model_that_waits_on_the_cpu_stay_torchs(host):
    host.devices.device = torch.device("mps")
    host.load_scripts()
    host.load_model()
    assert not any(map(layers.has_engine, nn.ModuleList([host.unet, models.unet()[0]]).modules()))


@pytest.mark.parametrize(("device", "is_known"), [("cpu", True), ("cpu", False), ("mps", False)])
@pytest.mark.small_layers
def test_spandrels_models_follow_the_toggle(host, device, is_known):
    host.load_scripts()
    model = nn.Sequential(libraries.esrgan()(num_blocks=1), nn.GroupNorm(1, 3))
    model = model[0] if is_known else model[1:]
    stock = models.snapshot(model)
    assert host.modules.modelloader.load_spandrel_model(model, device=device).model is model
    patched = models.snapshot(model)
    assert patched != stock
    assert vars(model if is_known else model[0])["_fastnorm_state"].options.channels_last == is_known
    for host.options["fastnorm_enabled"], expected in ((False, stock), (True, patched)):
        host.generate()
        assert models.snapshot(model) == expected


def test_layers_built_later(host):
    def build():
        util = models.library("ldm", "diffusionmodules.util")
        attention, vae = models.library("ldm", "attention"), models.library("ldm", "diffusionmodules.model")
        made = [util.GroupNorm32(2, 4), util.normalization(32), attention.Normalize(32), vae.Normalize(32)]
        return nn.ModuleList([*made, models.unet()[0]])

    def swapped(model):
        return {isinstance(layer, CLGroupNorm) for layer in model.modules() if isinstance(layer, nn.GroupNorm)}

    host.load_scripts()
    cached = build()
    assert swapped(cached) == {True}
    assert type(nn.GroupNorm(2, 4)) is nn.GroupNorm
    host.options["fastnorm_enabled"] = False
    host.generate()
    assert swapped(cached) == swapped(build()) == {False}
    host.options["fastnorm_enabled"] = True
    host.generate()
    assert swapped(cached) == {True}


def test_a_wrapper_put_over_ours_survives_unloading(host, monkeypatch):
    attention = models.library("ldm", "attention")
    monkeypatch.setattr(attention, "Normalize", attention.Normalize)
    host.load_scripts()
    ours = attention.Normalize
    attention.Normalize = lambda channels: [ours(channels)]
    host.fire("script_unloaded")
    assert type(attention.Normalize(32)[0]) is nn.GroupNorm


def test_failure_is_one_line(host, monkeypatch, caplog):
    monkeypatch.setattr(norm.RULE, "make", mock.Mock(side_effect=MemoryError("planted fault")))
    host.load_scripts()
    host.load_model()
    assert host.generate() == {"FastNorm": False}
    attempts = norm.RULE.make.call_count
    assert host.status()["norms"] == {"unet": 0, "vae": 0}
    assert norm.RULE.make.call_count == attempts, "the panel keeps asking, which must not keep patching"
    assert caplog.messages == ["FastNorm: patching failed, so the model stays stock (MemoryError: planted fault)."]


@pytest.mark.small_layers
def test_host_with_no_ldm_and_a_broken_basicsr(host, monkeypatch, tmp_path, caplog):
    for name in [name for name in sys.modules if name.partition(".")[0] in ldm.LIBRARIES]:
        monkeypatch.setitem(sys.modules, name, None)
    (tmp_path / "basicsr.py").write_text("raise RuntimeError")
    monkeypatch.syspath_prepend(tmp_path)
    host.flags.force_fp16 = True
    host.load_scripts()
    assert host.generate() == {"FastNorm": True, "FastNorm half mode": True}
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("flags", "state", "named"),
    [
        ({}, {}, None),
        ({"no_half": True}, {}, "--no-half"),
        ({"precision": "full"}, {}, "--precision full"),
        ({}, {"fp8": True}, "FP8"),
    ],
)
def test_force_fp16(host, caplog, flags, state, named):
    vars(host.flags).update(force_fp16=True, **flags)
    vars(host.devices).update(state)
    host.load_scripts()
    host.load_model()
    host.generate()
    assert host.devices.force_fp16 == (named is None)
    assert [named in line for line in caplog.messages] == ([True] if named else [])


def test_force_fp16_on_a_torch_without_half_operations(host, caplog, monkeypatch):
    monkeypatch.setattr(torch, "layer_norm", mock.Mock(side_effect=RuntimeError("not implemented for 'Half'")))
    host.flags.force_fp16 = True
    host.load_scripts()
    host.load_scripts()
    assert (host.flags.no_half, host.devices.force_fp16, host.devices.dtype_vae) == (True, False, torch.float32)
    assert ["runs in fp32" in line for line in caplog.messages] == [True]


@pytest.mark.small_layers
def test_force_fp16_widens_the_text_encoder_whatever_the_toggle(host):
    host.flags.force_fp16, host.options["fastnorm_enabled"] = True, False
    host.load_scripts()
    host.load_model()
    encoder = host.model_data.sd_model.cond_stage_model = nn.Linear(2, 2)
    host.generate()
    assert layers.has_engine(encoder)
    host.fire("script_unloaded")
    assert not layers.has_engine(encoder)


@pytest.mark.parametrize("loaded_first", [False, True])
def test_force_fp16_drops_the_upcast_of_norms(host, monkeypatch, loaded_first):
    host.flags.force_fp16, host.options["fastnorm_enabled"] = True, False
    for step in (host.load_model, host.load_scripts)[:: 1 if loaded_first else -1]:
        step()
    monkeypatch.setattr(torch, "group_norm", lambda x, *rest: seen.append(x.dtype) or x)
    seen, x = [], torch.ones(1, 64, 2, dtype=torch.float16)
    host.unet.out[0].half()(x)
    assert host.unet.out[0].float()(x).dtype == torch.float16  # as --upcast-sampling leaves it
    host.fire("script_unloaded")
    host.unet.out[0].half()(x)
    assert seen == [torch.float16, torch.float32, torch.float32]


def test_a_host_with_its_own_force_fp16_is_left_to_it(host, caplog):
    host.flags.force_fp16 = True
    del host.flags.fastnorm_added_its_flag
    host.load_scripts()
    host.load_model()
    assert (host.devices.force_fp16, host.flags.precision, caplog.messages) == (False, "autocast", [])


def test_api_auth(host):
    host.flags.api_auth = "ann:one,bo:two"
    host.load_scripts()
    attempts = [None, ("ann", "two"), ("ann", ""), ("bo", "two")]
    assert [host.client.get(STATUS, auth=auth).status_code for auth in attempts] == [401, 401, 401, 200]


def test_status_on_a_card(card, host):
    host.devices.device = torch.device("cuda")
    host.load_scripts()
    host.load_model()
    host.unet.half()
    host.generate()
    assert [host.status()[key] for key in ("backend", "fallback", "channels_last")] == ["cuda", None, True]
    card.driver.plant_error(b"cuLaunchKernel", 701)
    CLGroupNorm(2, 4)(torch.randn(2, 4, 3))
    host.generate()
    assert [host.status()[key] for key in ("backend", "channels_last")] == ["torch", False]
    assert "LAUNCH_OUT_OF_RESOURCES" in host.status()["fallback"]


@pytest.mark.small_layers
def test_an_esrgan_loaded_on_the_cpu_is_patched_for_where_it_will_run(host):
    host.devices.device_esrgan, model = torch.device("mps"), libraries.esrgan()(num_blocks=1)
    host.load_scripts()
    host.modules.modelloader.load_spandrel_model(model, device="cpu")
    assert not any(map(layers.RULE.is_on, model.modules()))


def test_an_update_under_reload_ui_says_to_restart(host, caplog, monkeypatch):
    host.load_scripts()
    monkeypatch.setattr(sys.modules["lib_patch.webui.extension"], "_last_change", lambda: 2e9)
    host.load_scripts()
    assert ["Restart the WebUI" in line for line in caplog.messages] == [True]


def test_a_second_picture_patches_nothing_unless_the_model_has_changed(host, monkeypatch):
    host.load_scripts()
    host.load_model()
    host.generate()
    session = sys.modules["lib_patch.webui.session"]
    monkeypatch.setattr(session, "patch", patch := mock.Mock(side_effect=session.patch))
    cls = type(host.unet.middle_block)
    changes = (
        lambda: host.unet.middle_block.append(nn.GroupNorm(2, 4)),
        host.unet.half,
        lambda: monkeypatch.setattr(cls, "forward", models.doubled(cls.forward)),
        lambda: session.remove(host.vae),
    )
    for change in changes:
        host.generate()
        assert not patch.called
        change()
        host.generate()
        assert patch.called
        patch.reset_mock()
