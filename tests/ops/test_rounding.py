"""The kernels that round fp16 operands to 16-bit integers, against float64, on numbers chosen to upset them."""

import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from lib_patch.ops import attention
from lib_patch.ops.convolution import linear, winograd
from lib_patch.ops.convolution.call import Call, Epilogue
from lib_patch.runtime.cpu import instructions, jit
from support import ROOT

pytestmark = pytest.mark.usefixtures("no_grad")
SEEDS = st.integers(0, 1000)
ROUNDED = ["plain", "uneven rows", "equal", "one number", "zeros", "subnormal", "harmless outlier"]
REFUSED = ["ignored outlier", "ignored weight", "opposed channels"]
INSTRUCTION_SETS = {
    "avx2": ("haswell", "+avx,+avx2,+fma,+f16c"),
    "avxvnni": ("alderlake", "+avx,+avx2,+fma,+f16c,+avxvnni"),
    "avx512dq": ("skylake-avx512", "+avx,+avx2,+fma,+f16c,+avx512f,+avx512dq,+avx512bw,+avx512vl"),  # with no VNNI
}


@pytest.fixture(autouse=True, scope="module")
def on_any_processor():
    """Also on one where integers are no faster."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(instructions, "integers_pay", instructions.has_integer_product)
        yield


def operands(style, rows, outputs, inputs):
    """Two fp16 tensors whose last axes are summed over. `rows` and `outputs` are the shapes before that axis."""
    x, w, at = torch.randn(*rows, inputs), torch.randn(*outputs, inputs), int(torch.randint(inputs, ()))
    if style == "uneven rows":
        x *= 10 ** (4 * torch.rand(rows[0], *[1] * len(rows)) - 2)
        w *= 10 ** (2 * torch.rand(outputs[0], *[1] * len(outputs)) - 1)
    elif style == "equal":  # the largest sums that two blocks can have
        x, w = torch.full_like(x, 3.0), torch.full_like(w, -5.0)
    elif style == "one number":  # the largest integers
        x, w = (functional.pad(each[..., :1].sign(), (at, inputs - 1 - at)) for each in (x, w))
    elif style == "zeros":
        x, w = x.relu(), w * (torch.rand_like(w) < 0.5)
        x[0] = w[0] = 0
    elif style == "subnormal":
        x, w = x * 1e-6, w * 1e3
    elif style == "harmless outlier":
        x[..., at] = 2000
    elif style == "ignored outlier":
        x[..., at], w[..., at] = 3e4 * (torch.rand(rows) < 0.2), 0
        x.view(-1, inputs)[0, at] = 3e4
    elif style == "ignored weight":
        x[..., at], w[-1, ..., at] = 0, 3e4
    elif style == "opposed channels":
        sizes = 2 ** (12 * torch.rand(inputs) - 6)
        x, w = x * sizes, w / sizes
    return x.half(), (w / (w[0].numel() ** 0.5)).half()


def prepared(kernel):
    assert kernel.prepare(torch.device("cpu"), torch.float16) is None


def multiply(x, w, epilogue=None):
    prepared(linear.KERNEL)
    return linear.run(Call("linear", x, w, None), epilogue or Epilogue())


def convolve(x, w, epilogue=None):
    """Both come with their channels last, and so does the result."""
    prepared(winograd.KERNEL)
    y = winograd.run(
        Call("conv2d", x.movedim(3, 1), w.movedim(3, 1), None, (1, 1), (1, 1), (1, 1)), epilogue or Epilogue()
    )
    return None if y is None else y.movedim(1, 3)


def attend(q, k, v):
    return attention.ATTENTION.run("cpu", (q, k, v))


def assert_close(y, expected, *, whole, each):
    """The relative error of the whole, and of each row and each column. fp16 itself gives 2e-4."""
    expected = expected.flatten(0, -2)
    error = (y.flatten(0, -2).double() - expected).abs().sub(3e-8).relu()  # half a step between subnormals
    assert error.norm() <= whole * expected.norm()
    for axis in (0, 1):
        assert (error.norm(dim=axis) <= each * expected.norm(dim=axis)).all()


@settings(max_examples=80)
@given(
    SEEDS, st.sampled_from(ROUNDED + REFUSED), st.integers(16, 90), st.integers(1, 3), st.integers(2, 60), st.booleans()
)
def test_linear(seed, style, rows, halves, vectors, adds):
    torch.manual_seed(seed)
    x, w = operands(style, [rows], [64 * halves], 16 * vectors)
    expected = x.double() @ w.double().T
    other = (expected * torch.rand_like(expected) / 2).half() if adds else None
    y = multiply(x, w, Epilogue("add", other) if adds else None)
    assert_close(y, expected + other if adds else expected, whole=8e-4, each=4e-3)


@settings(max_examples=60)
@given(
    SEEDS,
    st.sampled_from(ROUNDED + REFUSED),
    st.tuples(*[st.integers(4, 34)] * 2),
    st.integers(1, 6),
    st.integers(2, 9),
)
def test_winograd(seed, style, sides, panels, vectors):
    torch.manual_seed(seed)
    x, w = operands(style, [2, *sides], [16 * panels, 3, 3], 16 * vectors)
    w = w.movedim(3, 1).contiguous().movedim(1, 3) if seed % 2 else w
    expected = functional.conv2d(x.double().movedim(3, 1), w.double().movedim(3, 1), padding=1).movedim(1, 3)
    assert_close(convolve(x, w), expected, whole=2e-3, each=2e-2)


@settings(max_examples=50)
@given(SEEDS, st.sampled_from(ROUNDED + REFUSED), st.integers(1, 60), st.integers(256, 400), st.integers(4, 21))
def test_attention(seed, style, queries, keys, steps):
    torch.manual_seed(seed)
    q, k = operands(style, [2, queries], [2, keys], 8 * steps)
    v = torch.randn(k.shape) * (10 ** (6 * torch.rand(8 * steps) - 3) if seed % 3 == 1 else 1)
    v[:, seed % keys] *= 1e4 if seed % 3 == 2 else 1
    q, k, v = q[None], (k.float() * 4).half()[None], v.half()[None]
    expected = attention.reference.attention(q.double(), k.double(), v.double())
    assert_close(attend(q, k, v), expected, whole=2e-3, each=1e-2)


def test_a_huge_pixel_does_not_drown_its_neighbours():
    x, w = operands("plain", [1, 16, 16], [32, 3, 3], 64)
    x[0, 5, 5] *= 1000
    expected = functional.conv2d(x.double().movedim(3, 1), w.double().movedim(3, 1), padding=1).movedim(1, 3)
    assert_close(convolve(x, w), expected, whole=1e-3, each=1e-2)


CALLS = {
    "linear": lambda style: (multiply, operands(style, [200], [192], 640)),
    "winograd": lambda style: (convolve, operands(style, [2, 40, 40], [96, 3, 3], 96)),
    "attention": lambda style: (
        attend,
        [*operands(style, [1, 3, 100], [1, 3, 300], 40), torch.randn(1, 3, 300, 40).half()],
    ),
}


@pytest.mark.parametrize("kernel", CALLS)
def test_only_what_would_lose_digits_takes_float32(kernel, monkeypatch):
    if not instructions.has_integer_product():
        pytest.skip("this processor has no integer product")
    launches, launch = [], jit.Kernel.launch
    monkeypatch.setattr(jit.Kernel, "launch", lambda *args: launches.append(args[2].rounds) or launch(*args))
    for style in ("plain", "equal", "zeros", "ignored outlier", "opposed channels"):
        launches.clear()
        function, tensors = CALLS[kernel](style)
        function(*tensors)
        assert (launches[0], launches[-1]) == (True, style in ROUNDED), style


@pytest.mark.parametrize("style", ["plain", "ignored outlier", "ignored weight"])
@pytest.mark.parametrize("kernel", CALLS)
def test_the_bits_do_not_depend_on_the_threads(kernel, style, monkeypatch):
    (function, tensors), results = CALLS[kernel](style), []
    for count in (1, 5):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=count: count)
        results.append(function(*tensors))
    assert torch.equal(*results)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("operand", range(3))
def test_nan_and_infinity_stay_where_torch_has_them(poison, operand):
    references = {"linear": functional.linear, "attention": functional.scaled_dot_product_attention}
    for kernel, make in CALLS.items():
        function, tensors = make("plain")
        poisoned = tensors[operand % len(tensors)]
        poisoned.view(-1)[poisoned.numel() // 3] = poison
        y = function(*tensors)
        if kernel == "winograd":
            assert y is None  # so that torch computes it
        else:
            expected = references[kernel](*(x.float() for x in tensors))
            torch.testing.assert_close(y.float(), expected, rtol=2e-3, atol=2e-3, equal_nan=True)


@pytest.mark.skipif(sys.platform != "linux" or "NUMBA_CPU_NAME" in os.environ, reason="it runs this file again")
@pytest.mark.parametrize("name", ["avx2", *(pytest.param(n, marks=pytest.mark.full) for n in ("avxvnni", "avx512dq"))])
def test_with_fewer_instructions(name, tmp_path, request):
    """The full run repeats the float32 tests too."""
    if not instructions.has(name):
        pytest.skip(f"needs {name}")
    variables = dict(zip(("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES"), INSTRUCTION_SETS[name], strict=True))
    others = [f"tests/ops/test_{each}.py" for each in ("attention", "linear", "convolution")]
    files = [__file__, *others * request.config.getoption("--full")]
    command = [sys.executable, "-m", "pytest", "-q", "--basetemp", tmp_path / "inner", *files]
    subprocess.run(command, cwd=ROOT, env=os.environ | variables | {"NUMBA_CACHE_DIR": str(tmp_path)}, check=True)
