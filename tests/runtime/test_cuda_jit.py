"""Finding NVRTC, the cache, and the self-check."""

import contextlib
import functools
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

from lib_patch.ops.group_norm import cuda as group_norm
from lib_patch.ops.group_norm.cuda_tiles import PROGRAM
from lib_patch.ops.registry import OPERATIONS
from lib_patch.runtime.cuda import cache, cards, nvrtc, self_check
from lib_patch.runtime.cuda.errors import CudaError
from lib_patch.runtime.cuda.program import Program
from support import ROOT, emulator
from support.reference import check_norm

BRIEFLY = "from lib_patch.ops.group_norm import cases; del cases._SHAPES[1:]"


class Small(Program):
    """Compiles in a moment."""

    def source(self):
        return f'extern "C" __global__ void set(int* out) {{ *out = {self.constants["VALUE"]}; }}'


SMALL = Small(Path("small.cu"), {"VALUE": 1}, ("set",))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache, not yet made, with an awkward name."""
    monkeypatch.setenv("FASTNORM_CACHE_DIR", str(path := tmp_path / "a b" / "模型é"))
    return path


@pytest.fixture
def unchecked(request, cache_folder):
    """A cache with the real cubin, but no verdict."""
    emulator.compiler()
    PROGRAM.cubin(86)
    return shutil.copytree(cache_folder, request.getfixturevalue("folder"), ignore=shutil.ignore_patterns("*.verdict"))


@pytest.fixture
def card():
    with emulator.card(boot=BRIEFLY) as emulated:
        yield emulated


@pytest.fixture
def toy():
    """Have a self-check's process build the small kernel, and run nothing."""
    build = "from lib_patch.runtime.cuda import program; program.Program.source = lambda _: " + repr(SMALL.source())
    return f"{build}; emulator.on_card.compare = lambda _, name: emulator.KERNELS[name].PROGRAM.cubin(86)"


@pytest.fixture
def compiles(monkeypatch):
    compiler = emulator.compiler()
    monkeypatch.setattr(compiler, "compile", spy := mock.Mock(wraps=compiler.compile))
    return spy


@pytest.fixture
def checks(monkeypatch):
    monkeypatch.setattr(self_check, "_try_in_subprocess", spy := mock.Mock(wraps=self_check._try_in_subprocess))
    return spy


def test_import_loads_and_writes_nothing(folder):
    code = "from lib_patch.runtime.cuda import driver, nvrtc; "
    code += "print(nvrtc.load.cache_info(), driver._library.cache_info())"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).count("misses=0") == 2
    assert not folder.exists()


@pytest.mark.parametrize(
    ("files", "library", "builtins"),
    [
        ("nvrtc64_120_0.alt.dll nvrtc64_120_0.dll nvrtc-builtins64_128.dll caffe2_nvrtc.dll", 1, 2),
        ("libnvrtc.alt.so.13 libnvrtc.so.13 libnvrtc-builtins.so.13.0 libnvrtc-builtins.alt.so.13.0", 1, 2),
        ("libcaffe2_nvrtc.so libnvrtc-672ee683.so.11.2 libnvrtc-builtins.so.11.8", 1, 2),
    ],
)
def test_file_names_of_torchs_wheels(tmp_path, files, library, builtins):
    paths = [tmp_path / name for name in files.split()]
    for path in paths:
        path.touch()
    assert (nvrtc._files_in(tmp_path), nvrtc._files_in(tmp_path, builtins=True)) == (
        [paths[library]],
        [paths[builtins]],
    )


def test_a_damaged_library_is_passed_over(tmp_path, monkeypatch):
    real = emulator.compiler()
    (tmp_path / "libnvrtc.so.12").write_text("damaged")
    monkeypatch.setattr(nvrtc, "_folders", lambda: [tmp_path / "missing", tmp_path, real.file.parent])
    assert nvrtc.load.__wrapped__().version == real.version


def test_architecture_for_a_card(monkeypatch):
    compiler = emulator.compiler()
    monkeypatch.setattr(compiler, "archs", [75, 80, 86, 120])
    assert [compiler.arch_for(arch) for arch in (75, 86, 89, 121)] == [75, 86, 86, 120]
    for arch in (61, 70, 90, 130):
        with pytest.raises(CudaError, match=f"has no sm_{arch}"):
            compiler.arch_for(arch)


def test_cubin_is_keyed_by_source_compiler_and_architecture(folder, compiles, monkeypatch):
    first = SMALL.cubin(86)
    assert (SMALL.cubin(86), compiles.call_count) == (first, 1)
    assert first not in (SMALL.cubin(80), Small(Path("small.cu"), {"VALUE": 2}, ()).cubin(86))
    monkeypatch.setattr(nvrtc.load(), "version", (nvrtc.load().version[0], nvrtc.load().version[1] + 0.5))
    SMALL.cubin(86)
    assert compiles.call_count == len(list(folder.iterdir())) == 4


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: b"", lambda data: data[:-1] + b"?", None])
def test_a_damaged_or_deleted_cache_is_rebuilt(folder, compiles, damage):
    expected = SMALL.cubin(86)
    (file,) = folder.iterdir()
    file.write_bytes(damage(file.read_bytes())) if damage else shutil.rmtree(folder)
    assert SMALL.cubin(86) == SMALL.cubin(86) == expected
    assert compiles.call_count == 2


def test_a_refused_rename_leaves_nothing_behind(folder, monkeypatch):
    monkeypatch.setattr(Path, "replace", mock.Mock(side_effect=PermissionError))  # as on Windows, if the file is open
    assert not cache.keeps("file")
    assert list(folder.iterdir()) == []


def test_no_cache_to_write_to_and_an_empty_path(folder, toy, monkeypatch):
    folder.parent.write_text("a file in the way, which stops even root")
    with emulator.card(boot=toy):
        monkeypatch.setenv("PATH", "")
        self_check.require_pass(cards.find(emulator.CPU), "group_norm")
        assert SMALL.cubin(86).startswith(b"\x7fELF")


def test_readers_never_see_half_a_file(folder):
    contents = [bytes([n]) * 300_000 for n in range(4)]
    refusals = [PermissionError, FileNotFoundError] if os.name == "nt" else []  # while the file is being replaced

    def churn(content):
        """Read the file itself, as `cache.read` gives None both for half a file and for a locked one."""
        seen = set()
        for _ in range(50):
            cache.write("file", content)
            with contextlib.suppress(*refusals):
                seen.add((folder / "file").read_bytes()[32:])  # after the checksum
        return seen

    with ThreadPoolExecutor(4) as pool:
        seen = set().union(*pool.map(churn, contents))
    assert seen
    assert seen <= set(contents)
    assert cache.read("file") in contents
    assert [file.name for file in folder.iterdir()] == ["file"]


def test_two_processes_at_once(folder, toy):
    with emulator.card(boot=toy), ThreadPoolExecutor(2) as pool:
        list(pool.map(self_check.require_pass, [cards.find(emulator.CPU)] * 2, ["group_norm"] * 2))
    assert sorted(file.suffix for file in folder.iterdir()) == [".cubin", ".verdict"]
    assert all(cache.read(file.name) for file in folder.iterdir())


def test_verdict_is_kept_for_the_card_driver_and_source(unchecked, card, checks, compiles, monkeypatch):
    def checks_after_restart():
        group_norm.KERNELS.loaded.clear()
        OPERATIONS["group_norm"].forget()
        check_norm(backend="cpu")
        return checks.call_count

    assert (checks_after_restart(), checks_after_restart(), compiles.call_count) == (1, 1, 0)
    checks.return_value = self_check.PASSED
    card.name = "Another card"
    assert checks_after_restart() == 2
    card.variable("driver_version").value += 10
    assert checks_after_restart() == 3
    cubin = PROGRAM.cubin(86)
    monkeypatch.setattr(cache, "source_digest", lambda: "edited")
    monkeypatch.setattr(Program, "cubin", lambda *_: cubin)
    assert (checks_after_restart(), checks_after_restart()) == (4, 4)


def test_the_digest_covers_all_that_the_self_check_runs(monkeypatch):
    code = "import sys, lib_patch.self_checks.on_card; print(*(name for name in sys.modules if 'lib_patch.' in name))"
    root = Path(cache.__file__).parents[3]
    used = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True, check=True).stdout
    read = []
    monkeypatch.setattr(Path, "read_bytes", lambda file: read.append(file.relative_to(root).parts[1]) or b"")
    cache.source_digest()
    assert "record" in read
    assert set(read) == {name.split(".")[1] for name in used.split()}


WRONG_SILU = "import torch; torch.nn.functional.silu = torch.sigmoid"
FAILURES = {  # what happens in the subprocess, what the user is told, and whether that is kept
    "crash": ("import os; os._exit(139)", "its process ended with status 139", True),
    "wrong result": (WRONG_SILU, "a wrong result", True),
    "compile error": (
        "emulator.KERNELS['group_norm'].PROGRAM.constants['HELD'] = 'oops'",
        'identifier "oops" is undefined',
        True,
    ),
    "illegal address": ("card.driver.plant_error(b'cuLaunchKernel', 700)", "CUDA_ERROR_ILLEGAL_ADDRESS", True),
    "full card": ("card.driver.plant_error(b'cuModuleLoadData', 2)", "CUDA_ERROR_OUT_OF_MEMORY", False),
    "paging file": ("raise OSError('[WinError 1455] Die Auslagerungsdatei ist zu klein')", "1455", False),
    "killed": ("import os; os.kill(os.getpid(), 9)", "killed", False),
    "hang": ("import time; time.sleep(99)", "no answer in 1 s", False),
}


@pytest.mark.parametrize(
    "status",
    [
        "CUBLAS_STATUS_ALLOC_FAILED",
        "CUBLAS_STATUS_NOT_INITIALIZED",
        "CUDNN_STATUS_ALLOC_FAILED",
        "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    ],
)
def test_a_library_that_finds_the_card_full_is_tried_again(unchecked, checks, status):
    with emulator.card(boot=""):
        checks.return_value = f"RuntimeError: CUDA error: {status} when calling `cublasCreate(handle)`"
        with pytest.raises(CudaError, match=status):
            self_check.require_pass(cards.find(emulator.CPU), "residual")
        checks.return_value = self_check.PASSED
        self_check.require_pass(cards.find(emulator.CPU), "residual")


@pytest.mark.parametrize("failure", FAILURES)
def test_a_failed_self_check_falls_back(unchecked, checks, caplog, monkeypatch, failure):
    boot, reason, kept = FAILURES[failure]
    if failure == "hang":
        monkeypatch.setattr(self_check, "TIME_LIMIT", 1)
    with emulator.card(boot=boot) as card:
        check_norm()
        check_norm()
        assert (checks.call_count, card.launches()) == (1, [])
        (line,) = caplog.messages
        assert reason in line
        assert "\n" not in line

        checks.return_value = self_check.PASSED
        group_norm.KERNELS.failures.clear()
        OPERATIONS["group_norm"].forget()
        check_norm()
        assert (card.launches() == []) == kept
        self_check.require_pass(cards.find(emulator.CPU), "group_norm", afresh=True)
        self_check.require_pass(cards.find(emulator.CPU), "group_norm")


def test_no_nvrtc(card, checks, caplog, monkeypatch):
    monkeypatch.setattr(nvrtc, "_folders", folders := mock.Mock(return_value=[]))
    monkeypatch.setattr(nvrtc, "load", functools.cache(nvrtc.load.__wrapped__))
    check_norm()
    check_norm()
    assert (folders.call_count, checks.call_count) == (1, 0)
    assert ["NVRTC was not found" in line for line in caplog.messages] == [True]


def test_a_card_that_nvrtc_does_not_know(checks):
    with emulator.card(arch=30, boot=BRIEFLY):
        check_norm()
        assert "has no sm_30" in group_norm.prepare(emulator.CPU, torch.float16)
    assert checks.call_count == 0
