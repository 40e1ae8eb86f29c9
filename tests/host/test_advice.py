"""Follow each of the panel's remedies to the letter, through any restart, and generate."""

import json
import re

import pytest

from support.remedies import follow

from .webui import install, only_on, running, started, without_a_card

pytestmark = only_on("a1111")
on_a_cpu = without_a_card("it needs a WebUI with no card")


def only_advice(host):
    (advice,) = host.panel()["advice"]
    return advice["remedy"]


def assert_generates(host):
    assert host.generate(steps=1).std() > 10
    assert host.panel()["headline"] == {"text": "On", "lamp": "on"}


@on_a_cpu
@pytest.mark.parametrize("flags", [["--no-half"], ["--no-half", "--precision", "full"], ["--force-fp16", "--no-half"]])
def test_full_precision_on_a_cpu(data, flags):
    with running(data, *flags) as host:
        remedy = only_advice(host)
    with started(data, *(flags := follow(remedy, flags))) as host:
        assert_generates(host)
        assert (flags, host.panel()["advice"]) == (["--force-fp16"], [])


@on_a_cpu
def test_half_mode_turned_off_on_a_cpu_and_a_restart_in_that_state(data):
    with running(data, options={"fastnorm_half_mode": True}) as host:
        assert re.search(r"FastNorm [\d.]+ is on for the UNet and the VAE, in half mode, on the CPU\.", host.log())
        for _ in range(2):
            assert_generates(host)
            host.set(fastnorm_half_mode=False)
            assert (host.panel()["headline"]["lamp"], only_advice(host)) == ("warning", "Turn Half mode on.")
            host.set(fastnorm_half_mode=True)
        host.set(fastnorm_half_mode=False)
    with started(data, loads_model=False) as host:
        assert (host.panel()["headline"]["lamp"], only_advice(host)) == ("warning", "Turn Half mode on.")
        host.set(fastnorm_half_mode=True)
        assert_generates(host)


@on_a_cpu
def test_precision_full_alone_on_a_cpu(data):
    install(data)
    with started(data, *(flags := ["--precision", "full"]), loads_model=False) as host:
        remedy = only_advice(host)
    with started(data, *follow(remedy, flags)) as host:
        assert_generates(host)


@on_a_cpu
@pytest.mark.parametrize(("card", "flags"), [("RTX 3060", ["--no-half"]), ("GTX 1660", [])])
def test_flags_on_a_card(data, card, flags):
    with running(data, *flags, card=(card, 6)) as host:
        remedy = only_advice(host)
    with started(data, *follow(remedy, flags), card=(card, 6)) as host:
        assert_generates(host)


@pytest.fixture(scope="module")
def host(data):
    with running(data, "--force-fp16") as webui:
        yield webui


@pytest.mark.parametrize(
    ("setting", "words", "cure"),
    [
        ({"fastnorm_backend": "naive"}, "Set Backend to auto", {"fastnorm_backend": "auto"}),
        ({"fp8_storage": "Enable"}, "without FP8, turn it off", {"fp8_storage": "Disable"}),
        pytest.param(
            {"fastnorm_fp16_sums": True}, "Turn that setting off", {"fastnorm_fp16_sums": False}, marks=on_a_cpu
        ),
        pytest.param({"fastnorm_enabled": False}, "Turn FastNorm on", {"fastnorm_enabled": True}, marks=on_a_cpu),
    ],
)
def test_a_setting(host, setting, words, cure):
    host.set(**setting)
    assert [words in advice["remedy"] for advice in host.panel()["advice"] if advice["remedy"]] == [True]
    host.set(**cure)
    assert_generates(host)
    assert host.panel()["advice"] == []


def test_the_api_completes_an_infotext_as_pasting_does(host):
    host.generate(steps=1)
    with host.options(fastnorm_vae=False):
        reply = host.call("POST", "/sdapi/v1/txt2img", json={"infotext": host.infotext})
        assert "FastNorm VAE" not in json.loads(reply["info"])["infotexts"][0]
        assert host.status()["norms"]["vae"] == 0


@pytest.mark.parametrize("choice", ["InvokeAI", "sub-quadratic"])
def test_the_status_follows_the_webuis_attention(host, choice):
    with host.options(cross_attention_optimization=choice):
        assert host.status()["attention"] == choice
    assert host.status()["attention"] == "sdp"
