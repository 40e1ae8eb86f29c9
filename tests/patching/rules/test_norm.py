"""CLGroupNorm gives stock's result alone, and under the wrappers that hosts and extensions put on its forward."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from lib_patch import CLGroupNorm, apply, remove
from support import models
from support.reference import assert_near, channels_last, reference

pytestmark = [pytest.mark.small_layers, pytest.mark.usefixtures("no_grad")]


@pytest.mark.parametrize("affine", [True, False])
def test_is_a_drop_in(affine, kernel_calls):
    layer = CLGroupNorm(32, 320, 1e-3, affine, dtype=torch.float16)
    layer.load_state_dict(nn.GroupNorm(32, 320, affine=affine).state_dict())
    x = channels_last(torch.randn(2, 320, 3, 5).half())
    y = layer(x)
    assert (y.dtype, y.stride(), len(kernel_calls)) == (x.dtype, x.stride(), 1)
    assert_near(y, reference(x, 32, eps=1e-3))


def test_size_check():
    assert CLGroupNorm(32, 256)(torch.randn(1, 256, 1, 1)).isfinite().all()
    with pytest.raises(ValueError, match="batch x channels per group x pixels must exceed 1"):
        CLGroupNorm(32, 32)(torch.randn(1, 32, 1, 1))


@pytest.mark.parametrize(("name", "arguments"), [("num_groups", (3, 4)), ("num_channels", (1, 0)), ("eps", (1, 1, -1))])
def test_bad_arguments_are_named(name, arguments):
    with pytest.raises(ValueError, match=f"^{name}"):
        CLGroupNorm(*arguments)


@pytest.mark.parametrize("functional_lora", [False, True])
def test_norm_lora(monkeypatch, functional_lora):
    layer, x, lora, stock = (
        nn.GroupNorm(1, 1),
        torch.tensor([[[0.0, 2.0]]]),
        torch.tensor([1.0, 0.5]),
        nn.GroupNorm.forward,
    )

    def forward(self, x):
        """Like A1111's wrapper, this merges the weights only now, or adds a second norm's result."""
        if functional_lora:
            return stock(self, x) + functional.group_norm(x, 1, lora[:1], lora[1:])
        self.weight.copy_(1 + lora[:1])
        self.bias.copy_(lora[1:])
        return stock(self, x)

    apply(layer)
    monkeypatch.setattr(nn.GroupNorm, "forward", forward)
    assert layer(x).flatten().tolist() == pytest.approx([-1.5, 2.5], abs=1e-4)
    lora.zero_()
    assert layer(x).flatten().tolist() == pytest.approx([-1, 1], abs=1e-4)


@pytest.mark.parametrize("name", ["ldm", "sgm"])
def test_groupnorm32_keeps_its_type_and_loses_its_upcast(name, kernel_calls):
    cls = models.library(name, "diffusionmodules.util").GroupNorm32
    layer, x = cls(2, 8).half(), torch.randn(2, 8, 3, 3).half()
    apply(layer)
    assert_near(layer(x), reference(x, 2))
    assert isinstance(layer, cls)
    assert kernel_calls[0].x is x


def test_wrapper_on_functional_group_norm_runs(monkeypatch, kernel_calls):
    stock, x = functional.group_norm, torch.randn(2, 8, 3)
    monkeypatch.setattr(functional, "group_norm", lambda *arguments: 2 * stock(*arguments))
    assert_near(CLGroupNorm(2, 8)(x), 2 * reference(x, 2))
    assert kernel_calls


def test_an_unknown_forward_gets_the_kernel_through_its_casts(monkeypatch, kernel_calls):
    x, stock = torch.randn(2, 8, 3).half(), nn.GroupNorm.forward
    monkeypatch.setattr(nn.GroupNorm, "forward", lambda self, h: stock(self, h.float()).type(h.dtype))
    y = CLGroupNorm(2, 8)(x)
    assert (type(y), [call.x.dtype for call in kernel_calls]) == (torch.Tensor, [torch.float32])
    assert_near(y, reference(x, 2))


def test_bad_input_is_named_by_our_class_and_left_to_torch_by_a_swapped_one():
    with pytest.raises(ValueError, match="weight must have the shape"):
        CLGroupNorm(2, 8)(torch.randn(2, 4, 3))
    apply(swapped := nn.GroupNorm(2, 8))
    with pytest.raises(RuntimeError, match="Expected weight to be a vector"):
        swapped(torch.randn(2, 4, 3))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "convert",
    [torch.fx.symbolic_trace, lambda model: torch.compile(model, backend="eager", fullgraph=True)],
    ids=["fx", "compile"],
)
def test_graph_tools_take_a_patched_model(convert):
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.GroupNorm(2, 8)), torch.randn(2, 3, 6, 6)
    expected = model(x)
    apply(model)
    models.assert_same(convert(model)(x), expected)
    remove(model)
    models.assert_same(convert(model)(x), expected)
