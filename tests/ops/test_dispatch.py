"""Choosing a backend, falling back, and staying visible to tracers."""

from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad

from lib_patch import ops
from lib_patch.measure import peak
from lib_patch.ops.group_norm import cpu as cpu_kernel
from lib_patch.runtime.cpu import jit
from support.reference import DTYPES, LAYOUTS, assert_near, is_channels_last, reference


@pytest.fixture
def failed_compiles(monkeypatch):
    attempts = []

    def fail(*arguments, **_):
        attempts.append(arguments)
        raise OSError("planted fault\nand more")

    monkeypatch.setattr(jit, "compile_c_function", fail)
    monkeypatch.setattr(cpu_kernel.KERNEL, "compiled", {})
    monkeypatch.setattr(cpu_kernel.KERNEL, "failures", {})
    return attempts


def test_auto_falls_back_after_one_attempt_and_one_line(failed_compiles, caplog):
    x = torch.randn(2, 8, 5)
    for _ in range(3):
        assert_near(ops.group_norm(x, 2), reference(x, 2))
    assert len(failed_compiles) == 1
    assert caplog.messages == ["FastNorm: the Numba kernel is unavailable (OSError: planted fault); using torch's own."]
    with pytest.raises(RuntimeError, match="planted fault"):
        ops.group_norm(x, 2, backend="cpu")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_torchs_kernel_keeps_dtype_layout_and_gradients(failed_compiles, dtype, layout):
    x, add = layout(torch.randn(2, 8, 5, 3).to(dtype)), torch.randn(2, 8)
    bias = torch.randn(8, requires_grad=True)
    y, expected = (function(x, 2, None, bias, add=add, act="silu") for function in (ops.group_norm, reference))
    assert (y.dtype, is_channels_last(y)) == (dtype, is_channels_last(x))
    assert_near(y, expected)
    assert_near(*(torch.autograd.grad(out.sum(), bias)[0] for out in (y, expected)))


def test_another_device():
    x = torch.empty(2, 8, 5, 3, device="meta", dtype=torch.float16).to(memory_format=torch.channels_last)
    y = ops.group_norm(x, 2, act="silu")
    assert (y.device, y.dtype, y.stride()) == (x.device, x.dtype, x.stride())
    with pytest.raises(ValueError, match="backend"):
        ops.group_norm(x, 2, backend="cpu")


def test_float64_takes_the_naive_form():
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 4, 3), 4, 4, (2, 4))]
    assert torch.autograd.gradcheck(lambda x, w, b, a: ops.group_norm(x, 2, w, b, add=a, act="silu"), inputs)
    with pytest.raises(TypeError, match="float64"):
        ops.group_norm(inputs[0], 2, backend="cpu")


def test_autocast_changes_nothing():
    x = torch.randn(2, 8, 5)
    with torch.autocast("cpu", torch.bfloat16):
        for backend in ("cpu", "naive"):
            assert_near(ops.group_norm(x, 2, act="silu", backend=backend), reference(x, 2, act="silu"))


@pytest.mark.filterwarnings("ignore")
def test_tracers_and_transforms_see_torch_operations():
    def norm(x):
        return ops.group_norm(x, 2)

    x, other = torch.randn(2, 3, 8, 5)
    if hasattr(torch.jit, "trace"):
        assert_near(torch.jit.trace(norm, other)(x), reference(x, 2))
    assert_near(torch.compile(norm, backend="eager", fullgraph=True)(x), reference(x, 2))
    assert_near(torch.vmap(norm)(x[:, None])[:, 0], reference(x, 2))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, other)
        assert_near(*(forward_ad.unpack_dual(y).tangent for y in (norm(dual), reference(dual, 2))))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.local_response_norm(x, 3, 1.0),
        lambda x: ops.resample(x, (2, 0.7)),
        lambda x: ops.upfirdn2d(x, torch.ones(4), 2, pad=(2, 1)),
    ],
)
def test_every_operation_can_be_traced(function):
    x, other = torch.randn(2, 1, 6, 12, 10)
    assert_near(torch.jit.trace(function, other)(x), function(x))


@pytest.mark.parametrize(
    "call",
    [
        lambda: ops.resample(torch.ones(1, 1, 60000, 1), (60000, 1 / 60000)),
        lambda: ops.resample(torch.ones(1, 1, 1, 60000), (1 / 60000, 60000)),
        lambda: ops.upfirdn2d(torch.ones(1, 1, 4, 4), torch.ones(2), down=10**8, pad=(10**8, 10**8)),
    ],
)
def test_extreme_shapes_take_little_memory(call):
    assert peak.on_device(call, torch.device("cpu")) < 50e6


def test_a_signature_is_checked_and_planned_once(monkeypatch):
    monkeypatch.setattr(cpu_kernel, "plan", plan := mock.Mock(wraps=cpu_kernel.plan))
    for x in (*torch.randn(3, 2, 8, 5), torch.randn(2, 5, 8).mT):
        assert_near(ops.group_norm(x, 2), reference(x, 2))
    assert plan.call_count == 2
