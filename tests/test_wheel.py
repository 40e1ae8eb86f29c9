"""Installed outside the checkout, the package has its kernel sources and runs its commands."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lib_patch.ops.registry import OPERATIONS
from lib_patch.runtime.cuda import cache, nvrtc

ROOT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def install(source, tmp_path):
    """Return the folder that the package is installed in."""
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "node_modules"))
    shutil.copy(ROOT / ".gitignore", checkout)
    if source == "wheel":
        subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, checkout], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
        for command in (["init"], ["add", "."], ["commit", "--message", "Everything"]):
            subprocess.run([*git, *command], cwd=checkout, check=True, capture_output=True)
        requirement = f"git+{checkout.as_uri()}"
    subprocess.run([*PIP, "install", *OFFLINE, "--target", site, requirement], check=True)
    shutil.rmtree(checkout)
    return site


@pytest.mark.parametrize("source", ["wheel", pytest.param("git URL", marks=pytest.mark.full)])
def test_commands(source, tmp_path, request):
    pytest.importorskip("setuptools", minversion="77", reason="building with no network needs setuptools 77")
    site = install(source, tmp_path)

    def python(*arguments):
        variables = os.environ | {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=variables, text=True)

    assert str(site) in python("-c", "import importlib.util as u; print(u.find_spec('lib_patch').origin)")
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"lib_patch"}
    assert runpy.run_path(str(site / "lib_patch/runtime/cuda/cache.py"))["source_digest"]() == cache.source_digest()
    if not request.config.getoption("--full"):  # the rest builds every kernel afresh
        return
    assert cache.source_digest()[:12] in python("-m", "lib_patch", "doctor")
    if source == "wheel":
        assert "dB" in python("-m", "lib_patch", "demo", "--size", "16")
    try:
        nvrtc.load()
    except RuntimeError:
        pytest.skip("the rest needs torch's CUDA build")
    python("-m", "lib_patch", "compile", "--arch", "sm_86")
    assert len(list(tmp_path.glob("build/*.cubin"))) == len(OPERATIONS)
