"""Half mode as a setting, and settings from the API, config.json, infotexts and the X/Y/Z plot."""

import copy
import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

from lib_patch import __version__

DEFAULTS = {
    **{"FastNorm VAE": "True", "FastNorm channels last": "auto", "FastNorm attention": "True"},
    **{"FastNorm half mode": "False", "FastNorm fp16 sums": "False"},
}
RELEASES = {
    f"{file.stem}, {name}": stored
    for file in sorted(Path(__file__).with_name("releases").glob("*.json"))
    for name, stored in json.loads(file.read_text()).items()
}


def test_half_mode_comes_and_goes(host):
    host.devices.dtype_unet = torch.float16
    host.load_scripts()
    host.load_model()
    stock = dict(vars(host.devices)), dict(vars(host.flags)), host.unet.dtype
    host.options["fastnorm_half_mode"] = True
    for host.options["fastnorm_enabled"] in (True, False):
        assert host.generate()["FastNorm half mode"]
        assert (host.status()["half_mode"], host.unet.dtype) == (True, torch.float16)
    host.options["fastnorm_half_mode"] = False
    assert host.generate() == {"FastNorm": False}
    assert (vars(host.devices), vars(host.flags), host.unet.dtype) == stock


@pytest.mark.parametrize("flag", ["--force-fp16", "--precision half", None])
def test_a_flag_that_overrules_the_box_for_half_mode_is_named(host, flag):
    host.flags.force_fp16, host.devices.force_fp16 = flag == "--force-fp16", flag == "--precision half"
    host.options["fastnorm_half_mode"] = flag is None
    host.load_scripts()
    assert (host.status()["half_mode"], host.status()["half_mode_flag"]) == (True, flag)
    assert (f"the flag {flag} keeps it on" in host.labels["fastnorm_half_mode"].hint) == bool(flag)


def test_half_mode_casts_where_the_host_counts_on_it(host, monkeypatch):
    class HypernetworkModule(nn.Linear):
        pass

    def depth(self, picture):
        return host.devices.force_fp16

    processing = type("Processing", (), {"depth2img_image_conditioning": depth})
    monkeypatch.setitem(sys.modules, "modules.processing", SimpleNamespace(StableDiffusionProcessing=processing))
    monkeypatch.setitem(
        sys.modules, "modules.hypernetworks.hypernetwork", SimpleNamespace(HypernetworkModule=HypernetworkModule)
    )
    host.devices.device, host.devices.autocast = torch.device("mps"), mock.MagicMock()
    host.options["fastnorm_half_mode"] = True
    host.load_scripts()
    assert (processing().depth2img_image_conditioning(None), host.devices.force_fp16) == (False, True)
    assert HypernetworkModule(2, 2)(torch.ones(2).half()).isfinite().all()


@pytest.mark.parametrize(
    ("pasted", "restored"),
    [
        ({"FastNorm": "True"}, {"FastNorm": "True", **DEFAULTS}),
        (
            {"FastNorm": "True", "FastNorm VAE": "False", "FastNorm backend": "naive", "FastNorm pack": "False"},
            {"FastNorm": "True", **DEFAULTS, "FastNorm VAE": "False"},
        ),
        ({"FastNorm": "False"}, {"FastNorm": "False", "FastNorm half mode": "False"}),
        ({"Steps": "20"}, {"Steps": "20"}),
        ({"FastNorm": "off"}, {"FastNorm": "False", "FastNorm half mode": "False"}),
        (
            {"FastNorm": "On", "FastNorm VAE": "0", "FastNorm channels last": "true"},
            {"FastNorm": "True", **DEFAULTS, "FastNorm VAE": "False", "FastNorm channels last": "on"},
        ),
    ],
    ids=["defaults", "first release's", "off", "made without us", "typed off", "typed on"],
)
def test_pasting(host, pasted, restored):
    host.devices.device = torch.device("mps")
    host.load_scripts()
    host.fire("infotext_pasted", "", pasted := dict(pasted))
    assert pasted == restored


def test_pasted_nonsense_is_named_and_leaves_that_setting_alone(host, capsys):
    host.options["fastnorm_vae"] = False
    host.load_scripts()
    with mock.patch("lib_patch.webui.pasting.gr") as gradio:
        host.fire("infotext_pasted", "", pasted := {"FastNorm": "on", "FastNorm VAE": "perhaps"})
    assert (pasted["FastNorm"], pasted["FastNorm VAE"]) == ("True", "False")
    message = "“FastNorm VAE” (fastnorm_vae) takes on or off, but not 'perhaps'. That setting was not pasted."
    gradio.Warning.assert_called_once_with(message)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", RELEASES)
def test_what_a_release_stored_opens_whole(host, caplog, name):
    config, infotext = RELEASES[name]["config"], RELEASES[name]["infotext"]
    host.devices.device = torch.device("mps")
    host.options.update(config)
    host.load_scripts()
    migrated = {key: "auto" if value in ("cpu", "cuda") else value for key, value in config.items()}
    assert host.options.items() >= migrated.items()
    assert [line for line in caplog.messages if "sums" not in line] == []

    entries = dict(re.findall(r"(FastNorm[\w ]*): (\w+)", infotext))
    host.fire("infotext_pasted", "", pasted := dict(entries))
    kept = {key: value for key, value in entries.items() if key in ("FastNorm", "FastNorm untiled", *DEFAULTS)}
    assert pasted == (DEFAULTS if config["fastnorm_enabled"] else {"FastNorm half mode": "False"}) | kept


@pytest.mark.parametrize("source", ["override", "options", "config.json"])
def test_values_mean_what_they_say(host, source):
    typed = {"fastnorm_vae": "false", "fastnorm_pack": 0, "fastnorm_attention": " Off", "fastnorm_low_memory": True}
    typed |= {"fastnorm_enabled": "YES", "fastnorm_channels_last": False, "fastnorm_backend": "CUDA"}
    host.options.update(typed if source == "config.json" else {})
    host.load_scripts()
    for key in typed if source == "options" else ():
        host.shared.opts.set(key, typed[key])
    assert host.generate(**typed if source == "override" else {}) == {
        **{"FastNorm": True, "FastNorm VAE": False, "FastNorm pack": False, "FastNorm attention": False},
        **{"FastNorm low memory": "on", "FastNorm channels last": "off"},
    }
    shown = [True, True, True, "auto", True, "auto"] if source == "override" else [False] * 3 + ["on", True, "off"]
    assert [host.options[key] for key in typed] == [*shown, "auto"]


@pytest.mark.parametrize("nonsense", ["perhaps", "", None, 2, ["on"]])
def test_nonsense_is_refused_by_name(host, nonsense):
    host.load_scripts()
    before = dict(host.options)
    for key in before:
        with pytest.raises(ValueError, match=rf"FastNorm.* \({key}\) takes .* but not"):
            host.generate(**{"fastnorm_pack": "off", key: nonsense})
    assert (host.options, host.generate()) == (before, {"FastNorm": True})


def test_nonsense_in_config_json_is_named_until_the_settings_are_applied(host):
    host.options["fastnorm_low_memory"] = "sometimes"
    host.load_scripts()
    (advice,) = host.panel()["advice"]
    assert "(fastnorm_low_memory) takes auto, on or off, but not 'sometimes'. It is now auto." in advice["text"]
    assert host.options["fastnorm_low_memory"] == "auto"
    host.shared.opts.set("fastnorm_low_memory", "auto")
    assert host.panel()["advice"] == []


def test_an_override_holds_for_its_job_or_for_good(host):
    host.load_scripts()
    request = host.request(fastnorm_enabled="off")
    with host.job():
        for each in (request, request, host.request()):  # as Loopback sends one again, and ADetailer one of its own
            assert host.process_images(each) == {"FastNorm": False}
    assert host.generate() == {"FastNorm": True}
    assert host.process_images(request) == {"FastNorm": False}, "from an extension that begins no job"
    assert host.generate() == {"FastNorm": True}
    request.override_settings_restore_afterwards = False
    with host.job():
        host.process_images(request)
    assert host.options["fastnorm_enabled"] is False


@pytest.fixture
def plot(host, monkeypatch):
    """Run a plot as the host does, given each axis's name and text. Return each cell's infotext.

    The grid's own infotext is left in `plot.grid`.
    """

    def run(*axes, meanwhile=lambda: None, **fields):
        request, cells = host.request(), [[]]
        vars(request).update({"script_args": ()} | fields)
        for letter, (name, text) in zip("xyz", axes, strict=False):
            read, apply, confirm = dict(grid.axis_options).get(name, (str.strip, mock.Mock(), mock.Mock()))
            confirm(request, values := [read(typed) for typed in text.split(",") if text])
            axis = SimpleNamespace(axis=SimpleNamespace(label=name), values=values)
            setattr(host.shared.state, f"xyz_plot_{letter}", axis)
            cells = [[*cell, (apply, value)] for cell in cells for value in values]
        run.grid = None
        with host.job():
            return [make(copy.copy(request), cell, meanwhile) for cell in cells]

    def make(request, cell, meanwhile):
        for apply, value in cell:
            apply(request, value, None)
        entries = host.process_images(request, meanwhile=meanwhile)
        request.extra_generation_params = entries | {"Script": "X/Y/Z plot"}
        run.grid = run.grid or processing.create_infotext(p=request)
        return entries

    processing = SimpleNamespace(create_infotext=lambda p: p.extra_generation_params)
    monkeypatch.setitem(sys.modules, "modules.processing", processing)
    host.shared.sd_upscalers = [SimpleNamespace(name=name) for name in ("Lanczos", "ESRGAN_4x")]
    grid = SimpleNamespace(
        axis_options=[], AxisOption=lambda name, read, apply, confirm: (name, (read, apply, confirm))
    )
    host.modules.scripts.scripts_data.append(SimpleNamespace(path="scripts/xyz_grid.py", module=grid))
    host.load_scripts()
    assert len(grid.axis_options) == len(host.options)
    return run


def test_a_plot(host, plot):
    host.options["fastnorm_enabled"] = False
    assert plot(("FastNorm low memory", "TRUE, auto"), ("FastNorm", "on, Off")) == [
        *({"FastNorm": True, "FastNorm low memory": "on"}, {"FastNorm": False}),
        *({"FastNorm": True}, {"FastNorm": False}),
    ]
    host.devices.device, host.devices.autocast = torch.device("mps"), mock.MagicMock()
    assert [cell.get("FastNorm half mode") for cell in plot(("FastNorm half mode", "1, 0"))] == [True, None]


@pytest.mark.parametrize(
    ("axes", "state", "words"),
    [
        ([("FastNorm", "")], {}, "“FastNorm” cannot be plotted, as it has no values. Type some .*: on, off"),
        ([("FastNorm", " , ")], {}, "it has no values"),
        ([("FastNorm", "on, True")], {}, "all its values mean on"),
        ([("FastNorm", "on, off")] * 2, {}, "it is on two axes"),
        ([("FastNorm untiled", "on, off")], {}, "no upscaler with a model"),
        ([("FastNorm VAE", "on, perhaps")], {}, "“FastNorm VAE” .* but not ' perhaps'"),
        ([("FastNorm half mode", "on, off")], {"force_fp16": True}, "--force-fp16 keeps it on"),
        ([("FastNorm half mode", "on, off")], {"no_half": True}, "ignored under --no-half"),
        ([("FastNorm half mode", "on, off")], {}, "a CPU cannot run"),
        ([("FastNorm fp16 sums", "on, off")], {}, "need an NVIDIA card"),
        ([("FastNorm attention", "on, off")], {}, "leaves the attention"),
        ([("FastNorm pack", "on, off")], {"device": torch.device("mps")}, "only on a CPU"),
        ([("FastNorm VAE", "on, off")], {"fastnorm_enabled": False}, "while “Use FastNorm” is off"),
        ([("FastNorm low memory", "on, off"), ("FastNorm VAE", "off")], {}, "while “Use it in the VAE too” is off"),
    ],
)
def test_a_plot_that_would_mislead_is_refused_before_its_first_picture(host, plot, axes, state, words):
    for place in (vars(host.flags), vars(host.devices), host.options):
        place.update({key: value for key, value in state.items() if key in place})
    with pytest.raises(ValueError, match=words):
        plot(*axes, meanwhile=pytest.fail)


def test_a_plot_of_untiled_needs_a_model_in_some_cell(host, plot):
    axis, hires = ("FastNorm untiled", "on, off,"), {"enable_hr": True, "hr_upscaler": "ESRGAN_4x"}
    host.options["upscaler_for_img2img"] = "ESRGAN_4x"
    for fields in (hires, {"init_images": ["a picture"]}, {"script_args": (0, "ESRGAN_4x")}):
        assert [cell.get("FastNorm untiled") for cell in plot(axis, **fields)] == [None, False]
    for fields in (hires | {"enable_hr": False}, hires | {"hr_upscaler": "Latent"}, {"script_args": ("Lanczos", "x")}):
        with pytest.raises(ValueError, match="no upscaler with a model"):
            plot(axis, **fields)
    assert len(plot(axis, ("Hires upscaler", "Lanczos, ESRGAN_4x"), **hires | {"hr_upscaler": "Latent"})) == 4


def test_a_grids_infotext_holds_the_settings_of_its_later_cells(host, plot):
    plot(("Hires upscaler", "Lanczos, ESRGAN_4x"))
    assert plot.grid["FastNorm untiled"]
    host.options.update(fastnorm_untiled=False, fastnorm_vae=False)
    assert plot(("FastNorm", "off, on"))[0] == {"FastNorm": False}
    host.fire("infotext_pasted", "", pasted := plot.grid | {"X Type": "FastNorm"})
    assert [pasted[f"FastNorm{name}"] for name in ("", " untiled", " VAE", " attention")] == [*["False"] * 3, "True"]


def test_a_setting_changed_during_a_plot_of_it_holds_afterwards(host, plot):
    changes = [False]
    cells = plot(
        ("FastNorm", "on, off, on"),
        meanwhile=lambda: changes and host.shared.opts.set("fastnorm_enabled", changes.pop()),
    )
    assert [cell["FastNorm"] for cell in cells] == [True, False, True]
    assert host.generate() == {"FastNorm": False}


def test_one_line_at_the_start(host, capsys):
    host.options["fastnorm_vae"] = False
    host.load_scripts()
    assert capsys.readouterr().err == f"FastNorm {__version__} is on for the UNet, on the CPU.\n"
