from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

from lib_patch import notices
from lib_patch.cpu import group_norm as cpu_kernel

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=300)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def fresh_start():
    torch.manual_seed(0)
    for topic in notices.standing():
        notices.post(topic, None)


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def kernel_calls(monkeypatch):
    """The arguments of each run of the CPU kernel."""
    calls, run = [], cpu_kernel.run

    def recording(x, num_groups, weight, bias, eps, add, silu):
        calls.append(SimpleNamespace(x=x, add=add, silu=silu))
        return run(x, num_groups, weight, bias, eps, add, silu)

    monkeypatch.setattr(cpu_kernel, "run", recording)
    return calls
