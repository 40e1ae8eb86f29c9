"""The CPU's kernel for linear layers, 1 x 1 convolutions and convolutions of few pixels, against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from lib_patch.ops.convolution import engines, linear
from lib_patch.ops.convolution.call import Call, Epilogue

pytestmark = pytest.mark.usefixtures("no_grad")
ERRORS = {torch.float32: 2e-5, torch.float16: 5e-3}  # test_rounding.py has tighter bounds for fp16


def run(call, epilogue=None):
    assert linear.KERNEL.prepare(call.x.device, call.x.dtype) is None
    return linear.run(call, epilogue or Epilogue())


@given(
    rows=st.integers(1, 70) | st.integers(1050, 1070),
    inputs=st.integers(1, 220).map(lambda n: 4 * n),
    halves=st.integers(1, 5),
    follower=st.sampled_from([None, "add", "sub", "gate"]),
    biased=st.booleans(),
    strided=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float16]),
)
def test_against_float64(rows, inputs, halves, follower, biased, strided, dtype):
    torch.manual_seed(0)
    outputs = 64 * halves * (2 if follower == "gate" else 1)
    x = (torch.randn(inputs, rows).T if strided else torch.randn(rows, inputs)).to(dtype)
    weight, other = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype), torch.randn(rows, outputs).to(dtype)
    bias = torch.randn(outputs).to(dtype) if biased else None
    expected, epilogue = functional.linear(x.double(), weight.double(), bias.double() if biased else None), None
    if follower == "gate":
        values, gates = expected.chunk(2, -1)
        expected, epilogue = values * functional.gelu(gates), Epilogue(gates=True)
    elif follower:
        expected, epilogue = getattr(torch, follower)(expected, other), Epilogue(follower, other)
    y = run(Call("linear", x, weight, bias), epilogue)
    assert y.dtype == dtype
    torch.testing.assert_close(y.double(), expected, rtol=4 * torch.finfo(dtype).eps, atol=ERRORS[dtype])


def test_a_1x1_convolution():
    x, weight, other = torch.randn(2, 12, 5, 7), torch.randn(64, 12, 1, 1), torch.randn(2, 64, 5, 7)
    y = run(Call("conv2d", x, weight, None, (1, 1), (0, 0), (1, 1)), Epilogue("add", other))
    assert y.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(y, functional.conv2d(x, weight) + other)


@settings(max_examples=60)
@given(st.data(), st.booleans(), st.booleans(), st.sampled_from([torch.float32, torch.float16]))
def test_a_convolution_by_patches(data, channels_last, is_large, dtype):
    torch.manual_seed(0)
    ranges = (30, 40) if is_large else (5, 8), (1, 3), (1, 3), (0, 2), (1, 2)
    sides, taps, *geometry = (data.draw(st.tuples(*[st.integers(*ends)] * 2)) for ends in ranges)
    channels = data.draw(st.sampled_from([3, 16] if is_large and taps != (1, 1) else [12, 16]))
    x, weight, bias = (torch.randn(shape) for shape in ((2, channels, *sides), (64, channels, *taps), 64))
    x, weight, bias = x.to(dtype), (weight / 10).to(dtype), bias.to(dtype)
    weight = weight.contiguous(memory_format=torch.channels_last) if channels_last else weight
    expected = functional.conv2d(x.double(), weight.double(), bias.double(), *geometry)
    other = torch.randn(expected.shape).to(dtype)
    y = run(Call("conv2d", x, weight, bias, *geometry), Epilogue("add", other))
    torch.testing.assert_close(y.double(), expected + other, rtol=4 * torch.finfo(dtype).eps, atol=ERRORS[dtype])


@pytest.mark.parametrize("taps", [1, 3])
def test_strips_give_the_bits_of_the_whole(taps, monkeypatch):
    x, weight, other = (torch.randn(shape).half() for shape in ((2, 32, 50, 40), (64, 32, taps, taps), (2, 64, 50, 40)))
    x[1, 5, 7, 7], weight[:, 5] = 3e4, 0  # so that some rows are refused
    call = Call("conv2d", x, weight, None, (1, 1), (taps // 2,) * 2, (1, 1))
    expected = run(call, Epilogue("add", other))
    monkeypatch.setattr(linear, "_STRIP", 40_000)
    assert torch.equal(run(call, Epilogue("add", other)), expected)


def test_an_infinite_weight_beside_the_padding_is_left_to_torch():
    call = Call("conv2d", torch.randn(1, 416, 2, 2), torch.randn(384, 416, 3, 3), None, (1, 1), (1, 1), (1, 1))
    assert engines.run(call, Epilogue(), None) is not None
    call.weight[0, 0, 0, 0] = torch.inf
    assert engines.run(call, Epilogue(), None) is None


def test_the_bits_depend_on_neither_threads_nor_the_other_rows(monkeypatch):
    x, weight = torch.randn(1201, 400), torch.randn(320, 400)
    x[7, 3] = torch.nan
    expected = run(Call("linear", x, weight, None))
    assert expected.isnan().sum(1).tolist() == [320 * (row == 7) for row in range(1201)]
    for count in (1, 3, 16):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=count: count)
        assert torch.equal(run(Call("linear", x[8:], weight, None)), expected[8:])
