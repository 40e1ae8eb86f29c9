import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

from lib_patch.cli import compile_kernels, demo, demo_pictures, main
from lib_patch.cli.bench import group_norm as bench_norm
from lib_patch.cli.bench import models as bench_models
from lib_patch.cli.bench import peer, peers, workloads
from support import ROOT, emulator, models


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_kernels_only(monkeypatch):
    monkeypatch.setattr(
        compile_kernels, "OPERATIONS", {name: emulator.OPERATIONS[name] for name in ("geglu", "residual")}
    )


def test_demo_on_a_model_folder(capsys):
    AutoencoderKL(block_out_channels=(32,)).save_pretrained("pipeline/vae")
    main(["demo", "--model", "pipeline", "--size", "32", "--out", "a b/模型é"])
    printed = capsys.readouterr()
    assert "Layers swapped: 18 group norms" in printed.out
    decibels = re.findall(r"([\d.]+|inf) dB against stock", printed.out)
    assert min(map(float, decibels)) > 50
    assert len(decibels) == 1 + ("FastNorm, fp16" in printed.out) == 1 + (torch.__version__ >= "2.3")
    assert "100%" in printed.err
    with Image.open("a b/模型é/comparison.png") as sheet:
        assert sheet.width == (2 + len(decibels)) * 32


@pytest.mark.skipif(torch.__version__ < "2.3", reason="this torch lacks half operations on the CPU")
def test_demo_of_an_overflow(capsys):
    vae = AutoencoderKL(block_out_channels=(32,))
    vae.load_state_dict(models.overflowing(vae.state_dict(), "mid_block.resnets.0"))
    vae.save_pretrained("vae")
    main(["demo", "--overflow", "--model", "vae", "--size", "32"])
    assert re.search(r"stock overflows, [\d.]+ dB against the input", capsys.readouterr().out)
    with Image.open("fastnorm-demo/comparison.png") as sheet:
        _, stock, ours = np.split(np.asarray(sheet)[-32:], 3, axis=1)
    assert stock.max() == 0 < ours.std()


def test_bench_of_the_vae(capsys, tmp_path):
    main(["bench", "--only", "vae", "--tiny", "--rounds", "1", "--json", "out.json"])
    found = json.loads((tmp_path / "out.json").read_text())["vae"]
    assert list(found["seconds"]) == list(found["peak_bytes"]) == ["stock, fp32", "FastNorm, whole", "FastNorm, strips"]
    assert 0 < found["levels"]["FastNorm, strips"] < 0.01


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
    torch.testing.assert_close(
        demo_pictures.load(tmp_path / "photo.png", 16), torch.full((1, 3, 16, 16), level / 127.5 - 1)
    )


def test_bench_writes_json(capsys, tmp_path):
    shapes = ["--shape", "1,64,8,8", "--shape", "2,32,4,4"]
    main(["bench", *shapes, "--dtype", "fp32", "--rounds", "1", "--no-compile", "--json", "out.json"])
    report = json.loads((tmp_path / "out.json").read_text())
    assert set(report["geometric_mean_speedup"]) == set(bench_norm.RIVALS) - {"torch.compile"}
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


def test_bench_on_the_filters(tmp_path):
    main(["bench", "--tiny", "--rounds", "1", "--no-compile", "--json", "out.json"])
    report = json.loads((tmp_path / "out.json").read_text())
    for result in (*report["upfirdn2d"]["results"], report["local_response_norm"]["1,8,5,5"]):
        assert max(result["max_difference"].values()) < 1e-4, "every contender must do the same job"
    assert report["lanczos"]["max_difference"]["Pillow"] <= 1
    assert "models" not in report


@pytest.mark.full
def test_bench_on_whole_models(capsys, tmp_path):
    attention = models.library("ldm", "attention").CrossAttention.forward
    options = "--only models --tiny --rounds 1 --json out.json"
    main(["bench", *options.split()])
    results = json.loads((tmp_path / "out.json").read_text())["models"]
    assert list(results) == list(workloads.WORKLOADS)
    if not os.environ.get("SD_WEBUI_DIR"):
        assert "sgm cannot be imported" in results.pop("SDXL UNet step, 1024 px")["skipped"]
        assert "is skipped" in capsys.readouterr().out
    for result in results.values():
        assert list(result["seconds"]) == list(bench_models.MODES)
        assert 0 < max(result["difference"].values()) < 1e-4, "every mode must do the same job"
    assert models.library("ldm", "attention").CrossAttention.forward is attention


@pytest.mark.full
def test_bench_against_the_peers(tmp_path):
    main(["bench", "peers", "--only", "sdxl_memory", "--tiny", "--rounds", "2", "--json", "out.json"])
    report = json.loads((tmp_path / "out.json").read_text())
    assert list(report["sdxl_memory"]["peak_bytes"]) == ["diffusers-fp32", "fastnorm-fp32", "fastnorm-fp16"]
    for work, stock in (("step", "diffusers-fp32"), ("decode", "diffusers-fp32"), ("upscale", "tiles-fp32")):
        errors = {name: found["error"] for name, found in report["peers"][work].items()}
        assert {name.partition("-")[0] for name in errors} >= report["peers"]["versions"].keys() - {"diffusers"}
        assert 0 < errors["fastnorm-fp16"] < 5e-3
        assert max(errors[name] for name in errors if name.endswith(("fp32", "runtime"))) < 1e-4, "the same job"
        assert max(errors.values()) < 0.1
        assert stock in errors


@pytest.mark.full
def test_the_steps_profile_counts_each_product_once(capsys, tmp_path):
    main(["bench", "step", "--tiny", "--rounds", "2", "--json", "out.json"])
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["machine"]["cpu"] in report["step"]["processor"] in capsys.readouterr().out
    gflop = {name: part["gflop"] for name, part in report["step"]["parts"].items()}
    assert gflop.pop("attention") > 0 == gflop.pop("all else")
    inputs = torch.randn(2, 4, 8, 8), torch.ones(2), torch.randn(2, 77, 768)
    with FlopCounterMode(display=False) as counter:
        UNet2DConditionModel(**peer.WORKS["tiny step"][0])(*inputs)
    counts = counter.get_flop_counts()["Global"]
    layers = sum(counts[getattr(torch.ops.aten, name)] for name in ("mm", "addmm", "convolution"))
    assert sum(gflop.values()) == pytest.approx(layers / 1e9)


@pytest.mark.full
def test_bench_goes_on_without_the_optional_peers(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(peers, "find_spec", lambda name: name == "diffusers")
    monkeypatch.setattr(peers, "_TITLES", {"decode": "VAE decode"})
    main(["bench", "peers", "--tiny", "--rounds", "2", "--json", "out.json", "--rivals", "openvino", "diffusers-fp32"])
    found = json.loads((tmp_path / "out.json").read_text())["peers"]["decode"]
    assert (list(found), len(found["diffusers-fp32"]["seconds"])) == (["diffusers-fp32", "fastnorm-fp16"], 2)
    assert 0 < found["fastnorm-fp16"]["error"] < 5e-3
    assert "openvino is left out" in capsys.readouterr().out


def test_bench_on_cpu_models(capsys, tmp_path):
    options = "--only cpu_models --tiny --rounds 1 --no-compile --json out.json"
    main(["bench", *options.split()])
    results = json.loads((tmp_path / "out.json").read_text())["cpu_models"]
    assert list(results) == list(workloads.CPU_WORKLOADS)
    for result in results.values():
        assert result["decibels"]["FastNorm"] > 60
        assert result["packed_bytes"] <= result["weight_bytes"]
    assert "stock fp16" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["SD 1.5 UNet step, 512 px", "VAE decode, 1024 px"])
@pytest.mark.usefixtures("no_grad")
def test_benchs_attention_computes_what_ldms_does(name):
    model, inputs = workloads.build(name, True, emulator.CPU, torch.float32, log := workloads.UndoLog())
    fast = model(*inputs)
    log.undo()
    models.assert_same(fast, model(*inputs))


def test_benchs_graph_table(capsys, monkeypatch):
    """With plain calls in the place of CUDA graphs."""
    monkeypatch.setattr(bench_norm, "as_graph", lambda call: call)
    monkeypatch.setattr(bench_norm, "_is_gpu", lambda device: True)
    report = bench_norm.run([(1, 64, 8, 8), (1, 32, 40, 40)], emulator.CPU, torch.float32, 1, compiles=False)
    for result, passes in zip(report["results"], (2, 3), strict=True):
        moved = result["graph"]["bytes_per_second"]["fastnorm"] * result["graph"]["seconds"]["fastnorm"]
        assert moved == pytest.approx(passes * 4 * torch.Size(result["shape"]).numel())
    assert "copy GB/s" in capsys.readouterr().out


@pytest.mark.full
def test_the_gpu_command_rehearsed_on_the_cpu(tmp_path):
    emulator.stand_in()
    command = [sys.executable, ROOT / "tools/on_gpu.py", "--device", "cpu", "--out", "logs"]
    printed = subprocess.run(command, capture_output=True, text=True).stdout
    assert printed.split("== summary")[1].split() == ["doctor", "ok", "tests", "ok", "bench", "ok"], printed
    assert "models" in json.loads((tmp_path / "logs/bench.json").read_text())


@pytest.mark.usefixtures("small_kernels_only")
def test_compile(capsys, tmp_path):
    emulator.compiler()
    with pytest.raises(SystemExit, match="2"):
        main(["compile", "--arch", "sm_10", "sm_80", "--out", "a b/模型é"])
    printed = capsys.readouterr()
    assert "has no sm_10" in printed.err
    assert [file.read_bytes()[:4] for file in tmp_path.glob("a b/模型é/*.sm_80.cubin")] == [b"\x7fELF"] * 2
    kernels = [
        kernel for operation in compile_kernels.OPERATIONS.values() for kernel in operation.on_cards.program.kernels
    ]
    rows = [line.split() for line in printed.out.splitlines() if line[-1].isdigit()]
    assert {row[0]: row[-1] for row in rows if int(row[1]) > 0} == dict.fromkeys(kernels, "0")


@pytest.mark.full
def test_doctor_with_a_folder_that_the_console_cannot_spell(tmp_path):
    variables = {"PYTHONIOENCODING": "cp1252", "FASTNORM_CACHE_DIR": str(tmp_path / "模型")}
    command, root = [sys.executable, "-m", "lib_patch", "doctor"], ROOT
    assert b"??, writable" in subprocess.check_output(command, cwd=root, env=os.environ | variables)


@pytest.mark.parametrize("refused", [False, True])
def test_doctor(card, capsys, monkeypatch, refused):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(os.path, "expanduser", lambda _: str(Path(os.environ["FASTNORM_CACHE_DIR"]).parent))
    if refused:
        card.driver.plant_error(b"cuModuleLoadData", 2)
    main(["doctor"] + ["--recheck"] * (not refused))
    printed = capsys.readouterr().out
    assert re.search(r"Cache: +~.cache\d*, writable", printed)
    assert "(CUDA 13.2)" in printed
    assert re.search(r"UNet block: +22 of 22\n", printed)
    assert re.search(r"diffusers block: +(\d+) of \1\n", printed)
    about_the_card = printed.partition("cuda:0:")[2]
    assert "Emulated RTX, sm_86, 8 GB" in about_the_card
    expected = ("OUT_OF_MEMORY", "left as it is") if refused else ("FastNorm's kernel", "channels-last")
    assert all(words in about_the_card for words in expected)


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
        "bench --device mps",
        "compile --arch 86",
        "bench --json missing/out.json",
    ],
)
def test_mistakes_name_the_argument(command, capsys, tmp_path):
    (tmp_path / "text.txt").write_text("hello")
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    assert command.split()[1] in capsys.readouterr().err.splitlines()[-1]
