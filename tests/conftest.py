import contextlib
from types import SimpleNamespace

import emulator
import pytest
import torch
from hypothesis import settings

from lib_patch import notices
from lib_patch.cpu import group_norm as cpu_kernel
from lib_patch.cpu import layers, onednn, winograd

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=300)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (torch.cuda.is_available() and torch.version.cuda):
        pytest.skip("needs an NVIDIA card")


@pytest.fixture(autouse=True, scope="session")
def cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTNORM_CACHE_DIR", str(folder := tmp_path_factory.mktemp("cache")))
        patch.setenv("EMULATOR_BUILDS", str(tmp_path_factory.mktemp("builds")))
        yield folder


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
def fresh_start():
    torch.manual_seed(0)
    for topic in notices.standing():
        notices.post(topic, None)


@pytest.fixture
def host(monkeypatch):
    import fake_host  # it needs FastAPI, which tests/on_gpu.py does without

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
    assert all(map(layers._works, ("linear", "conv2d", "conv_transpose2d")))
    monkeypatch.setattr(onednn, "has_fp16_arithmetic", lambda: False)
    for engine in (onednn, winograd):

        def recording(call, packed, epilogue, engine=engine, run=engine.run):
            fused = [name for name in (epilogue.join, epilogue.activation.name) if name not in (None, "none")]
            calls.append(SimpleNamespace(engine=engine, packed=packed, fused=fused))
            return run(call, packed, epilogue)

        monkeypatch.setattr(engine, "run", recording)
    return calls


@pytest.fixture
def kernel_calls(monkeypatch):
    """The arguments of each run of the CPU kernel."""
    calls, run = [], cpu_kernel.run

    def recording(x, num_groups, weight, bias, eps, add, silu):
        calls.append(SimpleNamespace(x=x, add=add, silu=silu))
        return run(x, num_groups, weight, bias, eps, add, silu)

    monkeypatch.setattr(cpu_kernel, "run", recording)
    return calls
