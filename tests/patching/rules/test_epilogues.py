"""A layer takes in the add and activation after it where that changes nothing, and nowhere else."""

import copy
import inspect
import random

import pytest
import torch
from torch import fx, nn
from torch.nn import functional

from lib_patch import apply, remove
from lib_patch.cli.bench import libraries
from lib_patch.patching.rules import epilogues
from support import models
from support.models import EDITS, assert_as_stock, assert_same

pytestmark = [pytest.mark.small_layers, pytest.mark.usefixtures("no_grad")]
LAYERS = {
    "conv": lambda: nn.Conv2d(8, 8, 3, padding=1),
    "transposed": lambda: nn.ConvTranspose2d(8, 8, 3, padding=1),
    "linear": lambda: nn.Linear(8, 8),
}


def picture(kind="conv"):
    x = 8 * torch.randn(2, 8, 5, 8)
    return x if kind == "linear" else x.contiguous(memory_format=torch.channels_last)


def module(forward, kind="conv"):
    model = type("Model", (nn.Module,), {"forward": forward})()
    model.a, model.b, model.act, model.skip, model.scale = LAYERS[kind](), LAYERS[kind](), nn.ReLU(True), None, 0.5
    model.gain, model.seen = nn.Parameter(torch.tensor(2.0)), []
    return model


def assert_matches(model, *inputs):
    """Both the output and any change to the inputs are compared."""
    remove(twin := copy.deepcopy(model))
    results = []
    for each in (model, twin):
        random.seed(1), torch.manual_seed(1)
        given = [x.clone() for x in inputs]
        results.append(([each(*given) for _ in range(3)], given))
    assert_same(*results)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize(
    "activation",
    [*(cls() for cls in epilogues.ACTIVATIONS), nn.GELU("tanh"), nn.LeakyReLU(0.3, True), nn.Hardtanh(-2, 3)],
    ids=str,
)
def test_each_activation(kind, activation, pack, engine_calls):
    model = nn.Sequential(LAYERS[kind](), activation)
    assert apply(model, pack=pack).fused == (f"0 + {type(activation).__name__}",)
    assert_matches(model, picture(kind))
    assert [len(call.fused) for call in engine_calls] == [1] * 3


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("activation", [nn.SiLU(), nn.GELU(), nn.LeakyReLU()], ids=str)
def test_the_activations_of_sd_and_esrgan_let_nan_through(kind, activation, engine_calls):
    model, x = nn.Sequential(LAYERS[kind](), activation), picture(kind)
    x[0, 1, 2, 3] = torch.nan
    expected = model(x).isnan()
    apply(model)
    assert torch.equal(model(x).isnan(), expected)
    assert [len(call.fused) for call in engine_calls] == [1]


def residual(self, x):
    h = self.b(self.act(self.a(x)))
    if self.skip is not None:
        x = self.skip(x)
    h += x
    return self.act(h)


def edits_its_input(self, x):
    x += self.a(x).sigmoid()
    return x


def changes_x_before_the_add(self, x):
    h = self.a(x)
    x.mul_(2)
    return h + x


def uses_both(self, x):
    h = self.a(x)
    return torch.relu(h) - h


def loops(self, x):
    parts = []
    for step in range(2):
        parts.append(torch.nn.functional.silu(self.a(x * step)) * self.gain * self.scale)
    batch, *_ = parts
    return torch.cat(parts, 1).flatten(1), batch


FUSED = {
    "add": (lambda self, x: self.a(x) + x, ["a + add"]),
    "add to": (lambda self, x: x + self.a(x), ["a + add"]),
    "torch.add": (lambda self, x: torch.add(self.a(x), self.b(x)), ["b + add"]),
    "subtract": (lambda self, x: self.a(x) - x, ["a + sub"]),
    "function": (lambda self, x: functional.leaky_relu(self.a(x), negative_slope=self.scale), ["a + LeakyReLU"]),
    "add, then another activation": (lambda self, x: (self.a(x) + x).tanh(), ["a + add"]),
    "in place": (edits_its_input, ["a + Sigmoid"]),
    "loop": (loops, ["a + SiLU"] * 2),
}


@pytest.mark.parametrize("kind", ["conv", "linear"])
@pytest.mark.parametrize(("forward", "names"), FUSED.values(), ids=FUSED)
def test_traced(forward, names, kind, engine_calls):
    model = fx.symbolic_trace(module(forward, kind))
    assert list(apply(model).fused) == names
    assert_matches(model, picture(kind))
    assert sum(bool(call.fused) for call in engine_calls) == 3 * len(names)


def test_the_graph_follows_the_module(engine_calls):
    model, x = fx.symbolic_trace(module(residual)), picture()
    assert apply(model).fused == apply(model).fused == ("a + ReLU", "b + add + ReLU")
    assert list(inspect.signature(model.forward).parameters) == ["x"]
    assert_matches(model, x)
    assert [call.fused for call in engine_calls[:2]] == [["relu"], ["add", "relu"]]
    for name, value in (("act", nn.Softplus()), ("act", nn.ReLU()), ("b", nn.Identity())):
        setattr(model, name, value)
        assert_matches(model, x)
    next(node for node in model.graph.nodes if node.op == "call_function").target = torch.mul
    model.recompile()
    assert_matches(model, x)


@pytest.mark.parametrize("convert", [lambda model: model, fx.symbolic_trace])
def test_an_activation_replaced_after_apply(convert, monkeypatch):
    model = convert(nn.Sequential(LAYERS["conv"](), nn.SiLU()))
    assert apply(model).fused == ("0 + SiLU",)
    monkeypatch.setattr(functional, "silu", models.doubled(functional.silu))
    assert_as_stock(model, [picture()])


def test_a_subclass_with_more_inside_runs_once():
    class WithNorm(nn.Conv2d):
        def forward(self, x):
            return self.norm(super().forward(x))

    model = nn.Sequential(WithNorm(8, 8, 3), nn.ReLU())
    model[0].norm = nn.BatchNorm2d(8)
    assert apply(model).fused == ()
    model(picture())
    assert model[0].norm.num_batches_tracked == 1


def remembers(self, x):
    self.scale = self.scale + 1
    return self.act(self.a(x)) * self.scale


def appends(self, x):
    self.seen.append(1)
    return self.act(self.a(x)) * len(self.seen)


def in_a_context(self, x):
    with torch.autocast("cpu"):
        return self.act(self.a(x))


def optional(self, x, y=None):
    return self.act(self.a(x if y is None else y))


NO_PATTERN = [
    *(changes_x_before_the_add, uses_both),
    lambda self, x: x - self.a(x),
    lambda self, x: torch.add(self.a(x), x, alpha=2),
    lambda self, x: self.a(x) + 1,
]
UNTRACED = [
    *(residual, remembers, appends, in_a_context, optional),
    lambda self, x: self.act(self.a(x)) * random.random(),
    lambda self, x: self.act(self.a(x)) if x.dtype is torch.float32 else -self.a(x).relu(),
]


@pytest.mark.parametrize("forward", NO_PATTERN)
def test_a_graph_with_no_pattern(forward):
    model = fx.symbolic_trace(module(forward))
    assert apply(model).fused == ()
    assert_matches(model, picture())


@pytest.mark.parametrize("forward", UNTRACED)
def test_an_unknown_forward_is_neither_run_nor_replaced(forward):
    model = module(forward)
    assert apply(model).fused == ()
    assert (model.scale, model.seen, model.forward.__func__) == (0.5, [], forward)
    assert_matches(model, picture())


@pytest.mark.parametrize("other", [torch.randn(8, 1, 1), torch.randn(2, 8, 5, 8), picture().double(), torch.tensor(1)])
def test_an_operand_of_another_kind(other):
    model, x = fx.symbolic_trace(module(lambda self, x, y: y + self.a(x))), picture()
    expected = model(x, other)
    apply(model)
    torch.testing.assert_close(model(x, other), expected, rtol=1e-4, atol=3e-5, check_stride=True)


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("name", ["a", "b", "act", ""])
def test_edited_layer(name, edit):
    model = fx.symbolic_trace(module(residual))
    apply(model)
    edit(model.get_submodule(name))
    assert_as_stock(model, [picture()])


CHAINS = {
    "adds a second layer": lambda stock, self, x: stock(self, x) + functional.conv2d(x, self.weight / 2, padding=1),
    "runs another first": lambda stock, self, x: stock(self, stock(self, x)),
    "scales in place": lambda stock, self, x: stock(self, x).mul_(-2),
    "changes the input": lambda stock, self, x: stock(self, x.tanh()),
    "skips the layer": lambda stock, self, x: x.clone(),
}


@pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)
def test_chain_that_does_more(chain, monkeypatch):
    model, stock = fx.symbolic_trace(module(residual)), nn.Conv2d.forward
    apply(model)
    monkeypatch.setattr(nn.Conv2d, "forward", lambda self, x: chain(stock, self, x))
    with torch.inference_mode():
        assert_as_stock(model, [picture()])


@models.each_model
def test_residual_adds_of_sd(build, engine_calls):
    model, inputs = build()
    report = apply(model)
    model(*inputs)
    named = sum(name.endswith(("conv2 + add", "out_layers.3 + add")) for name in report.fused)
    assert named == report.fused_blocks <= sum(call.fused == ["add"] for call in engine_calls)
    assert apply(model, fuse=False).fused == ()


def test_esrgan(engine_calls):
    model, x = models.seeded(libraries.esrgan()(num_blocks=1)), torch.rand(1, 3, 48, 50)
    report = apply(model)
    assert_as_stock(model, [x])
    fused = sum(call.fused == ["leaky_relu"] for call in engine_calls)
    assert fused == 2 * sum(name.endswith("LeakyReLU") for name in report.fused) == 2 * 15
