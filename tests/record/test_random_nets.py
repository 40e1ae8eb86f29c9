"""Random convolutional nets, recorded and run on each rung, against the same code run by torch alone."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from lib_patch import record
from lib_patch.record.nodes import pieces
from lib_patch.record.plan import execution, memory
from support import emulator

pytestmark = [pytest.mark.small_layers, pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("ignore")]


class Net:
    """Draws the same program at each call. `seen` gets what code that is not recorded saw of the tensors."""

    def __init__(self, seed, length):
        self.seed, self.length = seed, length

    def __call__(self, x):
        self.random, self.seen, self.kept = random.Random(self.seed), [], []
        self.pool = [x]
        torch.manual_seed(self.seed)
        x = self.convolution(x)
        for _ in range(self.length):
            self.pool = [*self.pool[-3:], x]
            x = getattr(self, self.random.choice(self.STEPS))(x)
            self.seen.append((tuple(x.shape), x.dtype, min(x.shape[1], x.shape[2] * x.shape[3]) == 1 or x.stride()[1:]))
        self.pool = None
        return x

    def numbers(self, like, *shape):
        return torch.randn(shape).to(like.device, like.dtype)

    def convolution(self, x, outputs=None, keeps_size=False):
        pick = self.random.choice
        groups = 1 if x.shape[1] % 2 or outputs else pick([1, 1, 2])
        outputs, taps = outputs or pick([4, 8, 8, 16]), pick([(3, 3), (3, 3), (1, 1), (5, 3), (1, 3)])
        dilation, stride = pick([1, 1, 1, 2]), 1 if keeps_size else pick([1, 1, 1, 2, (3, 1)])
        padding = [dilation * (n // 2) + (0 if keeps_size else pick([0, 0, 0, 1, 2])) for n in taps]
        if not keeps_size and min(x.shape[2:]) > 8 and pick([0, 1]):
            padding, taps = [0, 0], pick([taps, (2, 2), (4, 1)])
        mode = pick(["zeros", "zeros", "circular", "reflect", "replicate"])
        if mode != "zeros" and max(padding) < min(x.shape[2:]):
            x, padding = functional.pad(x, (padding[1],) * 2 + (padding[0],) * 2, mode), 0
        weight = self.numbers(x, outputs, x.shape[1] // groups, *taps)
        bias = self.numbers(x, outputs) if pick([0, 1, 1]) else None
        return functional.conv2d(x, weight / weight[0].numel() ** 0.5, bias, stride, padding, dilation, groups)

    def norm(self, x):
        if x.shape[2:].numel() < 4:
            return x
        affine = self.numbers(x, 2, x.shape[1]) if self.random.random() < 0.8 else (None, None)
        return functional.group_norm(x, self.random.choice([1, 2]), *affine, 0.01)

    def block(self, x):
        h = self.convolution(functional.silu(self.norm(x)), 8, True)
        h = self.norm(h)
        h = self.convolution(h * torch.sigmoid(h), outputs := self.random.choice([8, x.shape[1]]), True)
        return (x if outputs == x.shape[1] else self.convolution(x, outputs, True)) + h

    def curve(self, x):
        return self.random.choice(
            [torch.tanh, functional.silu, functional.relu, functional.gelu, functional.mish, torch.neg]
        )(x)

    def arithmetic(self, x):
        return self.random.choice(
            [
                lambda: x * 0.7 + 0.1,
                lambda: x / 2 - self.numbers(x, x.shape[1], 1, 1),
                lambda: self.numbers(x, *x.shape).sigmoid() * x,
                lambda: x + self.numbers(x, 1, 1, x.shape[2], 1),
                lambda: x.double().to(x.dtype).contiguous().clone(),
                lambda: functional.dropout(x, 0.3, self.random.random() < 0.5),
            ]
        )()

    def branch(self, x):
        others = [y for y in self.pool if y.shape[2:] == x.shape[2:]]
        other = self.random.choice(others)
        if other.shape == x.shape and self.random.random() < 0.6:
            return self.random.choice([x + other, other - x, x * other.tanh()])
        return torch.cat([x, other], 1) if not other.shape[1] % 2 and x.shape[1] <= 32 else x

    def enlarge(self, x):
        if max(x.shape[2:]) > 24:
            return x
        x = functional.interpolate(x, scale_factor=self.random.choice([2, 2.0, (4, 1), 1.5]))
        if self.random.random() < 0.5 and min(x.shape[2:]) > 1:
            x, padding = self.random.choice([(x, 1), (functional.pad(x, (1,) * 4, "circular"), 0)])
            return functional.conv2d(x, self.numbers(x, 8, x.shape[1], 3, 3) / 9, self.numbers(x, 8), padding=padding)
        return x

    def attention(self, x):
        """On tokens, as the VAEs have it."""
        samples, channels, height, width = x.shape
        tokens = x.reshape(samples, channels, -1)
        tokens = (self.norm(tokens) if self.random.random() < 0.5 else tokens).mT
        q, k, v = functional.linear(tokens, self.numbers(x, 3 * channels, channels) / channels).chunk(3, 2)
        if self.random.random() < 0.5:
            heads = (t.reshape(samples, -1, 2, channels // 2).transpose(1, 2) for t in (q, k, v))
            y = functional.scaled_dot_product_attention(*heads).transpose(1, 2).reshape(samples, -1, channels)
        else:
            y = (q @ k.mT * 0.5).softmax(-1) @ v
        return x + y.mT.reshape(x.shape) if self.random.random() < 0.8 else y.mT.reshape(samples, -1, width, height)

    def blocks(self, x):
        """Depth-to-space and its inverse, in several spellings."""
        pick, (samples, channels, height, width) = self.random.choice, x.shape
        if not (height % 2 or width % 2) and channels <= 16 and pick([0, 1]):
            y = x.reshape(samples, channels, height // 2, 2, width // 2, 2)
            y = y.permute(pick([(0, 3, 5, 1, 2, 4), (0, 1, 5, 3, 2, 4)])).reshape(
                samples, -1, 2, height // 2, width // 2
            )
            return pick([y.mean(2), y.flatten(1, 2), functional.pixel_unshuffle(x, 2)])
        if max(height, width) > 24:
            return x
        y = pick([x.repeat_interleave(4, 1), x.repeat(1, 4, 1, 1), x.tile(4, 1, 1)])
        apart = y.view(samples, 2, 2, channels, height, width).permute(0, 3, 4, 1, 5, 2)
        return pick([apart.reshape(samples, channels, 2 * height, 2 * width), functional.pixel_shuffle(y, 2)])

    def means(self, x):
        def layer_norm():
            centred = x - x.mean(1, keepdim=True)
            return (x - x.mean(1, keepdim=True)) / torch.sqrt(centred.pow(2).mean(1, keepdim=True) + 0.1)

        last = x.movedim(1, -1)
        return self.random.choice(
            [
                layer_norm,
                lambda: x / torch.sqrt(torch.mean(x**2, dim=1, keepdim=True) + 0.1) * self.numbers(x, x.shape[1], 1, 1),
                lambda: (last * torch.rsqrt(last.square().mean(-1, keepdim=True) + 0.1)).movedim(-1, 1),
                lambda: functional.layer_norm(last, x.shape[1:2], *self.numbers(x, 2, x.shape[1]), 0.1).movedim(-1, 1),
                lambda: x * functional.adaptive_avg_pool2d(x, 1).sigmoid(),
                lambda: x - x.mean((2, 3), keepdim=True) + 0.1 * x.sum(1)[:, None],
                lambda: (x.unsqueeze(-1) * 2).squeeze(-1),
            ]
        )()

    def transposed(self, x):
        if max(x.shape[2:]) > 20:
            return x
        taps, stride, padding, extra = self.random.choice(
            [(2, 2, 0, 0), (3, 2, 1, 1), (4, 2, 1, 0), (5, 3, 2, 0), (3, 1, 0, 0)]
        )
        weight = self.numbers(x, x.shape[1], 4, taps, taps) / (x.shape[1] * taps) ** 0.5
        return functional.conv_transpose2d(x, weight, self.numbers(x, 4), stride, padding, extra)

    def pad(self, x):
        if min(x.shape[2:]) > 4 and self.random.random() < 0.3:
            return functional.pad(x, [-self.random.randrange(2) for _ in range(4)])
        return functional.pad(x, [self.random.randrange(4) for _ in range(4)])

    def view(self, x):
        return self.random.choice(
            [
                lambda: x.transpose(2, 3),
                lambda: x.chunk(2, 1)[1] if not x.shape[1] % 4 else x,
                lambda: x[:, :, x.shape[2] // 3 :],
                lambda: x.flatten(2).mT.contiguous().mT.unflatten(2, x.shape[2:]),
                lambda: x.transpose(0, 1).reshape(x.shape),
            ]
        )()

    def in_place(self, x):
        self.random.choice(
            [
                lambda: x.mul_(0.8),
                lambda: x.add_(self.convolution(x, x.shape[1], True)),
                lambda: functional.leaky_relu(x, 0.2, inplace=True),
                lambda: x[:, :2].add_(1),
                lambda: x.__setitem__((slice(None), slice(1, 3)), x[:, 1:3].tanh()),
                lambda: x[-1:].copy_(x[:1] * 0.5),
                lambda: x.data.clamp_(-1, 1),
                lambda: x.__setitem__((..., 0), 0.5),
                lambda: self.random.choice(self.pool[1:] or [x]).detach().sub_(0.25),
            ]
        )()
        return x

    def hook(self, x):
        return self.random.choice(
            [
                lambda: [self.seen.append(x.mean().item()), x][1],
                lambda: [self.kept.append(x), x][1],
                lambda: [self.kept.append(x.cpu().numpy()), x][1],
                lambda: x + 0.1 * torch.randn_like(x),
                lambda: x.roll(1, 2),
                lambda: x / x.abs().max().clamp(min=0.1),
            ]
        )()

    STEPS = ("convolution", "block", "block", "norm", "curve", "arithmetic", "branch", "branch", "enlarge", "pad")
    STEPS += ("view", "in_place", "hook", "attention", "blocks", "means", "transposed")


NETS = {
    "seed": st.integers(0, 2**20),
    "length": st.integers(1, 12),
    "shape": st.tuples(st.integers(1, 3), st.just(3), st.integers(1, 33), st.integers(3, 12)),
    "rows": st.sampled_from([1, 2, 3, 4, 8, 32]),
    "is_channels_last": st.booleans(),
}


def check(
    seed, length, shape, rows, is_channels_last, device="cpu", dtype=torch.float64, tolerance=1e-9, backend="auto"
):
    def close(a, b):
        torch.testing.assert_close(a, b, rtol=tolerance, atol=tolerance * max(1, float(abs(expected).max())))

    stock, ours = Net(seed, length), Net(seed, length)
    torch.manual_seed(seed)
    x = torch.randn(shape, dtype=dtype).to(device)
    expected = stock(x.clone())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "WIDTHS", (8, 4))
        patch.setattr(memory, "LEAD", 0), patch.setattr(execution, "LEAD", 0)
        for rung in (
            record.Rung(by_samples=seed % 2),
            record.Rung(rows=rows, by_samples=True),
            record.Rung(rows=rows, by_samples=True, parks=True),
        ):
            options, outcome = (
                record.Options(backend=backend, channels_last=is_channels_last, rung=rung),
                record.Outcome(),
            )
            y = record.run(lambda: ours(x.clone()), options, outcome)
            assert bool(outcome.strips) == bool(rung.rows)
            assert {type(y), *map(type, ours.kept)} <= {torch.Tensor, *map(type, stock.kept)}
            close([y, *ours.kept], [expected, *stock.kept])
            for mine, theirs in zip(ours.seen, stock.seen, strict=True):
                close(mine, theirs) if type(mine) is float else assert_same_form(mine, theirs)


def assert_same_form(mine, theirs):
    """The stride of an axis of one element means nothing."""
    assert mine[:2] == theirs[:2]
    if mine[2] is not True:
        assert [a for a, n in zip(mine[2], mine[0][1:], strict=True) if n > 1] == [
            a for a, n in zip(theirs[2], mine[0][1:], strict=True) if n > 1
        ]


@given(**NETS, kernels=st.sampled_from(["auto", "naive"]))
def test_in_float64(seed, length, shape, rows, is_channels_last, kernels):
    check(seed, length, shape, rows, is_channels_last, backend=kernels)


@settings(max_examples=100)
@given(**NETS, kernels=st.sampled_from(["auto", "auto", "naive"]))
def test_on_the_cpus_kernels(seed, length, shape, rows, is_channels_last, kernels):
    check(seed, length, shape, rows, is_channels_last, dtype=torch.float32, tolerance=2e-4, backend=kernels)


@settings(max_examples=40)
@given(**NETS)
def test_on_the_emulated_card(seed, length, shape, rows, is_channels_last):
    with emulator.card():
        check(seed, length, shape, rows, is_channels_last, dtype=torch.float32, tolerance=2e-4)


@pytest.mark.gpu
@settings(max_examples=200)
@given(**NETS)
def test_on_a_card(seed, length, shape, rows, is_channels_last):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        check(seed, length, shape, rows, is_channels_last, "cuda", torch.float32, 2e-4)


@pytest.mark.skipif(torch.__version__ < "2.3", reason="this torch lacks half operations on the CPU")
@settings(max_examples=100)
@given(**NETS)
def test_the_scale_changes_nothing_in_fp16(seed, length, shape, rows, is_channels_last):
    check(seed, min(length, 7), shape, rows, is_channels_last, dtype=torch.float16, tolerance=3e-2)


def test_a_net_deeper_than_pythons_stack():
    def deep():
        y = x
        for _ in range(1500):
            y = functional.conv2d(y, weight) + 0.001
        return y

    x, weight = torch.randn(1, 1, 4, 3), torch.ones(1, 1, 1, 1)
    torch.testing.assert_close(record.run(deep, record.Options(low_memory=True)), deep())
