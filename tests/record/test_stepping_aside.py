"""The runner is never worse than stock: it steps aside where it cannot gain, and ends in stock where it fails."""

import copy
import math
import random
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from lib_patch import apply, runner
from lib_patch.measure import peak
from lib_patch.record import lazy
from lib_patch.runner import checks
from lib_patch.runtime import shortage, torch_compat
from support import models

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("ignore")]


class Decoder(nn.Module):
    """`between(h, i)` follows each block, and `convolve(layer, h)` calls each of its convolutions."""

    def __init__(self, blocks=3, between=lambda h, _: h, convolve=lambda layer, h: layer(h)):
        super().__init__()
        self.conv_in, self.conv_out = nn.Conv2d(4, 16, 3, padding=1), nn.Conv2d(16, 3, 3, padding=1)
        self.norms = nn.ModuleList(nn.GroupNorm(4, 16) for _ in range(blocks))
        self.convs = nn.ModuleList(nn.Conv2d(16, 16, 3, padding=1) for _ in range(blocks))
        self.between, self.convolve = between, convolve

    def forward(self, z, **keywords):
        h = self.conv_in(z)
        for i, (norm, conv) in enumerate(zip(self.norms, self.convs, strict=True)):
            h = self.between(h + self.convolve(conv, functional.silu(norm(h))), i, **keywords)
        return self.conv_out(h)


def both(*arguments, **keywords):
    stock = Decoder(*arguments, **keywords)
    apply(ours := copy.deepcopy(stock))
    return stock, ours, torch.randn(1, 4, 24, 8)


class Calls(torch_compat.TorchDispatchMode):
    """Counts the operations that compute."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        y = function(*args, **(kwargs or {}))
        self.count += not function.is_view and getattr(y, "is_cpu", False) and "empty" not in function.__name__
        return y


def cost(call):
    with Calls() as calls:
        call()
    return np.array([peak.in_tensors(call), calls.count])


def in_its_own_strips(layer, h):
    """As ComfyUI's Flux.2 and Neo's Wan do, it writes each strip's result into a view of a tensor of its own."""
    result, padded = torch.empty(h.shape), functional.pad(h, (1,) * 4)
    for top in range(0, h.shape[2], 6):
        rows = functional.conv2d(padded.narrow(2, top, 8), layer.weight, layer.bias)
        result.narrow(2, top, 6).copy_(rows / 2).add_(rows / 2)
    return result


def test_a_model_with_its_own_strips_goes_on_as_it_is_and_is_not_recorded_again():
    (stock, ours, z), seen = both(convolve=in_its_own_strips), []
    ours.conv_out.register_forward_pre_hook(
        lambda _, x: seen.append((torch_compat.in_recorder(), lazy.handle_of(x[0])))
    )
    assert runner.estimate(ours, z.shape, z.device, z.dtype, 1e12) < 1e9
    for _ in range(2):
        models.assert_same(ours(z), stock(z))
        run = runner.last_run(ours)
        assert (run.why_not, run.by) == ("other code needs its whole pictures again and again", __file__)
    assert seen == [(True, None), (False, None)]
    assert runner.estimate(ours, z.shape, z.device, z.dtype, 1e12) == 1e12


@pytest.mark.parametrize("change", ["the hooks go", "new weights"])
def test_a_model_that_has_changed_gets_another_try(change):
    _, ours, z = both()
    hooks = [conv.register_forward_hook(lambda _, __, y: y.roll(0)) for conv in ours.convs]
    ours(z), ours(z)
    assert runner.last_run(ours).why_not
    ours.load_state_dict(ours.state_dict()) if change == "new weights" else [hook.remove() for hook in hooks]
    ours(z)
    assert not runner.last_run(ours).why_not


UNKNOWN = [
    lambda h: h.roll(1, 2),
    lambda h: h / h.std(),
    lambda h: h.cumsum(2) / 8,
    lambda h: [h[:, :, 0].zero_(), h][1],
    lambda h: h + 0.1 * torch.randn_like(h),
    lambda h: torch.from_numpy(h.numpy() * 0.9),
]


@settings(max_examples=25)
@given(
    steps=st.lists(st.one_of(st.none(), st.sampled_from(UNKNOWN)), min_size=2, max_size=12),
    spare=st.floats(1, 2),
    samples=st.integers(1, 2),
)
def test_wherever_stock_fits_we_give_its_result(steps, spare, samples):
    def seeded(model):
        torch.manual_seed(1)
        return model(z)

    def room(_):
        free = spare * usual[0] - sum(size for storage, size in held._alive.items() if not storage.expired())
        return shortage.Room(free, free, "the cap")

    stock, z = Decoder(len(steps), lambda h, i: steps[i](h) if steps[i] else h), torch.randn(samples, 4, 96, 8)
    apply(ours := copy.deepcopy(stock), pack=False)
    expected, usual = seeded(stock), cost(lambda: seeded(stock))
    with pytest.MonkeyPatch.context() as patch:
        held = peak._Tally()
        patch.setattr(shortage, "room", room)
        with held:
            models.assert_same(seeded(ours), expected)
    if runner.state_of(ours).known_loss(ours, z.device, z.dtype):
        assert (cost(lambda: seeded(ours)) <= 1.05 * usual).all()


def test_a_second_run_starts_from_the_same_input_and_random_numbers():
    def between(h, i, generator):
        noise = torch.randn(h.shape) + torch.randn(h.shape, generator=generator) + random.random() + np.random.rand()
        return halve(h + noise) if i == 2 else h + noise

    halve, found = torch.jit.trace(lambda y: y / 2, torch.ones(1)), []
    stock, ours, z = both(between=between)
    for model in (stock, ours):
        model.conv_in.register_forward_pre_hook(lambda _, x: x[0].mul_(2))
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        y = model(x := z.clone(), generator=(generator := torch.Generator().manual_seed(2)))
        found.append([y, x, generator.get_state().float(), torch.rand(1), torch.tensor(random.random())])
    models.assert_same(*found)
    assert "TorchScript" in runner.last_run(ours).why_not


def test_a_second_run_starts_from_the_tensors_that_the_layers_had(monkeypatch):
    def remember(layer, _, y):
        before, layer.memory = layer.memory, y
        return y + before

    stock, ours, z = both()
    for model in (stock, ours):
        model.conv_in.memory = torch.ones(1)
        model.conv_in.register_forward_hook(remember)
    monkeypatch.setattr(lazy.Buffer, "fill", lambda *_: [][0])
    models.assert_same(ours(z), stock(z))
    assert "IndexError" in runner.last_run(ours).why_not


@pytest.mark.parametrize("error", [RuntimeError, TypeError, KeyboardInterrupt])
def test_a_hooks_own_error_reaches_the_caller_and_what_it_kept_is_right(error):
    def raise_once(_, __, y):
        kept.append(y)
        if len(kept) == 1:
            raise error("mine")

    (stock, ours, z), kept = both(), []
    ours.conv_in.register_forward_hook(raise_once)
    with pytest.raises(error, match=r"^mine$"):
        ours(z)
    if error is not KeyboardInterrupt:
        models.assert_same(kept, [stock.conv_in(z)])


def test_ctrl_c_at_any_line_reaches_the_caller_and_spoils_nothing():
    """Among these lines are those at which torch takes the recorder off its stack of modes, and puts it back."""

    def interrupt(frame, event, _):
        if frame.f_code.co_filename.endswith(("overrides.py", "contextlib.py", "recorder.py")):
            left[0] -= event == "line"
            if not left[0]:
                sys.settrace(None)
                raise KeyboardInterrupt
            return interrupt

    stock, ours, z = both(1)
    expected, left = stock(z), [0]
    for line in range(20, 330, 4):
        left[0] = line
        sys.settrace(interrupt)
        try:
            with pytest.raises(KeyboardInterrupt):
                ours(z)
        finally:
            sys.settrace(None)
        assert not torch_compat.in_recorder()
        models.assert_same(ours(z), expected)
        assert (torch_compat.function_modes(), runner.last_run(ours).why_not) == (0, None)


def test_a_hook_that_asks_for_the_tensors_type_takes_stocks_branch():
    def hook(_, __, h):
        return h * (1 + (type(h) is torch.Tensor) + 2 * isinstance(h, torch.FloatTensor))

    stock, ours, z = both()
    for model in (stock, ours):
        model.convs[0].register_forward_hook(hook)
    models.assert_same(ours(z), stock(z))
    assert bool(runner.last_run(ours).why_not) != torch_compat.HAS_PLAIN_PLACEHOLDERS


@pytest.mark.parametrize("form", [lambda h: h, lambda h: h.mT, lambda h: h.transpose(1, 2)])
def test_noise_that_is_shaped_like_attentions_result_is_stocks(form):
    def between(h, _):
        q = form(h.contiguous())
        y = functional.scaled_dot_product_attention(q, q, q)
        return form(y + torch.randn_like(y))

    stock, ours, z = both(1, between)
    models.assert_same(*([torch.manual_seed(1), model(z)][1] for model in (ours, stock)))
    assert not runner.last_run(ours).why_not


def test_an_axis_that_comes_and_goes_keeps_the_strips():
    stock, ours, z = both(between=lambda h, _: (h.unsqueeze(-1) * 2).squeeze(-1))
    z, peaks = z.repeat(1, 1, 16, 1), []
    for low_memory in (False, True):
        apply(ours, low_memory=low_memory)
        models.assert_same(ours(z), stock(z))
        peaks.append(runner.last_run(ours).bytes)
    assert peaks[1] < 0.8 * peaks[0]


def test_a_device_without_storage_runs_stock_once(monkeypatch):
    """DirectML's tensors raise this."""

    def memory_of(_):
        raise NotImplementedError("Cannot access storage of OpaqueTensorImpl")

    (stock, ours, z), calls = both(), []
    ours.conv_in.register_forward_hook(lambda *_: calls.append(1))
    monkeypatch.setattr(torch_compat, "memory_of", memory_of)
    monkeypatch.setattr(checks, "_has_storage", checks._has_storage.__wrapped__)
    models.assert_same(ours(z), stock(z))
    assert (calls, runner.estimate(ours, z.shape, z.device, z.dtype, math.inf)) == ([1], math.inf)
