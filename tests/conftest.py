import contextlib
import gc
import os
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

from lib_patch.ops import upsample
from lib_patch.ops.convolution import engines, linear, onednn, winograd
from lib_patch.ops.group_norm import cpu as cpu_kernel
from lib_patch.ops.registry import OPERATIONS
from lib_patch.patching.rules import geglu, layers, norm, response_norm
from lib_patch.runtime import notices
from support import emulator, simulated_gpu

THRESHOLDS = [
    (norm, "SMALL"),
    (geglu, "SMALL"),
    (upsample, "FEW_PIXELS"),
    (response_norm, "SMALL"),
    *((layers, n) for n in ("SMALL_LINEAR", "SMALL_CONVOLUTION", "SMALL_CALL", "FEW_ROWS")),
]


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the slow tests, and more random cases")
    parser.addoption("--simulated-gpu", action="store_true", help="run the tests marked gpu on the simulated GPU")


def pytest_configure(config):
    gc.set_threshold(30_000)  # with the usual 700, a tenth of the time goes into collecting
    examples = 600 if config.getoption("--full") else 100
    settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=examples)
    settings.load_profile("seeded")
    if config.getoption("--simulated-gpu"):
        simulated_gpu.install(checked=False)
    if "PYTEST_XDIST_WORKER" in os.environ:  # idle threads that spin would take the other worker's core
        torch.set_num_threads(1)
        os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_modifyitems(items):
    """The longest go first, so that no worker is left with one of them at the end."""
    items.sort(key=lambda item: item.path.name not in ("test_simulated_gpu.py", "test_counting_gpu.py"))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would take a second over the libraries' objects


def pytest_runtest_setup(item):
    if item.get_closest_marker("full") and not item.config.getoption("--full"):
        pytest.skip("belongs to the full run: python dev.py test --full")
    if item.get_closest_marker("gpu") and not (torch.cuda.is_available() and torch.version.cuda):
        pytest.skip("needs an NVIDIA card")


@pytest.fixture(autouse=True, scope="session")
def cache_folder(tmp_path_factory):
    """The workers of one run share their kernels."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTNORM_CACHE_DIR", str(base / "cache"))
        patch.setenv("TEST_BUILDS", str(base / "builds"))
        yield base / "cache"


@pytest.fixture
def card():
    with emulator.card() as emulated:
        yield emulated


@pytest.fixture(params=["naive", "cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)], scope="module")
def backend(request):
    return "cpu" if request.param == "emulated" else request.param


@pytest.fixture(autouse=True)
def on_the_backends_device(request):
    name = request.node.callspec.params.get("backend") if hasattr(request.node, "callspec") else None
    places = {"emulated": lambda: emulator.card(strict=True), "cuda": lambda: torch.device("cuda")}
    with places.get(name, contextlib.nullcontext)():
        yield


@pytest.fixture(autouse=True)
def fresh_start(request, monkeypatch):
    if request.node.get_closest_marker("small_layers") and not request.node.get_closest_marker("real_sizes"):
        for rule, name in THRESHOLDS:
            monkeypatch.setattr(rule, name, 0)
    for operation in OPERATIONS.values():
        operation.forget()
    # Without a card, torch.manual_seed keeps a stack trace for when one appears, which is slow.
    (torch if torch.cuda.is_available() else torch.default_generator).manual_seed(0)
    for topic in notices.standing():
        notices.post(topic, None)


@pytest.fixture
def host(monkeypatch):
    from support import fake_host  # it needs FastAPI, which tools/on_gpu.py does without

    with fake_host.installed(monkeypatch) as stand_in:
        yield stand_in


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def engine_calls(monkeypatch):
    """Each convolution or linear call that an engine takes. fp16 is widened, whatever this CPU can do."""
    calls = []
    assert all(map(engines._works, ("linear", "conv2d", "conv_transpose2d")))
    monkeypatch.setattr(onednn, "has_fp16_arithmetic", lambda: False)
    for engine in (onednn, winograd, linear):

        def recording(call, *rest, engine=engine, run=engine.run):
            packed, epilogue = (None, *rest)[-2:]
            fused = [name for name in (epilogue.join, epilogue.activation.name) if name not in (None, "none")]
            calls.append(SimpleNamespace(engine=engine, packed=packed, fused=fused + ["gate"] * epilogue.gates))
            return run(call, *rest)

        monkeypatch.setattr(engine, "run", recording)
    return calls


@pytest.fixture
def kernel_calls(monkeypatch):
    """The arguments of each run of the CPU kernel."""
    calls, plan = [], cpu_kernel.plan

    def recording(*arguments):
        calls.append(SimpleNamespace(x=arguments[0], add=arguments[3], silu=arguments[-1]))
        return plan(*arguments)(*arguments)

    monkeypatch.setattr(cpu_kernel, "plan", lambda *_: recording)
    OPERATIONS["group_norm"].forget()
    return calls
