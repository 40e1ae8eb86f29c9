"""Random programs on videos give stock's values, whole and in strips."""

import random

import pytest
import torch
from torch.nn import functional

from lib_patch import record
from lib_patch.record import products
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


STEPS = [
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


@pytest.mark.parametrize("seed", range(60))
def test_a_random_program(seed):
    def forward():
        torch.manual_seed(seed)
        pick = random.Random(seed).choice
        x = convolved(torch.randn(pick([1, 2]), 3, pick([1, 5]), 5, 5), pick)
        for _ in range(5):
            x = pick(STEPS)(x, pick)
        return x

    for rung in (record.Rung(), record.Rung(2, True)):
        models.assert_same(record.run(forward, record.Options(rung=rung), record.Outcome()), forward())


def test_taps_that_meet_only_zeros_are_left_out(monkeypatch):
    def forward():
        x = functional.conv3d(frames, first)
        return functional.conv3d(
            torch.cat([torch.zeros(1, 4, 1, 5, 5), functional.pad(x, (0,) * 4 + (1, 0))], 2), second
        )

    frames, first, second = torch.randn(1, 3, 4, 5, 5), torch.randn(4, 3, 1, 1, 1), torch.randn(2, 4, 3, 3, 3)
    expected, read, own = forward(), [], products.Conv.compute
    monkeypatch.setattr(products.Conv, "compute", lambda conv, *a: read.append(conv.weight.shape[1]) or own(conv, *a))
    models.assert_same(record.run(forward, record.Options(), record.Outcome()), expected)
    assert read == [3, 4, 3, 8, 3, 12, 3, 12]  # frame by frame
