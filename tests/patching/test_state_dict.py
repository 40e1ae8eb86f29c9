import pytest
import torch
from safetensors.torch import load, save
from torch import nn

from lib_patch import CLGroupNorm, apply
from support import models
from support.models import each_model

pytestmark = pytest.mark.usefixtures("no_grad")


@each_model
def test_saves_as_stock(build):
    (model, inputs), (stock, _) = build(), build()
    expected, stock_file = model(*inputs), save(model.state_dict())
    apply(model)
    file = save(model.state_dict())
    assert file == stock_file
    stock.load_state_dict(load(file), strict=True)
    assert torch.equal(stock(*inputs), expected)


def test_loads_4d_norm_parameters_and_leaves_the_dict_alone():
    (model, inputs), (source, _) = models.unet(), models.unet()
    norms = tuple(f"{name}." for name, layer in source.named_modules() if isinstance(layer, nn.GroupNorm))
    weights = {k: v.reshape(1, -1, 1, 1) if k.startswith(norms) else v for k, v in source.state_dict().items()}
    given = dict(weights)
    apply(model)
    model.load_state_dict(given)
    assert all(given[key] is value for key, value in weights.items())
    models.assert_same(model(*inputs), source(*inputs))


def test_other_shapes_are_still_refused():
    layer = CLGroupNorm(2, 4)
    layer.load_state_dict({"weight": torch.full((1, 4, 1, 1), 3.0), "bias": torch.zeros(4)})
    assert layer.weight.tolist() == [3] * 4
    for shape in [(1, 2, 2, 1), (1, 8, 1, 1)]:
        with pytest.raises(RuntimeError, match="size mismatch"):
            layer.load_state_dict({"weight": torch.ones(shape), "bias": torch.zeros(4)})


def test_keep_vars_gives_the_parameters():
    conv = nn.Conv2d(4, 4, 3)
    apply(conv, channels_last=True)
    assert conv.state_dict(keep_vars=True)["weight"] is conv.weight


@pytest.mark.parametrize("channels_last", [None, True, False])
@pytest.mark.parametrize("taken", ["before", "after"])
def test_writes_reach_every_weight(channels_last, taken):
    (model, inputs), (stock, _) = models.unet(), models.unet()
    stock.load_state_dict(model.state_dict())
    entries = model.state_dict() if taken == "before" else None
    apply(model, channels_last=channels_last)
    model(*inputs)
    entries = entries or model.state_dict()
    model(*inputs)
    for value in (*entries.values(), *stock.state_dict().values()):
        value.lerp_(torch.ones_like(value), 0.01)
    assert [value.data_ptr() for value in entries.values()] == [weight.data_ptr() for weight in model.parameters()]
    models.assert_same(model(*inputs), stock(*inputs))
