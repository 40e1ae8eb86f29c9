"""Random programs on videos give stock's values, whole and in strips."""

import contextlib
import functools
import random

import pytest
import torch
from torch.nn import functional

from lib_patch import record
from lib_patch.record.nodes import convolution
from support import models

pytestmark = pytest.mark.usefixtures("no_grad")


def convolved(x, pick):
    taps, stride, spread = pick([1, 2, 3]), pick([1, 1, 2]), pick([1, 1, 2])
    weight = torch.randn(4, x.shape[1], taps, 3, 3) / 8
    x = functional.pad(x, (*pick([(0, 0, 0, 0), (1, 1, 2, 2), (0, 1, 1, 0)]), spread * (taps - 1), pick([0, 1])))
    return functional.conv3d(x, weight, torch.randn(4), (stride, 1, 1), (pick([0, 1]), 1, 1), (spread, 1, 1))


def as_a_batch(x, pick):
    samples, channels, _, *sides = x.shape
    y = functional.conv2d(
        x.transpose(1, 2).reshape(-1, channels, *sides), torch.randn(4, channels, 3, 3) / 4, None, 1, 1
    )
    y = pick([torch.tanh, functional.normalize, lambda y: functional.pad(y, (0, 1, 0, 1)), lambda y: y.softmax(-1)])(y)
    return y.reshape(samples, -1, *y.shape[1:]).transpose(1, 2)


def in_blocks(x, pick):
    """Frames and pixels go into channels, and come back."""
    samples, channels, frames, height, width = x.shape
    if frames % 2 == height % 2 == 0:
        y = x.reshape(samples, channels, frames // 2, 2, height // 2, 2, width).permute(0, 1, 3, 5, 2, 4, 6)
        return y.reshape(samples, channels, 4, frames // 2, height // 2, width).mean(2)
    if frames * height > 60:
        return x
    y = x.repeat_interleave(4, 1).view(samples, 2, 2, channels, frames, height, width).permute(0, 3, 4, 1, 5, 2, 6)
    return y.reshape(samples, channels, 2 * frames, 2 * height, width)[:, :, pick([0, 1]) :]


def attended(x, pick):
    """Over all the frames at once."""
    tokens = functional.group_norm(x.flatten(2), 2).mT if pick([0, 1]) else x.permute(0, 2, 3, 4, 1).flatten(1, 3)
    q, k, v = functional.linear(tokens, torch.randn(12, 4) / 2)[:, None].chunk(3, 3)
    return x + functional.scaled_dot_product_attention(q, k, v).mT.reshape(x.shape)


def written(x, pick):
    y = x.tanh()
    first, rest = y.split([1, y.shape[2] - 1], 2)
    first.add_(x[:, :, -1:])
    rest.copy_(x[:, :, :-1])
    return y


def padded(x, pick):
    mode = pick(["replicate", "reflect", "circular"])
    return functional.pad(x, (1, 0, 1, 1, min(2, x.shape[2] - 1), 0), mode) if min(x.shape[3:]) > 1 else x


STEPS = [
    in_blocks,
    attended,
    written,
    padded,
    lambda x, pick: functional.silu(functional.group_norm(x, 2, torch.randn(4), torch.randn(4), 0.1)),
    lambda x, pick: functional.interpolate(x[:, :, :3], scale_factor=pick([(2, 1, 1), (1, 2, 2)])),
    lambda x, pick: torch.cat([x[:, :, :1].repeat(1, 1, pick([0, 2]), 1, 1), x], 2),
    convolved,
    convolved,
    as_a_batch,
    lambda x, pick: torch.cat([pick([x[:, :, -2:], torch.zeros_like(x), torch.randn(x.shape)]), x], 2),
    lambda x, pick: torch.stack(x.chunk(2, 1), pick([2, 3])).flatten(2, 3).repeat(1, 2, 1, 1, 1),
    lambda x, pick: torch.cat([torch.stack(x.chunk(2, 1), 3).flatten(2, 3)] * 2, -4),
    lambda x, pick: x * torch.randn(pick([(), (4, 1, 1, 1), x.shape, x.shape[2:], x.shape[-1:]])),
    lambda x, pick: x + pick([x.tanh(), x[:, :, :1], x[:1], 2]),
    lambda x, pick: functional.silu(functional.normalize(x.double()).float(), inplace=True),
    lambda x, pick: x.transpose(*pick([(3, 4), (2, 3)])),
    lambda x, pick: pick([x[:, :, ::2], x[:, :, -1, None], x[:, :, None, :, 0], x[..., -5:, :]]),
]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", range(80))
def test_a_random_program(seed, device):
    def forward():
        torch.manual_seed(seed)
        pick = random.Random(seed).choice
        x = convolved(torch.randn(pick([1, 2]), 3, pick([1, 5]), 5, 5), pick)
        for _ in range(5):
            x = pick(STEPS)(x, pick)
        return x

    with (
        torch.device(device) if device == "cuda" else contextlib.nullcontext(),
        torch.backends.cudnn.flags(True, allow_tf32=False),
    ):
        expected = forward()
        for rung in (record.Rung(whole_video=True), record.Rung(), record.Rung(rows=2, by_samples=True)):
            y = record.run(forward, record.Options(rung=rung, channels_last=seed % 2))
            torch.testing.assert_close(y, expected, rtol=1e-4, atol=2e-5 * max(1, float(expected.abs().max())))
            assert [a for a, n in zip(y.stride(), y.shape, strict=True) if n > 1] == [
                a for a, n in zip(expected.stride(), y.shape, strict=True) if n > 1
            ]


def test_taps_that_meet_only_zeros_are_left_out(monkeypatch):
    def forward():
        x = functional.conv3d(frames, first)
        return functional.conv3d(
            torch.cat([torch.zeros(1, 4, 1, 5, 5), functional.pad(x, (0,) * 4 + (1, 0))], 2), second
        )

    frames, first, second = torch.randn(1, 3, 4, 5, 5), torch.randn(4, 3, 1, 1, 1), torch.randn(2, 4, 3, 3, 3)
    expected, read, own = forward(), [], convolution.Conv.compute
    monkeypatch.setattr(
        convolution.Conv, "compute", lambda conv, *a: read.append(conv.weight.shape[1]) or own(conv, *a)
    )
    models.assert_same(record.run(forward, record.Options()), expected)
    assert read == [3, 4, 3, 8, 3, 12, 3, 12]  # frame by frame


def test_copies_into_the_output_wait_unless_the_model_reads_it():
    def forward(output, reads):
        for frame in range(3):
            output[:, :, frame : frame + 1].copy_(functional.conv3d(x[:, :, frame : frame + 1], weight))
        return output * 1 if reads else output

    x, weight = torch.randn(1, 2, 3, 4, 4), torch.randn(2, 2, 1, 1, 1)
    for reads in (False, True):
        output, outcome = torch.zeros(x.shape, dtype=torch.float64), record.Outcome()
        y = record.run(functools.partial(forward, output, reads), record.Options(output=output), outcome)
        models.assert_same(y.float(), functional.conv3d(x, weight))
        assert outcome.breaks == reads


def test_a_longer_video_takes_no_more_memory():
    """It has a norm and an attention over all its frames."""

    def forward():
        torch.manual_seed(0)
        x = attended(convolved(z, lambda choices: choices[0]), lambda _: 1)
        return functional.conv3d(functional.group_norm(x, 2), torch.randn(1, 4, 3, 1, 1), padding=(1, 0, 0))

    peaks = []
    for frames in (10, 30):
        z, outcome = torch.randn(1, 3, frames, 6, 6), record.Outcome()
        y = record.run(forward, record.Options(rung=record.Rung(parks=True)), outcome)
        models.assert_same(y, forward())
        peaks.append(outcome.bytes - y.nbytes)
    assert peaks[1] <= peaks[0]
