"""The kernels around the norm: the residual add, the leaky ReLU, the upsampler and GEGLU, against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from lib_patch.ops.geglu import GEGLU
from lib_patch.ops.leaky import LEAKY
from lib_patch.ops.residual import RESIDUAL
from lib_patch.ops.upsample import double_and_convolve
from lib_patch.runtime.layout import wrap_around
from support import emulator
from support.emulator.guards import guarded
from support.reference import DTYPES, LAYOUTS, assert_near, channels_last

pytestmark = pytest.mark.usefixtures("no_grad")
on_cards = pytest.mark.parametrize("backend", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
sides = st.integers(1, 9)


def in_float64(x):
    values, gates = x.double().chunk(2, -1)
    return values * gates * (1 + torch.erf(gates / 2**0.5)) / 2


@on_cards
@settings(max_examples=60)
@given(st.sampled_from(DTYPES), st.sampled_from([8, 24, 320]), sides, sides, st.booleans(), st.booleans())
def test_residual(backend, dtype, channels, height, width, first_biased, second_biased):
    a, b = (channels_last(torch.randn(2, channels, height, width).to(dtype)) for _ in range(2))
    biases = [torch.randn(channels).to(dtype) if biased else None for biased in (first_biased, second_biased)]
    expected = a.double() + b.double() + sum(bias.double()[:, None, None] for bias in biases if bias is not None)
    assert_near(RESIDUAL.run("auto", (a, b, *biases)), expected)


@on_cards
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("odd", ["ragged", "broadcast", "unaligned bias", "strided bias", "other dtype"])
def test_a_residual_that_the_kernel_cannot_take(backend, layout, odd):
    channels = 6 if odd == "ragged" else 8
    a, b = layout(torch.randn(2, channels, 3, 3)), channels_last(torch.randn(2 - (odd == "broadcast"), channels, 3, 3))
    biases = {"unaligned bias": torch.randn(9)[1:], "strided bias": torch.randn(16)[::2]}
    bias = biases.get(odd, torch.randn(channels).to(torch.float16 if odd == "other dtype" else torch.float32))
    assert_near(RESIDUAL.run("auto", (a, b, None, bias)), a + b + bias[:, None, None])


@on_cards
@settings(max_examples=60)
@given(st.sampled_from(DTYPES), st.sampled_from([3, 8, 48]), sides, sides, st.sampled_from(LAYOUTS), st.booleans())
def test_leaky(backend, dtype, channels, height, width, layout, biased):
    x = layout(torch.randn(2, channels, height, width).to(dtype))
    bias, slopes = torch.randn(channels).to(dtype) if biased else None, torch.randn(channels)
    x[0, 0, 0, 0] = torch.nan
    expected = functional.prelu(x.double() + (bias.double()[:, None, None] if biased else 0), slopes.double())
    y = LEAKY.run("auto", (x, bias, slopes))
    assert torch.equal(y.isnan(), x.isnan())
    assert_near(y.nan_to_num(), expected.nan_to_num(), slack=4 * torch.finfo(dtype).eps)  # torch's own rounds thrice


@on_cards
@settings(max_examples=60)
@given(st.sampled_from([3, 8, 20]), sides, sides, st.sampled_from(LAYOUTS), st.booleans(), st.booleans())
def test_double_and_convolve(backend, outputs, height, width, layout, tiling, biased):
    x, weight = layout(torch.randn(2, 5, height, width)), layout(torch.randn(outputs, 5, 3, 3))
    bias = torch.randn(outputs) if biased else None
    doubled = functional.pad(functional.interpolate(x, scale_factor=2), [1] * 4, "circular" if tiling else "constant")
    expected = functional.conv2d(doubled.double(), weight.double(), bias.double() if biased else None)
    y = double_and_convolve(wrap_around(x, [1] * 4) if tiling else x, weight, bias, 0 if tiling else 1)
    assert_near(y, expected, slack=1e-2 if x.is_cuda else 2e-5)  # cuDNN rounds float32 to TF32


@settings(max_examples=60)
@given(st.sampled_from(DTYPES), st.sampled_from([1, 7, 8, 40, 1280]), st.sampled_from([1, 3, 70]), st.booleans())
def test_geglu(backend, dtype, width, rows, sliced):
    x = (3 * torch.randn(2, rows, 2 * width)).to(dtype)[:, :: 1 + sliced]
    y = GEGLU.run(backend, (x,))
    assert y.dtype == dtype
    assert_near(y, in_float64(x), slack=2 * torch.finfo(dtype).eps + 2e-5)  # torch's own rounds twice


@each_dtype
def test_geglu_over_its_whole_range(backend, dtype):
    gates = torch.cat([torch.linspace(-12, 12, 4092), torch.tensor([-6e4, 6e4, 0, torch.nan])])
    x = torch.cat([torch.ones_like(gates), gates]).to(dtype)[None]
    y = GEGLU.run(backend, (x,))
    assert_near(y[:, :-1], in_float64(x)[:, :-1], slack=2e-6 if backend != "naive" else 1e-2)
    assert y[0, -1].isnan()


@each_dtype
def test_the_cpus_geglu_stays_within_its_rows(dtype):
    emulator.stand_in()  # skips where there are no guard pages
    x = guarded(torch.randn(3, 2 * 21).to(dtype))
    assert_near(GEGLU.run("cpu", (x,)), in_float64(x))
