"""The real CUDA branch at full size, on the hollow card. It takes over its process, so it gets one of its own."""

import json
import subprocess
import sys

import pytest
import torch

from support import ROOT, device, emulator

pytestmark = pytest.mark.skipif(torch.__version__ < device.OLDEST_TORCH, reason="the hollow card needs a newer torch")


def test_what_a_card_would_run(tmp_path):
    emulator.stand_in()
    options = ["--only", "sd15", "vae", "--rounds", "1", "--json", tmp_path / "counts.json"]
    subprocess.run([sys.executable, ROOT / "tests/hollow_card.py", *options], check=True)
    step, decode, memory = json.loads((tmp_path / "counts.json").read_text()).values()

    for mode in ("FastNorm", "FastNorm half"):
        ours = {name.removeprefix("FastNorm's "): n for name, n in step[mode]["calls"].items() if "FastNorm" in name}
        assert ours == {"group_norm": 61, "residual": 22 + 16, "geglu": 16, "upsample": 1}
        assert not {"native_group_norm", "gelu"} & {*step[mode]["calls"], *decode[mode]["calls"]}
        assert not {"upsample_nearest2d", "silu"} & set(decode[mode]["calls"])
        assert step[mode]["layout_copies"] == decode[mode]["layout_copies"] == 0
    assert step["stock half"]["layout_copies"] > 50
    assert step["FastNorm"]["launches"] <= 660
    assert step["FastNorm"]["bytes"] <= 6.2e9
    assert step["FastNorm half"]["launches"] <= 650
    assert step["FastNorm half"]["bytes"] <= 6.1e9
    assert decode["FastNorm half"]["launches"] <= 200
    assert decode["FastNorm half"]["bytes"] <= 6.9e9
    assert decode["FastNorm half"]["convolution_flops"] <= 2.15e12
    for part in ("Decoder", "Encoder"):
        assert memory[f"{part} stock"][0]["bytes_a_pixel"] > 1400
        for mode in ("strips", "strips, scores built"):
            first, *larger = (count["bytes_a_pixel"] for count in memory[f"{part} {mode}"])
            assert max(larger) <= first <= 600
