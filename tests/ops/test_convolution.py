"""oneDNN and the Winograd kernel against float64, and half precision computed in float32."""

import copy

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import fx, nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from lib_patch import apply
from lib_patch.ops.convolution import engines, onednn, packs, winograd
from lib_patch.ops.convolution.call import Activation, Call, Epilogue
from lib_patch.runtime.cpu import identity
from support import models

pytestmark = pytest.mark.usefixtures("no_grad")
LAYOUTS = st.sampled_from([torch.contiguous_format, torch.channels_last])


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def assert_near(y, expected):
    tolerance = 3e-3 if y.dtype == torch.float16 else 2e-5
    torch.testing.assert_close(y.double(), expected, rtol=tolerance, atol=tolerance)


class Joined(nn.Module):
    def __init__(self, layer, activation):
        super().__init__()
        self.layer, self.activation = layer, activation

    def forward(self, x, other):
        return self.activation(self.layer(x) - other)


@given(st.data(), st.booleans(), st.booleans(), st.integers(1, 3), pairs(1, 9), LAYOUTS)
def test_any_geometry(data, transposed, half, groups, sides, memory_format):
    torch.manual_seed(0)
    options = {"kernel_size": pairs(1, 4), "stride": pairs(1, 3), "padding": pairs(0, 4), "dilation": pairs(1, 2)}
    options |= {"bias": st.booleans()} | ({"output_padding": pairs(0, 1)} if transposed else {})
    channels = [groups * count for count in data.draw(pairs(1, 5))]
    cls = nn.ConvTranspose2d if transposed else nn.Conv2d
    dtype = torch.float16 if half and engines.needs_widening(torch.float16) else torch.float32
    model = nn.Sequential(cls(*channels, groups=groups, **data.draw(st.fixed_dictionaries(options))), nn.Tanh())
    assume(sides[1] > 1 or model[0].padding[1] < model[0].kernel_size[1])  # or torch 2.7 itself may crash
    x = torch.randn(data.draw(st.integers(1, 2)), channels[0], *sides).to(dtype, memory_format=memory_format)
    try:
        expected = copy.deepcopy(model.to(dtype)).double()(x.double())
    except RuntimeError:
        assume(False)
    inputs = [x]
    if activation := data.draw(st.sampled_from([None, nn.ReLU(), nn.Identity()])):
        model = fx.symbolic_trace(Joined(model[0], activation))
        inputs.append(torch.randn(expected.shape).to(dtype, memory_format=memory_format))
        expected = copy.deepcopy(model).double()(*(tensor.double() for tensor in inputs))
    apply(model, channels_last=False, pack=data.draw(st.booleans()))
    y = model(*inputs)
    assert y.dtype == dtype
    assert_near(y, expected)
    assert y.is_contiguous() or memory_format == torch.channels_last


@given(st.lists(st.integers(1, 4), max_size=3), pairs(1, 20), st.booleans(), st.booleans())
def test_any_linear(rows, features, biased, pack):
    torch.manual_seed(0)
    model = fx.symbolic_trace(Joined(nn.Linear(*features, biased), nn.Identity()))
    inputs = [torch.randn(*rows, width) for width in features]
    expected = copy.deepcopy(model).double()(*(tensor.double() for tensor in inputs))
    apply(model, pack=pack)
    assert_near(model(*inputs), expected)


@pytest.mark.parametrize("cpu", ["Intel(R) Xeon(R) Processor", "AMD EPYC", "AMD64 Family 25 Model 97, AuthenticAMD"])
@pytest.mark.small_layers
def test_a_linear_layer_that_our_kernel_cannot_take_goes_to_onednn_only_on_amd(cpu, monkeypatch, engine_calls):
    layer, x = nn.Linear(8, 24), torch.randn(100, 8)
    expected = layer(x)
    monkeypatch.setattr(identity, "cpu_name", lambda: cpu)
    apply(layer)
    assert_near(layer(x), expected.double())
    assert [call.engine for call in engine_calls] == [onednn] * ("AMD" in cpu)
    assert not packs.size(layer)


def convolve(x, weight, bias=None, padding=(1, 1), epilogue=None, **more):
    assert winograd.KERNEL.prepare(x.device, x.dtype) is None
    call = Call("conv2d", x, weight, bias, (1, 1), padding, (1, 1), **more)
    return winograd.run(call, epilogue or Epilogue())


@given(
    st.integers(1, 3),
    pairs(1, 9),
    pairs(3, 37),
    pairs(0, 2),
    st.sampled_from([torch.float32, torch.float16]),
    st.tuples(LAYOUTS, LAYOUTS),
    st.booleans(),
    st.sampled_from([None, "add", "sub"]),
    st.sampled_from([Activation(), Activation("relu"), Activation("leaky_relu", (0.2,)), Activation("mish")]),
)
def test_winograd(samples, panels, sides, padding, dtype, layouts, biased, join, activation):
    torch.manual_seed(0)
    x = torch.randn(samples, 16 * panels[0], *sides).to(dtype, memory_format=layouts[0])
    conv = nn.Conv2d(16 * panels[0], 16 * panels[1], 3, padding=padding, bias=biased).to(
        dtype, memory_format=layouts[1]
    )
    expected = copy.deepcopy(conv).double()(x.double())
    other = join and torch.randn(expected.shape).to(dtype)
    expected = getattr(torch, join)(expected, other) if join else expected
    if activation != Activation():
        expected = getattr(functional, activation.name)(expected, *activation.scalars)
    assert_near(convolve(x, conv.weight, conv.bias, padding, Epilogue(join, other, activation)), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("outputs", [1, 3, 8])
def test_winograd_takes_a_last_layer_of_few_outputs(outputs, dtype):
    x, conv = torch.randn(2, 64, 19, 30).to(dtype), nn.Conv2d(64, outputs, 3, padding=1).to(dtype)
    y = convolve(x, conv.weight, conv.bias)
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert_near(y, conv.double()(x.double()))


@settings(max_examples=40)
@given(st.integers(1, 3), pairs(2, 13), pairs(0, 2), LAYOUTS)
def test_winograd_reads_a_small_picture_as_the_doubled_one(samples, sides, padding, memory_format):
    x, weight = torch.randn(samples, 32, *sides).to(memory_format=memory_format), torch.randn(16, 32, 3, 3)
    expected = convolve(functional.interpolate(x, scale_factor=2.0), weight, padding=padding)
    assert torch.equal(convolve(x, weight, padding=padding, doubled=True), expected)


@settings(max_examples=40)
@given(st.lists(st.sampled_from([16, 32, 80]), min_size=2, max_size=5), pairs(3, 13), pairs(0, 2), LAYOUTS)
def test_winograd_reads_parts_as_their_concatenation(channels, sides, padding, memory_format):
    x, *beside = parts = [torch.randn(2, count, *sides).to(memory_format=memory_format) for count in channels]
    weight = torch.randn(16, sum(channels), 3, 3)
    expected = convolve(torch.cat(parts, 1), weight, padding=padding)
    assert torch.equal(convolve(x, weight, padding=padding, beside=tuple(beside)), expected)


UPSAMPLERS = {  # what the convolution's forward does, and whether that needs the doubled picture
    "as it is": (None, False),
    "a wrapper that uses the input": (lambda stock, conv, x: stock(conv, x) + x, True),
    "a weight for this call": (lambda _, conv, x: conv._conv_forward(x, 2 * conv.weight, None), True),
    "tiling": (lambda stock, conv, x: setattr(conv, "padding_mode", "circular") or stock(conv, x), True),
}


@pytest.mark.parametrize(("forward", "builds"), UPSAMPLERS.values(), ids=UPSAMPLERS)
@pytest.mark.small_layers
def test_an_upsampler_builds_the_doubled_picture_only_if_it_must(forward, builds, monkeypatch):
    stock, model = nn.Conv2d.forward, models.library("ldm", "diffusionmodules.openaimodel").Upsample(64, True)
    if forward:
        monkeypatch.setattr(nn.Conv2d, "forward", lambda conv, x: forward(stock, conv, x))
    apply(model, channels_last=True)
    with torch.profiler.profile() as profile:
        model(x := torch.randn(2, 64, 13, 10))
    assert any("upsample" in event.name for event in profile.events()) == builds
    models.assert_as_stock(model, [x])


def test_winograds_bits_depend_on_neither_threads_nor_batch():
    x, weight, threads = torch.randn(3, 80, 30, 41), torch.randn(112, 80, 3, 3), torch.get_num_threads()
    expected = convolve(x, weight)
    try:
        for count in (1, 3, 7):
            torch.set_num_threads(count)
            assert torch.equal(convolve(x, weight), expected)
            assert torch.equal(convolve(x[1:2], weight), expected[1:2])
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("poisoned", range(4))
def test_winograd_leaves_a_result_that_is_not_finite_to_torch(poisoned):
    *operands, other = tensors = [torch.randn(shape) for shape in ((1, 16, 9, 9), (32, 16, 3, 3), 32, (1, 32, 9, 9))]
    tensors[poisoned].view(-1)[-1] = -torch.inf
    assert convolve(*operands, epilogue=Epilogue("add", other, Activation("relu"))) is None


def test_a_huge_pixel_disturbs_only_its_tiles():
    x, weight = torch.randn(1, 16, 32, 32), torch.randn(16, 16, 3, 3)
    plain = convolve(x, weight)
    x[0, 3, 14, 14] = 1e6
    rows, columns = (convolve(x, weight) != plain).any(1)[0].nonzero().T
    assert max((rows - 14).abs().max(), (columns - 14).abs().max()) <= 4


def test_winograd_at_the_real_vaes_magnitudes():
    x, conv = (8000 + 800 * torch.randn(1, 128, 12, 12)).half(), nn.Conv2d(128, 16, 3, padding=1).half()
    expected = copy.deepcopy(conv).double()(x.double())
    assert (convolve(x, conv.weight, conv.bias) - expected).abs().max() < 1e-3 * expected.abs().max()


class Products(TorchDispatchMode):
    """Records the dtype of each product that reaches torch's kernels."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        if name.endswith(("mm", "convolution", "pointwise")) or "attention" in name:
            self.dtypes.add(args[0].dtype)
        return operation(*args, **kwargs or {})


@pytest.mark.skipif(torch.__version__ < "2.2", reason="this torch lacks the other half operations")
@pytest.mark.usefixtures("engine_calls")
@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("name", [*models.MODELS, "multi-head"])
def test_half_models_multiply_in_float32(name, pack, monkeypatch):
    monkeypatch.setattr(models.library("ldm", "attention"), "_ATTN_PRECISION", "fp16")  # or it needs autocast
    if name == "multi-head":
        model, inputs = nn.TransformerEncoderLayer(8, 2, 16).eval(), (torch.randn(5, 2, 8),)
    else:
        model, inputs = models.MODELS[name]()
    expected = model(*inputs)
    if hasattr(model, "time_embed"):
        model.dtype = torch.float16
        model.time_embed.register_forward_pre_hook(lambda _, embedding: embedding[0].half())
    apply(model.half(), pack=pack)
    with Products() as products:
        y = model(*(x.half() for x in inputs))
    assert products.dtypes == {torch.float32}
    assert {y.dtype, *(parameter.dtype for parameter in model.parameters())} == {torch.float16}
    assert (y - expected).norm() < 0.01 * expected.norm()
