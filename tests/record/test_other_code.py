"""What code that is not recorded sees, and what it may do to tensors and weights while the graph waits."""

import copy
import dataclasses
import gc
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from lib_patch import record
from lib_patch.record import lazy
from lib_patch.record.plan import execution
from support.models import assert_same

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("ignore")]


def recorded(call, **options):
    return record.run(call, record.Options(**{"channels_last": True} | options))


@pytest.fixture
def net():
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 4, 3, padding=1)
    return nn.Sequential(*layers), torch.randn(2, 3, 9, 7)


def saved(x):
    torch.save(x, file := io.BytesIO())
    assert b"lib_patch" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()))


def in_a_thread(x):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(lambda: x * 2).result()


READS = {
    "keeps": lambda x: x,
    "keeps a view": lambda x: x[1, 2:5].mT,
    "views it flat": lambda x: x.view(len(x), -1),
    "pickles": lambda x: pickle.loads(pickle.dumps(x)),
    "saves": saved,
    "copies": copy.deepcopy,
    "lists": lambda x: torch.tensor(x.tolist()),
    "NumPy": lambda x: torch.from_numpy(x.numpy()),
    "as an array": lambda x: torch.tensor(np.asarray(x)),
    "as a tensor": lambda x: torch.as_tensor(x, dtype=torch.float64),
    "through an autograd function": lambda x: checkpoint(torch.sin, x, use_reentrant=True),
    "through one that we record": lambda x: checkpoint(torch.tanh, x, use_reentrant=True),
    "iterates": lambda x: torch.stack([*x]),
    "draws noise": lambda x: [torch.manual_seed(1), torch.randn_like(x)][1],
    "an operator by name": lambda x: torch.ops.aten.add.Tensor(x, x, alpha=2),
    "with gradients": lambda x: torch.enable_grad()(lambda: x * torch.ones(1, requires_grad=True))().detach(),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", READS)
def test_a_hook_gets_stocks_tensor(net, name, mode):
    if mode is torch.inference_mode and name == "with gradients":
        pytest.skip("stock refuses that")
    (model, x), seen = net, []
    model[1].register_forward_hook(lambda _, __, y: seen.append(READS[name](y)))
    with mode():
        assert_same(model(x), recorded(lambda: model(x)))
    assert_same(*seen)
    assert (type(seen[1]), seen[1].stride(), vars(seen[1])) == (torch.Tensor, seen[0].stride(), {})
    assert b"lib_patch" not in pickle.dumps(seen)


def test_a_hook_prints_stocks_words(net):
    (model, x), seen = net, []
    model[0].register_forward_hook(lambda _, __, y: seen.append(f"{y[0, 0, :2, :2].round()!r} {y.type()} {y.device}"))
    model(x), recorded(lambda: model(x))
    assert seen[0] == seen[1]


def assign(y):
    y.data = y.data * 2


def through_numpy(y):
    y.numpy()[:, 0] = 3


WRITES = {
    "in place": lambda y: y.mul_(2),
    "through a view": lambda y: y.flatten(1)[:, ::3].zero_(),
    "after a read": lambda y: (y.std(), y.add_(1)),
    "through a view that was read": lambda y: (view := y[0].cpu().numpy(), y.neg_(), y.add_(float(view.max()))),
    "as an out": lambda y: torch.cumsum(y.clone(), 2, out=y),
    "its data": assign,
    "NumPy": through_numpy,
    "its shape": lambda y: y.transpose_(2, 3),
}


@pytest.mark.parametrize("low_memory", [False, True])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_hook_edits_in_place(net, write, low_memory):
    model, x = net
    model[0].register_forward_hook(lambda _, __, y: [write(y), None][1])
    assert_same(recorded(lambda: model(x), low_memory=low_memory), model(x))


WEIGHT_WRITES = {
    "in place": lambda weight: weight.mul_(3),
    "its data": lambda weight: weight.data[0].zero_(),
    "new data": assign,
    "init": nn.init.zeros_,
    "NumPy": lambda weight: through_numpy(weight.detach()),
    "many at once": lambda weight: torch._foreach_mul_([weight], 2),
    "freed": lambda weight: weight.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("write", WEIGHT_WRITES.values(), ids=WEIGHT_WRITES)
def test_a_weight_or_an_input_that_changes_after_its_call_counts_as_it_was(net, write):
    model, x = net
    expected = model(x)
    model[0].register_forward_hook(lambda layer, inputs, _: [write(layer.weight), inputs[0].zero_(), None][2])
    assert_same(recorded(lambda: model(x)), expected)


def test_a_result_in_a_dataclass_is_plain(net):
    model, x = net
    result = recorded(lambda: dataclasses.make_dataclass("Result", ["sample"])(model(x)))
    assert type(result.sample) is torch.Tensor
    assert_same(result.sample.mul_(2), 2 * model(x))


def test_with_deterministic_algorithms(net):
    """Torch then fills every empty tensor."""
    (model, x), outcome = net, record.Outcome()
    torch.use_deterministic_algorithms(True)
    try:
        assert_same(record.run(lambda: model(x), record.Options(low_memory=True), outcome), model(x))
    finally:
        torch.use_deterministic_algorithms(False)
    assert outcome.strips


@pytest.mark.parametrize("name", ["TorchScript", "another thread", "a subclass"])
def test_code_that_goes_round_the_recorder_gets_an_error(net, name):
    model, x = net
    double = {
        "TorchScript": torch.jit.trace(lambda y: y[:1] * 2.0, x),
        "another thread": in_a_thread,
        "a subclass": lambda y: y.as_subclass(nn.Parameter) * 2,
    }[name]
    with pytest.raises(record.NeedsValues):
        recorded(lambda: double(model(x)))


@pytest.mark.parametrize("low_memory", [False, True])
def test_a_call_that_is_interrupted_frees_everything(net, low_memory, monkeypatch):
    def make(self, step, *rest, own=execution.Execution._make):
        if step.node.shape[1] == 4 and step.stop == 9:
            raise KeyboardInterrupt
        if (y := own(self, step, *rest)) is not None:
            made.append(weakref.ref(y))
        return y

    (model, x), made, kept = net, [], []
    model[1].register_forward_hook(lambda _, __, y: kept.append(y))
    monkeypatch.setattr(execution.Execution, "_make", make)
    gc.disable()
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            recorded(lambda: model(x), low_memory=low_memory)
        assert [y.shape for reference in made[1:] if (y := reference()) is not None] == []
    finally:
        gc.enable()
    assert caught.traceback
    assert not any(map(lazy.handle_of, gc.get_objects()))
    assert kept[0].isnan().all()
    assert type(functional.conv2d(x, model[0].weight)) is torch.Tensor


@pytest.mark.gpu
def test_an_offloaded_weight_is_on_the_card_only_for_its_turn():
    def forward():
        y = x
        for weight in weights:
            y = functional.conv2d(y, nn.Parameter(weight.cuda()), padding=1)
        return y

    x, weights = torch.randn(1, 256, 4, 4).cuda(), torch.randn(20, 256, 256, 3, 3) / 48
    expected, before = forward(), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    torch.testing.assert_close(recorded(forward, channels_last=False), expected, rtol=0.02, atol=0.02)
    assert torch.cuda.max_memory_allocated() - before < 6 * weights[0].nbytes


def test_a_weight_that_does_not_last_is_copied_at_its_call():
    def forward():
        y = functional.conv2d(x, torch.from_numpy(buffer))
        buffer.fill(0)  # which torch cannot see
        return y

    x, buffer = torch.randn(1, 2, 4, 4), torch.randn(2, 2, 3, 3).numpy()
    expected = functional.conv2d(x, torch.from_numpy(buffer))
    assert_same(record.run(forward, record.Options(lasting=())), expected)
