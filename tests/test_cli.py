import json
import re

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL
from PIL import Image

from lib_patch.cli import bench, demo, main, pictures


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_demo_on_a_model_folder(capsys):
    AutoencoderKL(block_out_channels=(32,)).save_pretrained("pipeline/vae")
    main(["demo", "--model", "pipeline", "--size", "32", "--out", "a b/模型é"])
    printed = capsys.readouterr()
    assert "Layers swapped: 18 group norms" in printed.out
    assert float(re.search(r"([\d.]+|inf) dB against stock", printed.out)[1]) > 50
    assert "100%" in printed.err
    with Image.open("a b/模型é/comparison.png") as sheet:
        assert sheet.width == 3 * 32


def test_demo_without_the_default_weights(capsys, monkeypatch):
    def offline(*args, **kwargs):
        raise OSError("no network")

    monkeypatch.setattr(AutoencoderKL, "from_pretrained", offline)
    main(["demo", "--size", "16"])
    printed = capsys.readouterr().out
    assert f"{demo.DEFAULT_MODEL} cannot be had" in printed
    assert "seeded weights" in printed
    assert "Layers swapped: 52 group norms" in printed


@pytest.mark.parametrize(
    ("image", "level"),
    [
        (Image.new("L", (9, 5), 51), 51),
        (Image.new("RGB", (5, 9), (51, 51, 51)).convert("P"), 51),
        (Image.new("RGBA", (9, 9), (0, 0, 0, 0)), 255),
        (Image.fromarray(np.full((9, 9), 51 * 257, np.uint16)), 51),
    ],
    ids=["grey", "palette", "transparent", "16-bit"],
)
def test_picture_modes(image, level, tmp_path):
    image.save(tmp_path / "photo.png")
    torch.testing.assert_close(pictures.load(tmp_path / "photo.png", 16), torch.full((1, 3, 16, 16), level / 127.5 - 1))


def test_bench_writes_json(capsys, tmp_path):
    shapes = ["--shape", "1,64,8,8", "--shape", "2,32,4,4"]
    main(["bench", *shapes, "--dtype", "fp32", "--rounds", "1", "--no-compile", "--json", "out.json"])
    report = json.loads((tmp_path / "out.json").read_text())
    assert set(report["geometric_mean_speedup"]) == set(bench.RIVALS) - {"torch.compile"}
    for result in report["results"]:
        assert max(result["max_error"].values()) < 1e-4, "every contender must do the same job"
        assert result["speedup"]["naive"] == result["seconds"]["naive"] / result["seconds"]["fastnorm"]
    assert "geometric mean" in capsys.readouterr().out


def test_bench_goes_on_without_a_compiler(capsys, monkeypatch):
    def no_compiler(*args, **kwargs):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(torch, "compile", no_compiler)
    main(["bench", "--shape", "1,64,8,8", "--rounds", "1"])
    assert "torch.compile could not run: RuntimeError: no C++ compiler" in capsys.readouterr().out


@pytest.mark.parametrize(
    "command",
    [
        "demo --size 100",
        "demo --image missing.png",
        "demo --image text.txt",
        "demo --out text.txt",
        "demo --model .",
        "bench --shape 1,30,8,8",
        "bench --shape big",
        "bench --rounds 0",
        "bench --json missing/out.json",
    ],
)
def test_mistakes_name_the_argument(command, capsys, tmp_path):
    (tmp_path / "text.txt").write_text("hello")
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    assert command.split()[1] in capsys.readouterr().err.splitlines()[-1]
