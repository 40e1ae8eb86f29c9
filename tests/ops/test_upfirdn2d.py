"""ops.upfirdn2d against SciPy, on every backend."""

import functools
import itertools
import os

import numpy as np
import pytest
import scipy.signal
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from lib_patch import ops
from lib_patch.cli.bench import group_norm as bench_norm
from lib_patch.ops.registry import OPERATIONS
from support.emulator import guards
from support.reference import DTYPES, LAYOUTS, assert_near, channels_last, is_channels_last

each_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.__name__)
STYLEGAN = {"up 2": (2, 1, (2, 1)), "blur": (1, 1, (1, 1)), "down 2": (1, 2, (1, 1))}


@pytest.fixture(scope="module")
def fir(backend):
    return functools.partial(ops.upfirdn2d, backend=backend)


def along(x, axis, taps, up, down, before, after):
    """SciPy's full convolution, cut to the window that the pads leave."""
    full = np.moveaxis(scipy.signal.upfirdn(taps, x, up, 1, axis=axis), axis, 0)
    places = np.arange(len(taps) - 1 - before, x.shape[axis] * up + after, down)
    inside = (places >= 0) & (places < len(full))
    return np.moveaxis(full[places * inside] * inside.reshape(-1, 1, 1, 1), 0, axis)


def reference(x, kernel, up=(1, 1), down=(1, 1), pad=(0, 0, 0, 0)):
    """A 2-D kernel is the sum of its rows, each at its own height."""
    values, taps = x.detach().cpu().double().numpy(), kernel.detach().cpu().double().numpy()
    terms = [(taps, taps)] if taps.ndim == 1 else zip(np.eye(len(taps)), taps, strict=True)
    total = sum(
        along(along(values, 3, row, up[0], down[0], *pad[:2]), 2, column, up[1], down[1], *pad[2:])
        for column, row in terms
    )
    return torch.from_numpy(total).to(x.device)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
def test_up_2_with_ones_makes_blocks(fir, dtype):
    y = fir(torch.tensor([[[[1, 2], [3, 4]]]], dtype=dtype), torch.ones(2, 2), up=2, pad=(1, 0))
    assert (y.dtype, y[0, 0].tolist()) == (dtype, [[1, 1, 2, 2], [1, 1, 2, 2], [3, 3, 4, 4], [3, 3, 4, 4]])


def test_negative_pad_crops(fir):
    y = fir(torch.arange(16.0).reshape(1, 1, 4, 4), torch.ones(1, 1), pad=(-1, -1))
    assert y[0, 0].tolist() == [[5, 6], [9, 10]]


def test_it_convolves_and_does_not_correlate(fir):
    kernel = torch.tensor([[1.0, 2], [3, 4]])
    assert torch.equal(fir(torch.ones(1, 1, 1, 1), kernel, pad=(1, 1))[0, 0], kernel)


def test_backward_from_a_sum_in_either_layout(fir):
    x, kernel = torch.randn(1, 3, 4, 4), torch.randn(4, 4)
    inputs = [layout(x.clone()).requires_grad_() for layout in LAYOUTS]
    for given_x in inputs:
        fir(given_x, kernel, up=2, pad=(2, 1)).sum().backward()
    torch.testing.assert_close(inputs[0].grad, inputs[1].grad)
    assert inputs[0].grad.abs().min() > 0


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@each_layout
@pytest.mark.parametrize("case", STYLEGAN)
def test_four_taps_with_every_phase_of_padding(fir, dtype, layout, case):
    up, down, _ = STYLEGAN[case]
    taps = torch.tensor([1.0, 3, 3, 1]) / 8
    kernels = itertools.cycle([taps, torch.outer(taps, taps), torch.randn(4, 4)])
    for channels, x0, y0 in itertools.product((3, 16), (-1, 2), (-2, -1, 0, 1, 5)):
        x, kernel, pad = layout(torch.randn(2, channels, 19, 35).to(dtype)), next(kernels), (x0, 1, y0, 2)
        assert_near(fir(x, kernel, up, down, pad), reference(x, kernel, (up, up), (down, down), pad))


@given(data=st.data())
def test_random_cases(fir, data):
    def pick(*options):
        return data.draw(st.sampled_from(options))

    torch.manual_seed(data.draw(st.integers(0, 1000)))
    shape = (pick(1, 2), pick(1, 2, 3, 5, 16, 40), pick(1, 2, 7, 20), pick(1, 2, 7, 16, 33, 130))
    x = pick(*LAYOUTS)(torch.randn(shape).to(pick(*DTYPES, torch.float64)))
    kernel = torch.randn([pick(1, 2, 3, 4, 4, 9, 13) for _ in range(pick(1, 2, 2))]).to(pick(*DTYPES, torch.float64))
    up, down = ((pick(1, 1, 2, 3, 4, 7), pick(1, 1, 2, 3, 7)) for _ in range(2))
    pad = tuple(pick(0, 1, 2, 5, 12, 40, -1, -3, -9) for _ in range(4))
    assume(shape[3] * up[0] + sum(pad[:2]) >= kernel.shape[-1] and shape[2] * up[1] + sum(pad[2:]) >= len(kernel))

    y = fir(x, kernel, up, down, pad)
    assert y.dtype == x.dtype
    assert y.is_contiguous() if x.is_contiguous() else is_channels_last(y)
    assert_near(y, reference(x, kernel, up, down, pad), slack=1e-12 if x.dtype == torch.float64 else 2e-5)


@pytest.mark.parametrize(
    "build",
    [
        lambda: torch.randn(2, 8, 5, 14)[..., ::2],
        lambda: channels_last(torch.randn(2, 8, 5, 14))[:, :, 1:],
        lambda: torch.randn(1, 8, 1, 7).expand(2, 8, 5, 7),
        lambda: torch.randn(1 + 2 * 8 * 35)[1:].view(2, 5, 7, 8).permute(0, 3, 1, 2),
        lambda: torch.randn(2, 8, 5, 7)._neg_view(),
    ],
    ids=["sliced", "sliced channels-last", "expanded", "unaligned", "lazily negated"],
)
def test_awkward_input(fir, build):
    x, kernel = build(), torch.randn(8, 4)[::2].T._neg_view()
    assert_near(
        fir(x, kernel, 2, 1, (2, 1)), reference(x.resolve_neg(), kernel.resolve_neg(), (2, 2), pad=(2, 1, 2, 1))
    )


@pytest.mark.parametrize("shape", [(0, 3, 4, 4), (2, 0, 4, 4), (1, 2, 0, 4)])
def test_empty(fir, shape):
    y = fir(torch.ones(shape), torch.ones(2, 2), pad=(1, 1))
    assert torch.equal(y, torch.zeros(*shape[:2], shape[2] + 1, 5))


@pytest.mark.parametrize("taps", [(3,), (16, 16), (12,)])
def test_half_precision_sums_in_float32(fir, taps):
    """The sums along the way are far beyond float16."""
    kernel = torch.full(taps, 100.0)
    kernel.view(-1)[-1] -= kernel.sum()
    assert fir(torch.full((1, 1, 20, 20), 1024.0, dtype=torch.float16), kernel).abs().max() == 0


@each_layout
@pytest.mark.parametrize("case", STYLEGAN)
def test_nan_reaches_only_its_neighbours(fir, layout, case):
    x = layout(torch.randn(1, 8, 12, 40))
    x[0, 1, 5, 39] = float("nan")
    marks = fir(x.isnan().float(), torch.ones(4, 4), *STYLEGAN[case])
    assert torch.equal(fir(x, torch.ones(4, 4), *STYLEGAN[case]).isnan(), marks > 0)


@each_layout
@pytest.mark.parametrize(
    ("taps", "options"),
    [((4, 4), STYLEGAN["up 2"]), ((4,), STYLEGAN["down 2"]), ((2, 3), ((3, 1), (2, 3), (-1, 2, 3, 0)))],
)
def test_first_and_second_derivatives(fir, layout, taps, options):
    x = layout(torch.randn(1, 2, 4, 3, dtype=torch.float64)).requires_grad_()
    kernel = torch.randn(taps, dtype=torch.float64)
    for inputs in ((x, kernel), (x, kernel.clone().requires_grad_())):
        assert torch.autograd.gradcheck(lambda x, kernel: fir(x, kernel, *options), inputs)
        assert torch.autograd.gradgradcheck(lambda x, kernel: fir(x, kernel, *options), inputs)


@pytest.mark.parametrize("taps", [(23,), (5, 9)])
@pytest.mark.parametrize("factors", [((2, 1), (1, 2)), ((7, 5), (3, 11))], ids=["small", "large"])
def test_fallback(monkeypatch, caplog, taps, factors):
    monkeypatch.setattr(OPERATIONS["upfirdn2d"], "kernels", {})
    OPERATIONS["upfirdn2d"].forget()
    x, kernel, pad = channels_last(torch.randn(2, 3, 30, 14)).half(), torch.randn(taps), (9, -2, -1, 30)
    with torch.autocast("cpu", torch.bfloat16):
        y = ops.upfirdn2d(x, kernel, *factors, pad)
    assert_near(y, reference(x, kernel, *factors, pad))
    assert is_channels_last(y)
    assert len(caplog.messages) == 1


def test_a_refused_launch_falls_back(card, caplog):
    card.driver.plant_error(b"cuLaunchKernel", 701)
    x, kernel = torch.randn(1, 2, 5, 5), torch.randn(3)
    assert_near(ops.upfirdn2d(x, kernel), reference(x, kernel))
    assert ["LAUNCH_OUT_OF_RESOURCES" in line for line in caplog.messages] == [True]


def test_compilers_see_torch_operations():
    x, kernel = torch.randn(1, 2, 5, 5), torch.randn(3)
    assert_near(torch.vmap(ops.upfirdn2d, (0, None))(x[None], kernel)[0], reference(x, kernel))
    assert_near(torch.compile(ops.upfirdn2d, backend="eager")(x, kernel), reference(x, kernel))


@each_layout
@pytest.mark.parametrize("case", STYLEGAN)
def test_cpu_kernel_makes_no_copy_and_no_stuffed_image(layout, case):
    x = layout(torch.randn(2, 16, 256, 256))
    assert bench_norm.extra_bytes(lambda: ops.upfirdn2d(x, torch.ones(4), *STYLEGAN[case]), x) < (
        torch.get_num_threads() * 100_000
    )


@pytest.mark.skipif(os.name != "posix", reason="guard pages need mprotect")
@pytest.mark.parametrize("at_end", [True, False])
@each_layout
def test_cpu_kernel_stays_within_its_tensors(layout, at_end):
    """Its scratch too. An overrun here is a crash."""
    cases = itertools.product(
        (torch.float16, torch.float64), (1, 3, 16), (1, 5, 37), (1, 2, 3), (1, 2, 5), ((4,), (2, 3))
    )
    for dtype, channels, width, up, down, taps in cases:
        x, kernel = guards.guarded(layout(torch.randn(1, channels, 3, width).to(dtype)), at_end), torch.randn(taps)
        with guards.GuardedAllocations(at_end):
            y = ops.upfirdn2d(x, kernel, up, down, (2, 1), backend="cpu")
        assert_near(y, reference(x, kernel, (up, up), (down, down), (2, 1, 2, 1)))


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("x", torch.ones(4, 4), ValueError),
        ("x", torch.ones(1, 1, 4, 4, dtype=torch.uint8), TypeError),
        ("kernel", [1, 2, 1], TypeError),
        ("kernel", torch.ones(2, 2, 2), ValueError),
        ("kernel", torch.ones(0), ValueError),
        ("kernel", torch.ones(5, 1), ValueError),
        ("kernel", torch.ones(2, device="meta"), ValueError),
        ("up", 0, ValueError),
        ("up", (1, -1), ValueError),
        ("up", 1.5, TypeError),
        ("up", (1, 1, 1), ValueError),
        ("down", 0, ValueError),
        ("down", 2**64, ValueError),
        ("pad", 1, TypeError),
        ("pad", (1, 2, 3), ValueError),
        ("pad", (0.5, 0.5), TypeError),
        ("backend", "fast", ValueError),
        ("backend", "cuda", ValueError),
    ],
)
def test_bad_input_is_named(name, value, error):
    with pytest.raises(error, match=rf"^{name}\b"):
        ops.upfirdn2d(**{"x": torch.ones(1, 1, 4, 4), "kernel": torch.ones(2), name: value})


def test_a_kernel_larger_than_the_padded_input():
    with pytest.raises(ValueError, match=r"kernel \(3 x 3\) is larger than the padded input \(2 x 2\)"):
        ops.upfirdn2d(torch.ones(1, 1, 4, 4), torch.ones(3), pad=(-1, -1))
