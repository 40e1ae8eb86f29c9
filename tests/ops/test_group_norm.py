"""ops.group_norm against float64, on every backend."""

import functools

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from lib_patch import ops
from support.reference import DTYPES, LAYOUTS, assert_near, channels_last, is_channels_last, reference

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
each_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.__name__)


@pytest.fixture(scope="module")
def norm(backend):
    return functools.partial(ops.group_norm, backend=backend)


def test_variance_is_biased(norm):
    assert norm(torch.tensor([[[0.0, 2.0]]]), 1).flatten().tolist() == pytest.approx([-0.999995, 0.999995], abs=2e-7)


@pytest.mark.parametrize("size", [300, 60000])
def test_fp16_squares_do_not_overflow(norm, size):
    assert norm(torch.tensor([[[-size, size]]], dtype=torch.float16), 1).flatten().tolist() == [-1, 1]


@each_layout
def test_large_mean(norm, layout):
    signs = torch.tensor([-1.0, 1.0]).repeat(4096).reshape(1, 2, 64, 64)
    assert_near(norm(layout(10000 + signs), 1), 0.999995 * signs)


@each_dtype
@each_layout
@pytest.mark.parametrize("value", [0.0, 0.1, -8800.0])
def test_constant_gives_the_bias(norm, dtype, layout, value):
    bias = torch.randn(20).to(dtype)
    y = norm(layout(torch.full((2, 20, 19, 23), value, dtype=dtype)), 2, torch.randn(20), bias)
    assert torch.equal(y, bias[:, None, None].expand_as(y))


@each_layout
def test_outlier_in_the_first_pixel(norm, layout):
    x = torch.randn(1, 32, 128, 128)
    x[:, :, 0, 0] = 8800
    assert_near(norm(layout(x), 8), reference(x, 8), slack=5e-5)


def test_one_pixel(norm):
    y = norm(torch.arange(8.0).repeat(32).reshape(1, 256, 1, 1), 32)
    assert y[0, 0].item() == pytest.approx(-1.527524, abs=1e-6)


def test_one_value_a_group(norm):
    with pytest.raises(ValueError, match="batch x channels per group x pixels must exceed 1"):
        norm(torch.ones(1, 32, 1, 1), 32)
    bias = torch.randn(32)
    assert torch.equal(norm(torch.randn(2, 32, 1, 1), 32, bias=bias).flatten(1), bias.expand(2, 32))


@pytest.mark.parametrize("shape", [(0, 64, 8, 8), (2, 64, 0, 8)])
def test_empty(norm, shape):
    y = norm(torch.empty(shape, dtype=torch.float16), 32, torch.ones(64))
    assert (y.shape, y.dtype) == (shape, torch.float16)


@each_layout
@pytest.mark.parametrize("channels", [320, 960, 1920])
def test_groups_that_straddle_vectors(norm, layout, channels):
    x = layout(torch.randn(2, channels, 3, 5))
    assert_near(norm(x, 32), reference(x, 32))


@each_dtype
@pytest.mark.parametrize("parameter_dtype", [*DTYPES, torch.float64], ids=str)
def test_dtype_pairs(norm, dtype, parameter_dtype):
    x, parameters = channels_last(torch.randn(2, 40, 5, 7)).to(dtype), torch.randn(2, 40).to(parameter_dtype)
    y = norm(x, 4, *parameters)
    assert y.dtype == dtype
    assert_near(y, reference(x, 4, *parameters))


AWKWARD = {
    "sliced": lambda: torch.randn(2, 12, 5, 14)[..., ::2],
    "sliced channels-last": lambda: channels_last(torch.randn(2, 12, 5, 14))[..., ::2],
    "sliced and cut in chunks": lambda: channels_last(torch.randn(1, 12, 200, 200))[..., ::2],
    "transposed": lambda: torch.randn(2, 12, 5, 7).mT,
    "expanded": lambda: torch.randn(1, 12, 1, 7).expand(2, 12, 5, 7),
    "unaligned": lambda: torch.randn(1 + 2 * 12 * 35)[1:].view(2, 12, 5, 7),
    "lazily negated": lambda: torch.randn(2, 12, 5, 7)._neg_view(),
    "2-D": lambda: torch.randn(3, 12),
    "3-D": lambda: channels_last(torch.randn(2, 12, 9)),
    "5-D": lambda: channels_last(torch.randn(2, 12, 3, 4, 5)),
}


@pytest.mark.parametrize("kind", AWKWARD)
def test_awkward_input_with_gradients(norm, kind):
    x = AWKWARD[kind]().requires_grad_()
    untouched = x.clone()
    weight, bias = torch.randn(24)[::2].requires_grad_(), torch.randn(1).expand(12).requires_grad_()
    add = torch.randn(12, len(x)).T.requires_grad_()
    y, expected = (function(x, 3, weight, bias, add=add, act="silu") for function in (norm, reference))
    assert_near(y, expected)
    assert torch.equal(x, untouched)
    assert is_channels_last(y) if x.stride(1) == 1 else y.is_contiguous()
    upstream = torch.randn(x.shape)
    gradients = [torch.autograd.grad(out, (x, weight, bias, add), upstream.to(out.dtype)) for out in (y, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=2e-4)


def test_second_derivatives_with_related_arguments(norm):
    def second_derivative(function):
        x = torch.linspace(-2, 3, 48).sin().reshape(2, 4, 6).requires_grad_()
        weight = x.mean((0, 2))
        y = function(x, 2, weight, weight, add=x.amax(2), act="silu")
        (first,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    torch.testing.assert_close(second_derivative(norm), second_derivative(reference), rtol=1e-3, atol=1e-5)


def test_output_can_be_edited_in_place(norm):
    x = channels_last(torch.randn(2, 8, 4, 8))[..., ::2].requires_grad_()
    (actual,), (expected,) = (torch.autograd.grad(f(x, 2).relu_().sum(), x) for f in (norm, reference))
    assert_near(actual, expected)


@each_dtype
@each_layout
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
@pytest.mark.parametrize("pixel", [(0, 0), (63, 70)])
def test_nan_stays_in_its_group(norm, dtype, layout, poison, pixel):
    x = layout(torch.randn(2, 40, 64, 71).to(dtype))
    x[(1, 10, *pixel)] = poison
    expected = torch.zeros(x.shape, dtype=torch.bool)
    expected[1, 10:20] = True
    assert torch.equal(norm(x, 4, act="silu").isnan(), expected)


@each_layout
def test_squares_beyond_float32_give_nan_not_zeros(norm, layout):
    assert norm(layout(torch.randn(1, 4, 5, 5) * 1e25), 2).isnan().all()


@each_layout
def test_same_bits_every_time(norm, layout):
    x = layout(torch.randn(2, 320, 32, 32))
    first = norm(x, 32, act="silu")
    assert all(torch.equal(norm(x, 32, act="silu"), first) for _ in range(20))


@each_dtype
def test_silu_over_its_whole_range(norm, dtype):
    points = torch.cat([torch.linspace(-110, 110, 20001), torch.tensor([-6e4, -1e3, 1e3, 6e4])])
    y = norm(torch.zeros(1, len(points), 2, dtype=dtype), 1, bias=points, act="silu")[0, :, 0]
    limits = torch.finfo(dtype)
    expected = points.double() * points.double().sigmoid()
    torch.testing.assert_close(y.double(), expected, rtol=limits.eps / 2 + 1e-5, atol=limits.tiny * limits.eps + 1e-35)


@given(data=st.data())
def test_random_cases(norm, data):
    def pick(*options):
        return data.draw(st.sampled_from(options))

    def maybe(*shape):
        return pick(None, torch.randn(shape).to(pick(*DTYPES)))

    torch.manual_seed(data.draw(st.integers(0, 1000)))
    samples, groups = pick(1, 2, 3), pick(1, 2, 3, 8, 32)
    channels = groups * data.draw(st.integers(1, 40))
    pixels = data.draw(st.lists(st.sampled_from([1, 2, 3, 7, 8, 16, 17, 65, 129]), max_size=4))
    shape = torch.Size([samples, channels, *pixels])
    assume(4 * samples * groups <= shape.numel() < 1_500_000)
    x = pick(*LAYOUTS)(((torch.randn(shape) + pick(0, 3, 100)) * pick(0.01, 1, 300)).to(pick(*DTYPES)))
    arguments = (x, groups, maybe(channels), maybe(channels), pick(1e-5, 1e-6))
    options = {"add": maybe(samples, channels), "act": pick(None, "silu")}

    y = norm(*arguments, **options)
    assert (y.dtype, y.is_contiguous(), is_channels_last(y)) == (x.dtype, x.is_contiguous(), is_channels_last(x))
    assert_near(y, reference(*arguments, **options), slack=5e-5)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("x", [1.0, 2.0], TypeError),
        ("x", torch.ones(2, 4, 3, dtype=torch.int32), TypeError),
        ("x", torch.ones(2, 4).to_sparse(), TypeError),
        ("x", torch.ones(4), ValueError),
        ("num_groups", 3, ValueError),
        ("num_groups", 0, ValueError),
        ("num_groups", 2.0, TypeError),
        ("num_groups", True, TypeError),
        ("weight", torch.ones(3), ValueError),
        ("weight", torch.ones(4, device="meta"), ValueError),
        ("bias", 0.5, TypeError),
        ("add", torch.ones(4), ValueError),
        ("eps", -1.0, ValueError),
        ("eps", float("nan"), ValueError),
        ("eps", "1e-5", TypeError),
        ("act", "relu", ValueError),
        ("backend", "fast", ValueError),
    ],
)
def test_bad_input_is_named(name, value, error):
    with pytest.raises(error, match=rf"^{name}\b"):
        ops.group_norm(**{"x": torch.ones(2, 4, 3), "num_groups": 2, name: value})
