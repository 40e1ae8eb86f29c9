"""Half mode as a setting, pasted infotexts, and the X/Y/Z plot."""

import sys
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
    ],
    ids=["defaults", "first release's", "off", "made without us"],
)
def test_pasting(host, pasted, restored):
    host.devices.device = torch.device("mps")
    host.load_scripts()
    host.fire("infotext_pasted", "", pasted := dict(pasted))
    assert pasted == restored


def test_the_first_releases_settings_stay_as_they_are(host):
    stored = {"fastnorm_enabled": True, "fastnorm_backend": "cpu", "fastnorm_vae": False}
    host.options.update(stored := stored | {"fastnorm_channels_last": "off", "fastnorm_pack": False})
    host.load_scripts()
    assert host.options.items() >= stored.items()
    assert list(host.generate().values()) == [True, "cpu", False, "off", False]


def test_xyz_axes(host):
    grid = SimpleNamespace(
        axis_options=[], AxisOption=lambda label, _, apply, confirm, choices: (confirm, apply, choices())
    )
    host.modules.scripts.scripts_data.append(SimpleNamespace(path="scripts/xyz_grid.py", module=grid))
    host.load_scripts()
    request = SimpleNamespace(override_settings={})
    for _, apply, choices in grid.axis_options:
        apply(request, choices[1], choices)
    assert set(request.override_settings) == set(host.labels) - {"fastnorm_panel"}
    assert list(request.override_settings.values())[:4] == [False, "naive", False, "on"]

    confirm, apply, _ = grid.axis_options[0]
    for typed, value in {"on": True, " Off": False, "TRUE": True, "0": False, "yes": True}.items():
        confirm(request, [typed])
        apply(request, typed, [typed])
        assert request.override_settings["fastnorm_enabled"] is value
    for confirm, *_ in grid.axis_options:
        with pytest.raises(ValueError, match=r"the axis FastNorm.* takes .* but not 'perhaps'"):
            confirm(request, ["perhaps"])


def test_one_line_at_the_start(host, capsys):
    host.options["fastnorm_vae"] = False
    host.load_scripts()
    assert capsys.readouterr().err == f"FastNorm {__version__} is on for the UNet, on the CPU.\n"
