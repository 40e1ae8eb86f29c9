"""Half mode in a real A1111, by the flag and by the setting."""

import numpy as np
import pytest

from .webui import differs, only_on, running

pytestmark = only_on("a1111")


@pytest.fixture(scope="module", params=["flag", "setting"])
def host(data, request):
    flags, options = (["--force-fp16"], {}) if request.param == "flag" else ([], {"fastnorm_half_mode": True})
    with running(data, *flags, options=options) as webui:
        yield webui
        assert "Traceback" not in webui.log()


@pytest.mark.parametrize("checkpoint", ["sd1", "sd2", "sdxl"])
def test_the_same_picture_as_with_casting(host, checkpoint):
    host.select(checkpoint)
    prompts = ("a red fox", "a red fox<hypernet:seeded:1>")
    pictures = [host.generate(prompt=prompt) for prompt in prompts]
    assert "FastNorm half mode: True" in host.infotext
    assert differs(*pictures)
    host.call("POST", "/probe/keep-casting", params={"kept": True})
    try:
        assert all(
            np.abs(host.generate(prompt=p) - picture).mean() < 1 for p, picture in zip(prompts, pictures, strict=True)
        )
        assert not host.status()["half_mode"]
    finally:
        host.call("POST", "/probe/keep-casting", params={"kept": False})


def test_sd2_with_no_yaml_can_be_probed(host):
    host.generate(steps=1)
    assert host.call("GET", "/probe/sd2") in (True, False)
    assert host.status()["half_mode"]
