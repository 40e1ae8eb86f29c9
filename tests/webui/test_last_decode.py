"""The status and the panel tell how the last picture was decoded, and who cost it a gain."""

import pytest
import torch

from support import models

Z = torch.randn(1, 4, 16, 8)
NEIGHBOUR = """
def read(layer, inputs, output):
    output.mean()

class Tiles:
    def __call__(self, z):
        return z
"""


@pytest.fixture
def host(host):
    host.load_scripts()
    host.load_model()
    return host


@pytest.fixture
def neighbour(tmp_path):
    (file := tmp_path / "extensions/some-neighbour/scripts/main.py").parent.mkdir(parents=True)
    file.write_text(NEIGHBOUR)
    return models.imported(file, "neighbour")


@pytest.mark.parametrize("lora_functional", [False, True])
def test_how_it_ran(host, lora_functional):
    for choice, strips in (("auto", 0), ("on", 1), ("off", 0)):
        host.generate(Z, fastnorm_low_memory=choice, lora_functional=lora_functional)
        found = host.status()["last_decode"]
        assert found.pop("bytes") > 0
        assert found == {
            "width": 16,
            "height": 32,
            "dtype": "float32",
            "scaled": False,
            "rung": "strips" if strips else "whole",
            "strips": strips,
            "parked": 0,
            "moved": 0,
            "why_not": None,
        }
        assert host.panel()["headline"]["lamp"] == "on"


@pytest.mark.parametrize("key", ["fastnorm_enabled", "fastnorm_vae"])
def test_a_picture_with_fastnorm_off(host, key):
    host.generate(Z)
    host.generate(Z, **{key: False})
    assert host.status()["last_decode"] == {"why_not": "FastNorm was off for the VAE"}


def test_a_picture_that_fails_or_takes_another_decoder(host):
    host.generate(Z)
    host.shared.state.begin("txt2img")
    host.script.process(request := host.request())
    host.script.process_batch(request)
    assert host.status()["last_decode"]["width"] == 16
    host.shared.state.end()
    assert "failed, or was stopped" in host.status()["last_decode"]["why_not"]
    with pytest.raises(RuntimeError):
        host.generate(Z[:, :3])
    assert "failed (RuntimeError" in host.status()["last_decode"]["why_not"]
    assert host.status()["last_decode"]["failed"]
    host.generate()
    assert "TAESD" in host.status()["last_decode"]["why_not"]
    assert host.panel()["headline"]["lamp"] == "on"


@pytest.mark.parametrize("lost", ["memory", "both"])
def test_the_panel_names_the_extension_that_costs_a_gain(host, neighbour, lost):
    if lost == "memory":
        undo = host.vae.norm_out.register_forward_hook(neighbour.read).remove
    else:
        host.vae.forward, undo = neighbour.Tiles(), lambda: delattr(host.vae, "forward")
    host.generate(Z)
    panel = host.panel()
    assert [panel["status"]["last_decode"][key] for key in ("lost", "by")] == [lost, "some-neighbour"]
    assert panel["headline"]["lamp"] == "warning"
    assert [("some-neighbour" in item["text"], " off" in item["remedy"]) for item in panel["advice"]] == [(True, True)]
    undo()
    host.generate(Z)
    assert host.panel()["headline"]["lamp"] == "on"


@torch.no_grad()
def test_a_later_call_of_the_decoder_is_not_the_picture(host):
    host.generate(Z)
    host.vae(Z[..., :4])
    assert host.status()["last_decode"]["width"] == 16
