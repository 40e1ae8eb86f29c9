import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import lib_patch
from lib_patch.ops import local_response_norm
from support.reference import DTYPES, LAYOUTS, assert_near, is_channels_last

FORMATS = ["NCL", "NLC", "NCHW", "NHWC", "NCDHW", "NDHWC"]


def test_half_precision_does_not_overflow():
    y = local_response_norm(torch.full((1, 1, 1), 300, dtype=torch.float16), 1)
    assert (y.dtype, y.item()) == (torch.float16, pytest.approx(53.35, abs=0.02))


@pytest.mark.parametrize("data_format", FORMATS)
def test_an_even_window_is_torchs(data_format):
    x = torch.tensor([1.0, 2, 3]).reshape([3 if axis == "C" else 1 for axis in data_format])
    y = local_response_norm(x, 2, 1, 1, 1, data_format)
    assert y.shape == x.shape
    assert y.flatten().tolist() == pytest.approx([0.666667, 0.571429, 0.4], abs=1e-6)


@given(data=st.data())
def test_random_cases(data):
    def pick(*options):
        return data.draw(st.sampled_from(options))

    torch.manual_seed(data.draw(st.integers(0, 1000)))
    data_format = pick(*FORMATS)
    shape = [pick(1, 2), pick(1, 2, 7, 40), *(pick(1, 3, 30) for _ in data_format[2:])]
    x = pick(*LAYOUTS)((torch.randn(shape) * pick(1, 300)).to(pick(*DTYPES)))
    options = pick(1, 2, 4, 5, 11), pick(1e-4, 1.0), pick(0.75, 0.5, 1), pick(1, 2.0)
    axis = data_format.index("C")
    y = local_response_norm(x.movedim(1, axis), *options, data_format).movedim(axis, 1)
    assert (y.dtype, is_channels_last(y)) == (x.dtype, is_channels_last(x))
    assert_near(y, functional.local_response_norm(x.double(), *options))


def test_one_large_channel_spoils_no_other():
    x = torch.randn(1, 30, 4)
    x[0, 2] = 1e15
    x[0, 20, 0] = float("nan")
    expected = functional.local_response_norm(x.double(), 3, 1.0)
    torch.testing.assert_close(local_response_norm(x, 3, 1.0), expected.float(), equal_nan=True)


@pytest.mark.parametrize("beta", [0.75, 1.3])
def test_derivatives(beta):
    x = torch.randn(2, 3, 5, dtype=torch.float64, requires_grad=True)
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda x: local_response_norm(x, 4, 0.5, beta, data_format="NLC"), x)


def test_empty():
    assert local_response_norm(torch.ones(0, 3, 4), 2).shape == (0, 3, 4)


def test_apply_swaps_the_layer():
    model, x = nn.Sequential(nn.LocalResponseNorm(3, 0.1, 0.6, 2)), torch.randn(2, 6, 4, 4)
    stock, deep = copy.deepcopy(model), torch.randn(1, 6, 2, 2, 2, 2)
    assert lib_patch.apply(model).norms == lib_patch.apply(model).norms == 1
    assert_near(model(x), stock(x))
    assert_near(copy.deepcopy(model)((300 * x).half()), stock((300 * x).half().double()))
    assert torch.equal(model(deep), stock(deep))
    lib_patch.remove(model)
    assert type(model[0]) is nn.LocalResponseNorm


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("x", torch.ones(4, 4), ValueError),
        ("size", 0, ValueError),
        ("size", 2.5, TypeError),
        ("alpha", "1", TypeError),
        ("k", float("inf"), ValueError),
        ("data_format", "CHWN", ValueError),
        ("data_format", "NHWC", ValueError),
    ],
)
def test_bad_input_is_named(name, value, error):
    with pytest.raises(error, match=rf"^{name}\b"):
        local_response_norm(**{"x": torch.ones(1, 4, 4), "size": 2, name: value})
