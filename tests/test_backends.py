"""Choosing a backend, falling back, and staying visible to tracers."""

import pytest
import torch
from reference import DTYPES, LAYOUTS, assert_near, is_channels_last, reference
from torch.autograd import forward_ad

from lib_patch import ops
from lib_patch.cpu import group_norm as cpu_kernel
from lib_patch.cpu import jit


@pytest.fixture
def failed_compiles(monkeypatch):
    attempts = []

    def fail(*arguments):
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
