# ruff: noqa: B008 - a default argument is how these tests take hold of something
"""A converted filter is stock's weight to everybody else: on any stream, after Ctrl+C, and however it is held."""

import contextlib
import copy
import itertools
import linecache
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from lib_patch import apply
from lib_patch.patching import filters
from lib_patch.patching.rules import layers
from lib_patch.runtime import torch_compat
from support import ROOT, models, simulated_gpu

pytestmark = [pytest.mark.gpu, pytest.mark.small_layers, pytest.mark.usefixtures("no_grad")]


def twins():
    stock = nn.Conv2d(4, 4, 3).cuda()
    apply(patched := copy.deepcopy(stock), channels_last=True)
    return patched, stock, torch.randn(1, 4, 5, 5, device="cuda")


def is_converted(conv):
    return not filters.peek(conv).is_contiguous()


def flipped(conv):
    return nn.Parameter(torch.arange(144.0, device="cuda").view(4, 4, 3, 3).flip(2) / 100)


def as_tensor(storage):
    return torch.empty(0, device="cuda").set_(storage)


HOLDS = {  # each takes hold before a call, and gives a function that writes afterwards
    "a storage": lambda conv: lambda held=conv.weight.untyped_storage(): as_tensor(held)[:9].add_(1),
    "a weak reference": lambda conv: lambda held=weakref.ref(conv.weight): held().view(-1)[:9].add_(1),
    "a weak storage": lambda conv: (
        lambda held=weakref.ref(conv.weight.untyped_storage()): as_tensor(held())[:9].add_(1)
    ),
    "the table": lambda conv: lambda held=conv._parameters: held["weight"].view(-1)[:9].add_(1),
    "the table, to assign": lambda conv: lambda held=conv._parameters: held.update(weight=flipped(conv)),
    "update": lambda conv: lambda: conv._parameters.update(weight=flipped(conv)),
    "or": lambda conv: lambda: conv._parameters.__ior__({"weight": flipped(conv)}),
    "a union": lambda conv: lambda: ({} | conv._parameters)["weight"].view(-1)[:9].add_(1),
    "setdefault": lambda conv: lambda: conv._parameters.setdefault("weight").view(-1)[:9].add_(1),
    "pop": lambda conv: (
        lambda: setattr(conv, "weight", conv._parameters.pop("weight").view(-1).flip(0).view(4, 4, 3, 3))
    ),
}


@pytest.mark.parametrize("hold", HOLDS.values(), ids=HOLDS)
def test_a_write_reaches_the_result(hold):
    *convs, x = twins()
    before = convs[1](x)
    for conv in convs:
        write = hold(conv)
        conv(x)
        write()
    assert not torch.allclose(convs[1](x), before, atol=1e-2)
    torch.testing.assert_close(convs[0](x), convs[1](x), rtol=1e-2, atol=1e-2)


def test_a_weight_that_keeps_being_looked_at_stays_until_that_ends():
    conv, _, x = twins()
    first, states = conv(x), []
    for step in range(4 + filters.CALM_CALLS):
        assert step >= 4 or conv.weight.is_contiguous()
        assert torch.equal(conv(x), first)
        states.append(is_converted(conv))
    assert states == [True, *[False] * (2 + filters.CALM_CALLS), True]


def test_a_map_of_one_pixel_has_the_same_bits_whether_or_not_the_filters_are_converted():
    """Such a map counts as contiguous in both layouts, and the layout chooses the kernel."""
    apply(conv := nn.Conv2d(320, 320, 3, padding=1).cuda(), channels_last=True)
    x, held = torch.randn(2, 320, 1, 1, device="cuda"), conv.weight
    expected = conv(x)
    del held
    y = conv(x)
    assert (is_converted(conv), y.stride(), torch.equal(y, expected)) == (True, expected.stride(), True)


def test_a_calls_weight_stays_in_place_while_another_thread_converts_it(monkeypatch):
    def pause(*_):
        is_converting.set()
        has_read.wait(0.1)

    (conv, _, x), is_converting, has_read = twins(), threading.Event(), threading.Event()
    conv(x)
    held = conv.weight
    assert not filters.borrow(conv, sys._getframe())
    del held
    monkeypatch.setattr(torch.cuda, "synchronize", pause)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(torch.no_grad()(conv.__call__), x)
        assert is_converting.wait(60)
        weight = conv.weight
        place = weight.data_ptr(), weight.stride()
        has_read.set()
    other.result()
    assert (weight.data_ptr(), weight.stride()) == place
    conv.state_dict()
    assert (weight.data_ptr(), weight.stride()) == place


@contextlib.contextmanager
def interrupted_at(count):
    """Press Ctrl+C before that line of all those that run. Yield a list that then holds the error."""

    def trace(frame, event, _):
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        is_seam = line.lstrip().startswith(("with ", "try:"))  # no signal arrives between their handlers
        if event == "line" and not is_seam and next(lines) == count:
            raise KeyboardInterrupt
        return trace

    lines, caught, mode = itertools.count(), [], torch_compat.function_mode()
    try:
        sys.settrace(lambda frame, *_: trace if "lib_patch" in frame.f_code.co_filename else None)
        yield caught
    except KeyboardInterrupt as error:
        caught.append(error)  # as a console keeps it, with its frames
    finally:
        sys.settrace(None)
    assert (torch_compat.function_mode(), torch._C._is_torch_function_enabled()) == (mode, True)


@pytest.mark.parametrize("during", ["a first call", "a fused call", "an access", "an access on a full card"])
def test_after_ctrl_c_at_any_line(during, monkeypatch):
    if "full" in during:
        simulated_gpu.require()
    for count in itertools.count():
        conv, stock, x = twins()
        if "access" in during:
            conv(x)
        with monkeypatch.context() as patch, interrupted_at(count) as caught:
            if "full" in during:
                patch.setattr(simulated_gpu.card.cap, "value", simulated_gpu.card.used.value)
            conv.weight if "access" in during else layers.run(conv, x) if "fused" in during else conv(x)
        assert torch.equal(conv.weight.view(-1), stock.weight.view(-1))
        conv.weight.data = stock.weight.data = flipped(conv).data
        assert torch.equal(conv.state_dict()["weight"], stock.weight)
        torch.testing.assert_close(conv(x), stock(x), rtol=1e-2, atol=1e-2)
        if not caught:
            break
    assert count > 8


@pytest.mark.parametrize("waits", [True, False], ids=["as it is", "with the wait taken out"])
def test_a_second_stream_reads_the_filters(waits, monkeypatch):
    """Forge's --cuda-stream casts each weight on a stream that never waits for the first."""
    simulated_gpu.require()
    forge = models.imported(ROOT / "tests/support/fork_classes.py", "backend.operations")
    forge.enter_in_the_table(monkeypatch)
    mover, cast = torch.cuda.Stream(), forge.weights_manual_cast

    def on_the_mover(layer, x):
        with torch.cuda.stream(mover):
            found = cast(layer, x)
        torch.cuda.current_stream().wait_stream(mover)
        held.append(found)
        return found

    forge.stream.should_use_stream, forge.weights_manual_cast, held = lambda: True, on_the_mover, []
    conv, x = forge.Conv2d(4, 4, 3).to("cuda", torch.float8_e4m3fn), torch.randn(1, 4, 5, 5, device="cuda")
    conv.parameters_manual_cast = True
    expected = conv(x)
    apply(conv, channels_last=True)
    with simulated_gpu.ahead(mover), monkeypatch.context() as patch:
        if not waits:
            patch.setattr(torch.cuda, "synchronize", lambda *_: None)
        y = conv(x)
    assert (is_converted(conv), torch.allclose(y, expected, atol=1e-5)) == (True, waits)
