"""The CPU's attention kernel against float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lib_patch.ops import attention

pytestmark = pytest.mark.usefixtures("no_grad")
LAYOUTS = {
    "by token": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "by head": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "sliced": lambda x: x.repeat_interleave(2, 3)[..., ::2],
    "negated": lambda x: torch._neg_view(-x),
}


def run(*operands):
    assert attention.cpu.takes(*operands)
    return attention.ATTENTION.run("cpu", operands)


@given(
    shape=st.tuples(st.integers(1, 2), st.integers(1, 3), st.integers(1, 110), st.sampled_from([8, 40, 64, 80])),
    keys=st.integers(1, 300),
    layouts=st.tuples(*[st.sampled_from(list(LAYOUTS))] * 3),
    spread=st.sampled_from([0.0, 1.0, 30.0, 1000.0]),
    dtype=st.sampled_from([torch.float32, torch.float32, torch.float16]),
)
def test_against_float64(shape, keys, layouts, spread, dtype):
    torch.manual_seed(keys)
    q, k, v = spread * torch.randn(shape), *torch.randn(2, *shape[:2], keys, shape[3])
    operands = [LAYOUTS[name](x.to(dtype)) for name, x in zip(layouts, (q, k, v), strict=True)]
    y, expected = run(*operands), attention.reference.attention(*(x.double() for x in operands))
    assert (y.dtype, y.transpose(1, 2).is_contiguous()) == (dtype, True)
    rounding = 4e-3 if dtype == torch.float16 and keys >= 256 else 0  # test_rounding.py has tighter bounds
    # A float32 score is rounded at its own size, and that error goes into its weight.
    torch.testing.assert_close(y.double(), expected, rtol=torch.finfo(dtype).eps, atol=4e-6 * (1 + spread) + rounding)


def test_a_scale_of_its_own():
    operands = list(torch.randn(3, 1, 2, 50, 8))
    y = attention.ATTENTION.run("cpu", operands, (-0.7,))
    torch.testing.assert_close(y, (operands[0] @ operands[1].mT * -0.7).softmax(-1) @ operands[2])


@pytest.mark.parametrize("poisoned", range(3))
def test_a_nan_spreads_as_in_the_definition(poisoned):
    operands = list(torch.randn(3, 1, 2, 200, 8))
    operands[poisoned][0, 1, 150, 3] = torch.nan
    assert torch.equal(run(*operands).isnan(), attention.reference.attention(*operands).isnan())


def test_the_bits_do_not_depend_on_the_threads(monkeypatch):
    operands, results = torch.randn(3, 2, 3, 200, 40), []
    for count in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=count: count)
        results.append(run(*operands))
    assert torch.equal(*results)


def test_what_the_kernel_cannot_take_goes_to_torch():
    q, k, v = torch.randn(3, 1, 2, 1024, 16)
    assert attention.gains(q, k, v)
    for odd in (
        (q[..., :12], k[..., :12], v[..., :12]),
        (q, k, v[..., :8]),
        (q, k[:, :1], v[:, :1]),
        (q[0], k[0], v[0]),
    ):
        assert not attention.gains(*odd)
        torch.testing.assert_close(attention.ATTENTION.run("auto", odd), attention.reference.attention(*odd))
