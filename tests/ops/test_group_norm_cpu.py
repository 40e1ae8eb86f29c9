"""What only the Numba kernel promises: bounds, memory, threads, its cache and other CPUs."""

import functools
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from lib_patch import ops
from lib_patch.cli.bench import group_norm as bench_norm
from lib_patch.runtime.cpu import threads
from support import ROOT
from support.emulator import guards
from support.reference import DTYPES, LAYOUTS, assert_near, channels_last, check_huge_tensor, reference

x86_only = pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="names x86 CPUs")


def norm(x, groups=32, *arguments, **options):
    return ops.group_norm(x, groups, *arguments, **options, act="silu", backend="cpu")


@pytest.fixture(params=["openmp", "pool"])
def each_runtime(request, monkeypatch):
    if request.param == "pool":
        monkeypatch.setattr(threads, "_openmp", None)
    count = torch.get_num_threads()
    yield
    torch.set_num_threads(count)


@pytest.mark.usefixtures("each_runtime")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("shape", "groups"), [((3, 320, 40, 41), 32), ((2, 3, 900, 901), 1)])
def test_bits_depend_on_neither_threads_nor_batch(layout, shape, groups):
    x = layout(torch.randn(shape))
    torch.set_num_threads(1)
    expected = norm(x, groups)
    assert_near(expected, reference(x, groups, act="silu"))
    for count in (2, 3, 7):
        torch.set_num_threads(count)
        assert torch.equal(norm(x, groups), expected)
    assert torch.equal(norm(x[1:2], groups), expected[1:2])


@pytest.mark.usefixtures("each_runtime")
def test_python_threads_can_call_at_once():
    inputs = [channels_last(torch.randn(2, 64, 40 + size, 40).half()) for size in range(4)]
    expected = [norm(x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda x, y: all(torch.equal(norm(x), y) for _ in range(50)), inputs, expected))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [*bench_norm.SHAPES, (50000, 32, 2, 1), (400, 32, 64, 64)], ids=str)
def test_workspace_is_small(layout, shape):
    x = layout(torch.ones(shape, dtype=torch.float16))
    for view in (x, x[:, :, ::2]):
        assert 0 < bench_norm.extra_bytes(lambda view=view: norm(view), view) < max(0.05 * view.nbytes, 1e6)


def check_tails(dtypes=DTYPES):
    """For a subprocess, where an overrun is a crash."""
    guarded = guards.guarded if os.name == "posix" else torch.clone
    torch.empty_like = lambda x: guarded(x.clone().fill_(float("nan")))  # the kernel's output
    for dtype in dtypes:
        for layout in LAYOUTS:
            for shape in [(1, 3, 1, 2), (2, 21, 3, 5), (2, 48, 16, 9), (1, 33, 70, 67)]:
                x = layout(torch.randn(shape).to(dtype))
                x, weight, add = map(guarded, (x, 30 * torch.randn(shape[1]).to(dtype), torch.randn(shape[:2])))
                expected = reference(x, 3, weight, weight, add=add, act="silu")
                assert_near(norm(x, 3, weight, weight, add=add), expected, slack=1e-4)


def in_subprocess(code, **variables):
    environment = (
        os.environ
        | {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "tests", Path(__file__).parent)))}
        | variables
    )
    command = [sys.executable, "-c", f"from test_group_norm_cpu import *; {code}"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr
    return (result.stdout + result.stderr).replace("FastNorm: building", "building")  # which is no complaint


def test_stays_within_its_tensors():
    assert "FastNorm" not in in_subprocess("check_tails()")


@pytest.mark.full
@x86_only
@pytest.mark.parametrize("features", ["+avx,+avx2,+fma,+f16c", "+avx,+f16c"], ids=["avx2", "avx"])
def test_cpu_without_avx512(features, tmp_path):
    cpu = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    assert "FastNorm" not in in_subprocess("check_tails()", **cpu)


@x86_only
def test_cpu_without_f16c_falls_back():
    code = "x = torch.randn(2, 4, 9).half(); assert_near(ops.group_norm(x, 2), reference(x, 2))"
    assert "no F16C" in in_subprocess(code, NUMBA_CPU_NAME="generic")


def test_the_kernel_runs_on_torchs_own_threads(monkeypatch):
    if platform.system() not in ("Linux", "Windows"):
        pytest.skip("elsewhere it takes a pool")
    monkeypatch.setattr(threads, "_pool", None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    x = channels_last(torch.randn(2, 64, 80, 80))
    assert_near(norm(x), reference(x, 32, act="silu"))


def test_import_leaves_numba_alone():
    assert in_subprocess("print('numba' in sys.modules)").split()[0] == "False"


@pytest.mark.full
@pytest.mark.parametrize("layout", LAYOUTS)
def test_more_than_2_to_the_31_elements(layout):
    check_huge_tensor(functools.partial(ops.group_norm, backend="cpu"), layout)
