"""preload.py and install.py, which the host runs before the extension itself."""

import argparse
import io
import re
import runpy
import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from lib_patch.ops import registry
from lib_patch.ops.dispatch import Operation
from lib_patch.runtime.cuda import cudnn_attention
from lib_patch.self_checks import on_card
from support import ROOT, emulator


@pytest.mark.parametrize("host_has_it", [False, True])
def test_preload(host_has_it):
    parser = argparse.ArgumentParser()
    if host_has_it:
        parser.add_argument("--force-fp16", action="store_true")
    for _ in range(2):
        runpy.run_path(str(ROOT / "preload.py"))["preload"](parser)
    assert parser.parse_args(["--force-fp16"]).force_fp16
    assert not parser.parse_args([]).force_fp16
    assert hasattr(parser.parse_args([]), "fastnorm_added_its_flag") != host_has_it


@pytest.mark.parametrize(("installed", "skip"), [(True, False), (False, True), (False, False)])
def test_install(monkeypatch, capsys, tmp_path, installed, skip):
    monkeypatch.setenv("FASTNORM_CACHE_DIR", str(tmp_path))
    prepare = mock.Mock(return_value=None)
    monkeypatch.setattr(registry, "CPU_KERNELS", {"a": prepare, "b": prepare})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    pip = mock.Mock(side_effect=RuntimeError("no network"))
    launch = SimpleNamespace(args=SimpleNamespace(skip_install=skip), is_installed=lambda name: installed, run_pip=pip)
    monkeypatch.setitem(sys.modules, "launch", launch)
    monkeypatch.setitem(sys.modules, "fastnorm_runtime.cuda.driver", SimpleNamespace(version=lambda: "551"))
    runpy.run_path(str(ROOT / "install.py"))
    packages = [f"numba numpy=={np.__version__}", "nvidia-ml-py", "markdown-it-py"]
    expected = [] if installed or skip else [f"install {package}" for package in packages]
    assert [call.args[0] for call in pip.call_args_list] == expected
    assert capsys.readouterr().out.splitlines()[len(expected) :] == ["FastNorm: the CPU's 2 kernels are built."] * (
        not skip
    )
    runpy.run_path(str(ROOT / "install.py"))
    assert [call.args[1] for call in prepare.call_args_list] == [torch.float32, torch.float16] * (0 if skip else 2)


def test_every_cpu_kernel_is_on_the_installers_list():
    assert len(registry.CPU_KERNELS) == len(list(ROOT.glob("lib_patch/ops/*/*_kernel.py")))


def test_install_checks_the_cards_once(card, monkeypatch, capsys, tmp_path):
    launch = SimpleNamespace(args=SimpleNamespace(skip_install=False), is_installed=lambda name: True)
    monkeypatch.setitem(sys.modules, "launch", launch)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(sys, "executable", str(tmp_path))  # another WebUI, with the same kernels in its cache
    runpy.run_path(str(ROOT / "install.py"))
    passed = re.findall(r"FastNorm: (.*) on cuda:0: the CUDA kernel passed its self-check", capsys.readouterr().out)
    assert {*on_card.NAMES} - {*passed} == {cudnn_attention.CHECK}  # which only a torch without flash attention needs
    monkeypatch.setitem(sys.modules, "torch", None)  # importing it takes seconds, at every start
    runpy.run_path(str(ROOT / "install.py"))
    assert capsys.readouterr().out == ""


def test_an_interrupted_check_runs_again_and_any_console_can_print_it(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "launch", SimpleNamespace(args=None, is_installed=lambda name: True))  # SD.Next's
    monkeypatch.setenv("FASTNORM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(Operation, "obstacle", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        runpy.run_path(str(ROOT / "install.py"))

    monkeypatch.setattr(Operation, "obstacle", lambda *_: "no file in 模型")
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    runpy.run_path(str(ROOT / "install.py"))
    assert console.buffer.getvalue().count(b"no file in ??.") == len(emulator.KERNELS)


@pytest.mark.parametrize("change", ["nothing", "driver", "rule", "full card"])
def test_what_brings_the_check_back_at_the_start(monkeypatch, tmp_path, change):
    shutil.copytree(ROOT / "lib_patch", tmp_path / "lib_patch", ignore=shutil.ignore_patterns("__pycache__"))
    script = str(shutil.copy(ROOT / "install.py", tmp_path))
    monkeypatch.setitem(sys.modules, "launch", SimpleNamespace(args=None, is_installed=lambda name: True))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("FASTNORM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setitem(sys.modules, "fastnorm_runtime.cuda.driver", driver := SimpleNamespace(version=lambda: "551"))
    verdict = "CUBLAS_STATUS_ALLOC_FAILED" if change == "full card" else "a wrong result"
    reason = f"the CUDA kernel is unavailable (the self-check of geglu failed: {verdict})"
    monkeypatch.setattr(Operation, "obstacle", check := mock.Mock(return_value=reason))
    runpy.run_path(script)
    if change == "driver":
        driver.version = lambda: "552"
    if change == "rule":
        (tmp_path / "lib_patch/patching/rules/upsample.py").write_text("# mended")
    runpy.run_path(script)
    assert check.call_count == len(emulator.KERNELS) * (1 if change == "nothing" else 2)


def test_the_drivers_version_is_read_without_torch():
    code = """
import runpy, sys
from types import SimpleNamespace
sys.modules["launch"] = SimpleNamespace(args=SimpleNamespace(skip_install=True))
runpy.run_path("install.py")["driver_version"]()
assert "fastnorm_runtime.cuda.driver" in sys.modules and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_with_no_webui(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("FASTNORM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(registry, "CPU_KERNELS", {"a": lambda *_: None})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setitem(sys.modules, "launch", None)
    runpy.run_path(str(ROOT / "install.py"))
    assert capsys.readouterr().out == "FastNorm: the CPU's 1 kernels are built.\n"
