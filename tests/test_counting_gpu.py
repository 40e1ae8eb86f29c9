"""The real CUDA branch at full size, on the counting GPU. It takes over its process, so it gets one of its own."""

import json
import math
import subprocess
import sys

import pytest
import torch

from support import ROOT, device, emulator
from support.counting_gpu import vae

pytestmark = pytest.mark.skipif(torch.__version__ < device.OLDEST_TORCH, reason="the counting GPU needs a newer torch")


@pytest.mark.parametrize(("large", "sizes"), [(1, 4), pytest.param(3, 100, marks=pytest.mark.full)])
def test_what_a_card_would_run(tmp_path, large, sizes):
    emulator.stand_in()
    options = ["--only", "sd15", "vae", "esrgan", "--blocks", "2", "--rounds", "1", "--sizes", str(sizes)]
    options += ["--large", str(large), "--json", tmp_path / "counts.json"]
    subprocess.run([sys.executable, ROOT / "benchmarks/counting_gpu.py", *options], check=True)
    step, decode, memory, esrgan = json.loads((tmp_path / "counts.json").read_text()).values()

    for mode in ("FastNorm", "FastNorm half"):
        ours = {name.removeprefix("FastNorm's "): n for name, n in step[mode]["calls"].items() if "FastNorm" in name}
        assert ours == {"group_norm": 61, "residual": 22 + 16, "geglu": 16, "upsample": 1}
        assert not {"native_group_norm", "gelu"} & {*step[mode]["calls"], *decode[mode]["calls"]}
        assert not {"upsample_nearest2d", "silu"} & set(decode[mode]["calls"])
        assert step[mode]["layout_copies"] == decode[mode]["layout_copies"] == 0
    assert step["stock half"]["layout_copies"] > 50
    assert max(step[mode]["launches"] for mode in ("FastNorm", "FastNorm half")) <= 10
    assert max(step[mode]["launches"] for mode in ("  ControlNet", "  with a hook")) <= 220
    assert step["no replay"]["launches"] <= 660
    assert step["FastNorm"]["bytes"] <= 6.2e9
    assert step["no replay half"]["launches"] <= 650
    assert step["FastNorm half"]["bytes"] <= 6.1e9
    assert decode["FastNorm half"]["launches"] <= 200
    assert decode["FastNorm half"]["bytes"] <= 6.9e9
    assert decode["FastNorm half"]["convolution_flops"] <= 2.15e12
    assert (memory["beside a host"]["rung"], 4.2e9 < memory["in fp32"] < 5e9) == ("whole", True)
    for part in ("Decoder", "Encoder"):
        check_memory({name.partition(" ")[2]: found for name, found in memory.items() if name.startswith(part)})
    tiles, _, ours, large = esrgan.values()
    assert max(ours["card"], large["card"]) <= 512e6
    assert (ours["bytes"] <= tiles["bytes"] / 2, ours["launches"] <= tiles["launches"] / 4) == (True, True)


@pytest.mark.full
def test_wans_vae_on_a_small_card(tmp_path):
    emulator.stand_in()
    subprocess.run(
        [sys.executable, ROOT / "benchmarks/counting_gpu.py", "--only", "wan", "--json", tmp_path / "c"], check=True
    )
    picture, video, longer = [*json.loads((tmp_path / "c").read_text())["wan"].values()][2::3]
    assert (picture["card"] <= 512e6, picture["ram"]) == (True, 0)
    assert max(video["card"], longer["card"]) <= 2e9


@pytest.mark.full
def test_upscalers_with_barriers_on_a_small_card(tmp_path):
    emulator.stand_in()
    command = [
        sys.executable,
        ROOT / "benchmarks/counting_gpu.py",
        "--only",
        "upscalers",
        "--json",
        tmp_path / "counts",
    ]
    subprocess.run(command, check=True)
    assert max(each["card"] for each in json.loads((tmp_path / "counts").read_text())["upscalers"].values()) <= 512e6


def check_memory(found):
    pixels = [math.prod(size) for size in vae.SIZES[: len(found["stock"])]]
    assert found["stock"][0]["card"] > 1400 * pixels[0]
    assert all(count["card"] <= 600 * n for count, n in zip(found["strips"], pixels, strict=True))
    assert all(count["card"] <= most for count, most in zip(found["parked"], (512e6, 1e9), strict=False))
    assert all(0 < count["ram"] <= 520 * n for count, n in zip(found["parked"], pixels, strict=True))
    stock, *ours = (found[f"{mode}, plain torch"] for mode in vae.MODES)
    for count in ours:
        assert count["card"] < 1.001 * stock["card"]
        assert count["counted"] == pytest.approx(count["card"], rel=0.1)
    assert found["shapes"]["all"] <= 3 * found["shapes"]["one"]
    assert (found["largest"]["elements"] < 2**31, found["largest"]["bytes"] < 4e9) == (True, True)
