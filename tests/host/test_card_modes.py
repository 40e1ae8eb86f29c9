"""FastNorm's CUDA branch against the toggle off, in each mode that users run. `python dev.py matrix` runs this.

The WebUI runs on the simulated GPU, unless it has a real one. Then the modes that need another card are skipped.
"""

import contextlib
import re
import subprocess
from typing import NamedTuple

import pytest

from . import full_size
from .replaying import replayed
from .webui import (
    ENVIRONMENT,
    HERE,
    INSTALL,
    IS_NEO,
    KIND,
    PICTURE,
    PROJECT,
    differs,
    has_card,
    only_on,
    python,
    running,
    without_a_card,
)

pytestmark = only_on("a1111", "forge", "reforge")
MEAN, WORST = 0.5, 8  # levels of 255
USUAL_CARD = ("RTX 3060" if KIND == "a1111" else "RTX 2060", 12)  # from the RTX 30s on, the forks' VAE is in bfloat16


class Mode(NamedTuple):
    flags: tuple = ()
    options: dict = {}  # noqa: RUF012
    card: tuple = USUAL_CARD
    storage: str = ""
    """Forge's "Diffusion in Low Bits"."""
    families: tuple = ("sd1", "sd2", "sdxl")
    replayed: str = "the whole step"
    """A pattern for what the status says with Replay steps on."""


_FP8, _HALF, _GTX = {"fp8_storage": "Enable"}, {"fastnorm_half_mode": True}, ("GTX 1660", 6)
_SD15, _OFFLOADED = ("sd15",), ".*because some of its weights are offloaded"
MODES = {
    "a1111": {
        "no flags": Mode(),
        "half mode": Mode(options=_HALF),
        "FP8": Mode(options=_FP8),
        "GTX 16": Mode(card=_GTX),
        "GTX 16 with FP8": Mode(options=_FP8, card=_GTX, replayed="none"),
        "--lowvram": Mode(("--lowvram",), replayed=_OFFLOADED),
        **{flag: Mode((flag,)) for flag in ("--medvram", "--no-half-vae", "--upcast-sampling")},
        "--upcast-sampling in half mode": Mode(("--upcast-sampling",), _HALF),
    },
    "forge": {
        "no flags": Mode(families=("sd15", "sdxl") if IS_NEO else ("sd15", "sd21", "sdxl")),
        "no flags, with a bfloat16 VAE": Mode(card=("RTX 3060", 12), families=_SD15),
        "half mode": Mode(options=_HALF, families=_SD15),
        "FP8": Mode(storage="float8-e4m3fn", families=("sd15", "sdxl")),
        "FP8 with online LoRAs": Mode(storage="float8-e4m3fn (fp16 LoRA)", families=_SD15),
        "FP8 with --cuda-stream": Mode(("--cuda-stream",), storage="float8-e4m3fn", families=_SD15, replayed="none"),
        "GTX 16": Mode(card=_GTX, families=_SD15),
        "offloading": Mode(card=("RTX 2060", 2), families=_SD15, replayed=_OFFLOADED),
    },
    "reforge": {
        "no flags": Mode(families=_SD15),
        "FP8": Mode(("--unet-in-fp8-e4m3fn",), families=_SD15),
        "offloading": Mode(card=("RTX 2060", 2), families=_SD15, replayed=_OFFLOADED),
    },
}.get(KIND, {})


@pytest.fixture(scope="module")
def mode(request):
    return MODES[request.param]


@pytest.fixture(scope="module")
def host(request, mode):
    if has_card() and mode.card != USUAL_CARD:
        pytest.skip(f"needs a {mode.card[0]} of {mode.card[1]} GB")
    data = request.getfixturevalue("data" if KIND == "a1111" else "full_data")
    choices = {"options": mode.options, "card": None if has_card() else mode.card, "checkpoint": mode.families[0]}
    for family in {"sd21", "sdxl"} & set(mode.families) if KIND == "forge" else ():
        full_size.write_family(data, family)
    with running(data, *mode.flags, **choices) as webui:
        if mode.storage:
            webui.call("POST", "/probe/storage", params={"choice": mode.storage})
        yield webui
        assert "Traceback" not in webui.log().partition("Startup time")[2]


def draw(host, is_on, **request):
    """The picture, and its counts."""
    with contextlib.nullcontext() if is_on else host.options(fastnorm_enabled=False):
        host.call("GET", "/probe/counts")
        picture = host.generate(**{"steps": 4 if KIND == "a1111" else 1} | request)
        assert f"FastNorm: {is_on}" in host.infotext
        return picture, host.call("GET", "/probe/counts")


@pytest.mark.parametrize(
    ("mode", "family"), [(name, family) for name in MODES for family in MODES[name].families], indirect=["mode"]
)
def test_the_same_picture(host, mode, family, match):
    host.select(family)
    kinds = ("norm", "conv", "linear") if KIND == "a1111" else ("lora",)
    with_loras = {"prompt": "a red fox" + "".join(f"<lora:{family}-{kind}:0.5>" for kind in kinds)}
    pictures, streams = [], "--cuda-stream" in mode.flags  # a block that casts on a second stream runs its own code
    for request in (
        {},
        with_loras,
        {"init_images": [PICTURE], "denoising_strength": 0.6, "steps": 4 if KIND == "a1111" else 2},
    ):
        if KIND == "a1111":  # with FP8, stock's own first picture with a LoRA differs from its later ones
            draw(host, True, **request)
        (off, stock), (on, ours) = (draw(host, is_on, **request) for is_on in (False, True))
        match(on, off, MEAN, WORST)
        pictures.append(on)
        if "torchs_convolutions" in ours:
            as_products = 3 * (1 + ("init_images" in request))  # a VAE's queries, keys and values
            assert ours["torchs_convolutions"] == stock["torchs_convolutions"] - as_products
            assert (ours["norms"], ours["torchs_group_norms"]) == (stock["torchs_group_norms"], 0)
        assert ours["with_silu"] > 0.7 * ours["norms"] or streams  # an attention's norm has none
    assert differs(*pictures[:2])

    status = host.status()
    assert (status["backend"], status["fallback"]) == ("cuda", None)
    needs_layout = {"upsampler", "spatial transformer"}  # which float32 and a GTX 16 do without
    assert streams or {row["rule"] for row in status["rules"] if row["taken"] < row["total"]} <= (
        {"GEGLU"} if "--upcast-sampling" in mode.flags else set()
    ) | (set() if status["channels_last"] and status["dtypes"]["vae"] != "float32" else needs_layout)
    assert [line for line in host.lines_of_ours() if "needs casting" not in line] == []
    assert {"group norm", "UNet block", "VAE decoder"} <= {row["rule"] for row in status["rules"]}


@pytest.mark.parametrize("mode", MODES, indirect=True)
def test_the_same_bits_with_replay(host, mode):
    """A fork's larger models are too slow on the simulated GPU, so only a real card gets them."""
    for family in mode.families if KIND == "a1111" or has_card() else mode.families[:1]:
        host.select(family)
        lora, steps = ("conv", 12) if KIND == "a1111" else ("lora", 4)  # A1111's filters settle after a LoRA is loaded
        said = replayed(host, {"steps": steps}, {"prompt": f"a red fox<lora:{family}-{lora}:0.5>", "steps": steps})
        assert re.match(mode.replayed, said[0])
        assert re.match(".*does not know merge_lora_to_weight" if "LoRA" in mode.storage else mode.replayed, said[1])


@only_on("a1111")
@pytest.mark.parametrize("mode", ["--upcast-sampling"], indirect=True)
def test_half_mode_and_the_toggle_in_any_order(host, mode, match):
    host.select("sd1")
    expected = draw(host, False)[0]  # which turns the norms' weights to float32
    with host.options(fastnorm_half_mode=True):
        for is_on in (True, False):
            match(draw(host, is_on)[0], expected, MEAN, WORST)


@only_on("a1111")
@without_a_card("it fills the simulated GPU")
@pytest.mark.parametrize("mode", ["no flags"], indirect=True)
def test_turned_off_while_the_card_is_full(host, mode):
    host.select("sd1")
    expected = draw(host, False)[0]
    draw(host, True)
    host.call("POST", "/probe/leave-free", params={"megabytes": 0})
    with host.options(fastnorm_enabled=False):
        assert (host.status()["enabled"], host.inspect()["ours"], host.inspect()["channels_last"]) == (False, 0, 0)
        host.call("POST", "/probe/leave-free", params={"megabytes": 8000})
        assert (host.generate() == expected).all()


@only_on("a1111")
@pytest.mark.parametrize("mode", ["no flags", "half mode"], indirect=True)
def test_a_hypernetwork_and_other_attention_get_their_casting(host, mode, match):
    host.select("sd1")
    request = {"prompt": "a red fox<hypernet:seeded:1>"}
    match(draw(host, True, **request)[0], draw(host, False, **request)[0], MEAN, WORST)
    with host.options(fastnorm_half_mode=False):
        expected = draw(host, False)[0]
    host.call("POST", "/probe/other-attention", params={"is_on": True})
    try:
        match(draw(host, True)[0], expected, MEAN, WORST)
    finally:
        host.call("POST", "/probe/other-attention", params={"is_on": False})
    match(draw(host, True)[0], expected, MEAN, WORST)
    assert host.status()["half_mode"] == bool(mode.options)


@only_on("forge", "reforge")
def test_the_forks_own_models_in_small(tmp_path):
    """This one serves Classic too, with Forge's Python in SD_WEBUI_PYTHON."""
    card = [] if has_card() else [PROJECT / "tools/simulated_gpu.py", "--unchecked"]
    environment = {"FASTNORM_CACHE_DIR": str(tmp_path)} | ENVIRONMENT | {"PYTHONPATH": str(PROJECT)}
    subprocess.run([python(), *card, HERE / "fork_models.py"], cwd=INSTALL, env=environment, check=True)
