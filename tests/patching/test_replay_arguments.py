"""Test replay with a fork's UNet, which writes to its options, and test the subclasses that replay puts on blocks."""

import pickle

import pytest
import torch
from torch import nn

from lib_patch import apply, remove
from lib_patch.patching import edits, known, replay, walk
from lib_patch.patching.replay import guard, tracing
from lib_patch.runtime import torch_compat
from lib_patch.runtime.cuda import graphs
from support import models


class Interrupted(Exception):
    pass


flags = {"is_interrupted": False}


class UNet(nn.Linear):
    def forward(self, x, control, transformer_options):
        if flags["is_interrupted"] and torch.cuda.is_current_stream_capturing():
            raise Interrupted
        transformer_options["original_shape"] = list(x.shape)
        transformer_options["transformer_index"] += 1
        y = super().forward(x) * transformer_options["scale"] + control["output"].pop()
        for patch in transformer_options["patches"]:
            y = patch(y)
        return {"twice": (y, y), "input": x.add_(1) if "writes" in transformer_options else None}


@pytest.fixture
def forge():
    yield models.FAMILIES["forge"]
    known.family_of.cache_clear()
    graphs.release()


@pytest.fixture
def step(forge, monkeypatch, no_grad):
    """Return a function that runs steps with given options, and says how much of the last one was replayed."""
    monkeypatch.setattr(type(forge), "unets", f"{__name__}:UNet")
    monkeypatch.setattr(type(forge), "packages", (__name__,))
    models.know(monkeypatch, "replayable", UNet.forward, "Forge")
    apply(model := UNet(4, 4).cuda(), replay=True)

    def step(times, **options):
        for _ in range(times):
            x, *control = (torch.randn(2, 4, device="cuda") for _ in range(3))
            found = []
            for forward in (model, lambda *args: UNet.forward(model, *args)):
                given = {"transformer_index": 3, "scale": 2, "patches": [], "sigmas": torch.rand(1)} | options
                y = forward(mine := x.clone(), left := {"output": [*control]}, given)
                assert y["twice"][0] is y["twice"][1]
                del given["sigmas"]
                found.append((y["twice"][0].tolist(), mine.tolist(), len(left["output"]), given))
            assert found[0] == found[1]
        return replay.describe(model)

    return step


@pytest.mark.gpu
def test_options_are_read_and_written_as_usual(step):
    assert step(4) == "the whole step"
    assert step(4, scale=3) == step(4, patches=[torch.tanh]) == step(1) == "the whole step"
    assert step(3, patches=[lambda y: y + 1]) == f"none, because FastNorm does not know <lambda> in {__name__}"
    assert step(4, writes=True) == "none, because it writes to its arguments"
    assert step(1, scale=torch.tensor(2)) == "none, because one of its arguments is not on the card"


@pytest.mark.gpu
def test_a_hosts_own_error_passes_through_a_capture(step, monkeypatch):
    monkeypatch.setitem(flags, "is_interrupted", True)
    step(2)
    with pytest.raises(Interrupted):
        step(1)
    flags["is_interrupted"] = False
    assert step(4) == "the whole step"


def test_a_block_keeps_the_subclass_of_another_rule(forge, monkeypatch, no_grad):
    monkeypatch.setattr(type(forge), "unet_blocks", "ldm.*:(ResBlock|SpatialTransformer)")
    known.family_of.cache_clear()
    model, inputs = models.unet()
    before, expected = models.snapshot(model), model(*inputs)
    for _ in range(2):
        walk.patch(model, edits.Options(channels_last=True, fuse=True, replay=True))
    model = pickle.loads(pickle.dumps(model))
    layers = [getattr(type(block), edits.LAYERS) for block in model.middle_block[:2]]
    assert layers == [("UNet block", "replayed block"), ("spatial transformer", "replayed block")]
    assert all(row["taken"] == row["total"] for row in walk.report.coverage(model) if "transformer " not in row["rule"])
    models.assert_same(model(*inputs), expected)
    assert replay.describe(model) == "none, because it needs an NVIDIA card"
    remove(model)
    assert (models.snapshot(model)[0], replay.describe(model)) == (before[0], "off")


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.out[2].register_forward_pre_hook(print),
        lambda model: setattr(model.out[0], "eps", 0.1),
        lambda model: setattr(model.out[0].weight, "data", model.out[0].weight.clone()),
        lambda model: model.out[0].register_buffer("scale", None),
    ],
)
def test_the_trace_and_the_guard_need_no_card(change, no_grad):
    """Needing no card, they are tested on the oldest torch too, where the simulated cards do not run."""
    model, inputs = models.unet(model_channels=32, channel_mult=(1,))
    walk.patch(model, edits.Options(channels_last=True, fuse=True, replay=True))
    model(*inputs)
    with (trace := tracing.Trace()).running():
        model(*inputs)
    made = guard.Guard(model, trace, ())
    assert (trace.unknown, made.holds(model), len(torch_compat.numerical_settings()) > 10) == (None, True, True)
    change(model)
    assert not made.holds(model)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore")
def test_compilers_see_through_the_subclasses(no_grad):
    model, inputs = models.unet(model_channels=32, channel_mult=(1,), attention_resolutions=())
    model.middle_block[1].transformer_blocks[0].checkpoint = False
    expected = model(*inputs)
    walk.patch(model, edits.Options(replay=True))
    models.assert_same(
        torch.compile(model, backend="eager", fullgraph=torch_compat.RELEASE > (2, 1))(*inputs), expected
    )
    models.assert_same(torch.jit.trace(model, inputs, check_trace=False)(*inputs), expected)
