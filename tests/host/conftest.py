import numpy as np
import pytest

from . import comfyui, full_size, webui

_differences = {}


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A data folder. For A1111 and SD.Next it holds the small models."""
    if not webui.INSTALL:
        pytest.skip("set SD_WEBUI_DIR to a WebUI to run the host tests")
    folder = tmp_path_factory.mktemp("webui-data")
    if webui.KIND in ("a1111", "sdnext"):
        webui.make_small_models(folder)
    return folder


@pytest.fixture(scope="session")
def full_data(data):
    """The same folder, with the checkpoint "sd15" too."""
    full_size.write(data)
    return data


@pytest.fixture(scope="session")
def comfy_folder(tmp_path_factory):
    if not comfyui.INSTALL:
        pytest.skip("set COMFYUI_DIR to a ComfyUI to run these")
    comfyui.fill(folder := tmp_path_factory.mktemp("comfyui"))
    return folder


@pytest.fixture
def match(request):
    """Assert that two pictures are the same, to so many levels of 255 on average and at the worst pixel."""

    def compare(on, off, mean=1, worst=255):
        found = np.abs(on - off).mean(), np.abs(on - off).max()
        _differences[request.node.name] = np.maximum(found, _differences.get(request.node.name, 0))
        assert off.std() > 10, "a flat picture proves nothing"
        assert found[0] < mean
        assert found[1] <= worst

    return compare


@pytest.fixture
def on_and_off(match):
    """Generate with the toggle on, then off. Assert that the pictures match, and return the first."""

    def compare(host, **generation):
        on = host.generate(**generation)
        assert "FastNorm: True" in host.infotext
        assert sum(host.status()["norms"].values()) == host.inspect()["norms"] > 0
        with host.options(fastnorm_enabled=False):
            assert host.status()["norms"] == {"unet": 0, "vae": 0}
            off = host.generate(**generation)
            assert host.inspect()["channels_last"] == 0
        match(on, off)
        return on

    return compare


def pytest_terminal_summary(terminalreporter):
    if _differences:
        terminalreporter.section("mean and worst difference between FastNorm on and off, in levels of 255")
        for name, (mean, worst) in _differences.items():
            terminalreporter.line(f"{mean:6.3f} {worst:3.0f}  {name}")
