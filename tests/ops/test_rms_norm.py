"""The root-mean-square norm against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from lib_patch import ops
from support.reference import DTYPES, assert_near

pytestmark = pytest.mark.usefixtures("no_grad")


def in_float64(x, weight, eps, act):
    x = x.double().movedim(1, -1)
    y = x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * (1 if weight is None else weight.double())
    return (functional.silu(y) if act else y).movedim(-1, 1)


@settings(max_examples=40)
@given(
    dtype=st.sampled_from(DTYPES),
    channels=st.sampled_from([1, 7, 8, 24, 96, 384, 2056]),
    pixels=st.sampled_from([(), (5,), (3, 11), (1, 9, 7)]),
    is_channels_last=st.booleans(),
    is_weighted=st.booleans(),
    act=st.sampled_from([None, "silu"]),
)
def test_values(backend, dtype, channels, pixels, is_channels_last, is_weighted, act):
    x = (300 * torch.randn(2, *pixels, channels)).to(dtype).movedim(-1, 1)
    x, weight = x if is_channels_last else x.contiguous(), torch.randn(channels).to(dtype) if is_weighted else None
    y = ops.rms_norm(x, weight, 0.1, act=act, backend=backend)
    assert_near(y, in_float64(x, weight, 0.1, act))
    assert (y.dtype, y.is_contiguous()) == (dtype, x.is_contiguous())


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1e30])
def test_a_nan_or_an_overflow_spoils_its_own_pixel_alone(backend, bad):
    x = torch.randn(1, 4, 5, 16).movedim(3, 1)
    x[0, 3, 2, 1], x[0, :, 0, 0] = bad, 0
    y = ops.rms_norm(x, act="silu", backend=backend)
    assert (y[0, :, 2, 1].isnan().all(), y.isnan().sum(), y[0, :, 0, 0].any()) == (True, 16, False)


def test_gradients_and_bad_input():
    x, weight = torch.randn(2, 3, 8).movedim(2, 1).requires_grad_(), torch.randn(8, requires_grad=True)
    with torch.enable_grad():
        results = ops.rms_norm(x, weight, act="silu", backend="cpu"), in_float64(x, weight, 1e-6, "silu")
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, weight)) for y in results))
    for bad, name in (({"weight": torch.ones(3)}, "weight"), ({"eps": -1}, "eps"), ({"act": "relu"}, "act")):
        with pytest.raises(ValueError, match=name):
            ops.rms_norm(x, **bad)
