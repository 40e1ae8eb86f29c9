"""Activations stay channels-last inside a model, and nobody outside it can tell."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lib_patch import apply, remove
from support import models
from support.models import assert_same, each_model
from support.reference import is_channels_last

pytestmark = [pytest.mark.small_layers, pytest.mark.usefixtures("no_grad")]


class LayoutChanges(TorchDispatchMode):
    """Records operations that read a feature map in one layout and write one in the other, or mix the two."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        name = operation.overloadpacket.__name__
        if name in ("clone", "copy_", "_to_copy", "cat", "add", "convolution", "upsample_nearest2d", "constant_pad_nd"):
            inputs = args[0] if name == "cat" else args[:1] if name == "convolution" else args
            maps = [t for t in (*inputs, result) if isinstance(t, torch.Tensor) and is_feature_map(t)]
            if len({t.stride(1) == 1 for t in maps}) > 1:
                self.found.append(name)
        return result


def is_feature_map(tensor):
    return tensor.dim() == 4 and tensor.shape[1] >= 32 and 1 < tensor.shape[2] < 32 and tensor.shape[3] > 1


def set_tiling(model):
    for layer in model.modules():
        if type(layer) is nn.Conv2d:  # as A1111 does
            layer.padding_mode = "circular"


@each_model
@pytest.mark.parametrize("tiling", [False, True])
def test_no_layout_copies(build, tiling, kernel_calls):
    model, inputs = build()
    apply(model)
    if tiling:
        set_tiling(model)
    with LayoutChanges() as changes:
        y = model(*inputs)
    assert all(is_channels_last(call.x) for call in kernel_calls)
    assert changes.found == []
    assert y.is_contiguous()
    remove(model)
    assert_same(y, model(*inputs))


def test_the_count_sees_what_stock_does():
    model, inputs = models.unet()
    model.to(memory_format=torch.channels_last)
    with LayoutChanges() as changes:
        model(*inputs)
    assert "clone" in changes.found


@pytest.mark.parametrize("options", [{"padding": (1, 2), "stride": 2}, {"padding": "same", "dilation": 2, "groups": 2}])
@pytest.mark.parametrize("mode", ["circular", "reflect"])
def test_padding(options, mode):
    conv, x = nn.Conv2d(4, 6, (3, 2), padding_mode=mode, **options), torch.randn(2, 4, 7, 9)
    expected = conv(x)
    apply(conv, channels_last=True)
    assert_same(conv(x), expected)


def test_conv_forward_replaced_on_the_class_runs(monkeypatch):
    conv, x = nn.Conv2d(4, 4, 3, padding=1, padding_mode="circular"), torch.randn(1, 4, 5, 5)
    apply(conv, channels_last=True)
    monkeypatch.setattr(nn.Conv2d, "_conv_forward", lambda self, x, weight, bias: x)
    assert torch.equal(conv(x), x)


@pytest.mark.parametrize("first", ["theirs", "ours"])
def test_an_extensions_conv_forward_is_kept(first):
    def theirs(x, weight, bias):
        return x

    conv = nn.Conv2d(4, 4, 3)
    if first == "ours":
        apply(conv, channels_last=True)
    conv._conv_forward = theirs
    apply(conv, channels_last=True)
    assert conv._conv_forward is theirs
    remove(conv)
    assert conv._conv_forward is theirs
