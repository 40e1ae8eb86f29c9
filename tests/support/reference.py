"""Group norm in float64, written apart from the product, and how near to it a result must be."""

import torch

from lib_patch import ops

DTYPES = [torch.float16, torch.bfloat16, torch.float32]


def reference(x, groups, weight=None, bias=None, eps=1e-5, *, add=None, act=None):
    trailing = (1,) * (x.dim() - 2)
    h = x.double() if add is None else x.double() + add.double().reshape(*add.shape, *trailing)
    rows = h.reshape(x.shape[0], groups, -1)
    rows = rows - rows.mean(2, keepdim=True)
    h = (rows / ((rows * rows).mean(2, keepdim=True) + eps).sqrt()).reshape(x.shape)
    if weight is not None:
        h = h * weight.double().reshape(-1, *trailing)
    if bias is not None:
        h = h + bias.double().reshape(-1, *trailing)
    return h * h.sigmoid() if act else h


def assert_near(actual, expected, slack=2e-5):
    """Within one rounding to the result's dtype, plus `slack` for the float32 arithmetic before it."""
    rounding = torch.finfo(actual.dtype).eps / 2
    torch.testing.assert_close(actual.double(), expected.double(), rtol=rounding + slack, atol=slack)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def is_channels_last(x):
    return x.movedim(1, -1).is_contiguous()


def check_huge_tensor(norm, layout):
    """Over 2^31 elements. Repeating a tile keeps its statistics."""
    tile = layout(torch.randn(1, 128, 4, 4104).half())
    memory_format = torch.contiguous_format if tile.is_contiguous() else torch.channels_last
    x = torch.empty((1, 128, 4096, 4104), dtype=torch.float16, memory_format=memory_format)
    x.unflatten(2, (1024, 4)).copy_(tile[:, :, None])
    assert_near(norm(x, 32, act="silu")[:, :, -4:], reference(tile, 32, act="silu"))


LAYOUTS = [torch.Tensor.contiguous, channels_last]


X = channels_last(torch.linspace(-3, 9, 2 * 40 * 35).sin().reshape(2, 40, 5, 7))


def check_norm(**options):
    assert_near(ops.group_norm(X, 4, act="silu", **options), reference(X, 4, act="silu"))
