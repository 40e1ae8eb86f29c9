"""Graphs and their pool, on a real or simulated GPU. Planted faults show that the simulated GPU is unforgiving."""

import pytest
import torch

from lib_patch import ops
from lib_patch.runtime import torch_compat
from lib_patch.runtime.cuda import driver, graphs
from support import simulated_gpu, streams

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_grad")]
CARD = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def released():
    yield
    graphs.release()


@pytest.fixture
def x():
    return torch.randn(2, 8, 4, 4, device=CARD)


def captured(x, weight):
    def call(x=x):
        return [ops.group_norm(torch.conv2d(x, weight, padding=1).relu_(), 2)]

    call()
    return graphs.capture(CARD, call, [x]), call


def test_graphs_share_a_pool_and_give_it_back(x):
    weight = torch.randn(8, 8, 3, 3, device=CARD)
    captured(x, weight), graphs.release()
    before, other = torch.cuda.memory_reserved(), torch.randn(x.shape)
    (first, call), held = captured(x, weight), graphs.held(CARD)
    second, _ = captured(x, weight)
    assert 0 < held < graphs.held(CARD) < 2 * held
    results = [*first.replay([other]), *second.replay([-other])]
    assert all(map(torch.equal, results, call(other.cuda()) + call(-other.cuda())))
    del results
    assert (graphs.release(torch.device("cpu")), graphs.release(CARD), graphs.release()) == (False, True, False)
    assert (torch.cuda.memory_reserved(), graphs.held(CARD), first.is_live) == (before, 0, False)


@pytest.mark.parametrize(("times_its_size", "stays"), [(16, True), (15, False)])
def test_a_pool_stays_only_where_it_is_small_beside_the_free_memory(x, times_its_size, stays, monkeypatch):
    graph = graphs.capture(CARD, lambda: [x + 1], [x])
    monkeypatch.setattr(graphs, "free_memory", lambda _: times_its_size * graphs.held(CARD))
    graphs.trim()
    assert graph.is_live == stays


def test_their_number_is_bounded(x, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_GRAPHS", 3)
    made = [graphs.capture(CARD, lambda: [x + 1], [x]) for _ in range(5)]
    assert [graph.is_live for graph in made] == [False, False, False, True, True]
    made[3].retire()
    assert graphs.count() == 2
    made[4].retire()
    assert graphs.count() == 0


def test_under_cudas_own_allocator_the_driver_is_asked_for_the_memory(x, monkeypatch):
    simulated_gpu.require()
    trimmed, trim = [], driver.trim_graph_memory
    ops.group_norm(x, 2), graphs.capture(CARD, lambda: [x + 1], [x])
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "cudaMallocAsync")
    monkeypatch.setattr(driver, "trim_graph_memory", lambda card: trimmed.append(trim(card)))
    assert (graphs.release(), trimmed) == (True, [None])


def interrupt(x):
    raise KeyboardInterrupt


BREAKS = {
    "a read": lambda x: x.sum().item(),
    "an upload": lambda x: torch.ones(3).to(CARD),
    "a wait": lambda x: torch.cuda.synchronize(),
    "Ctrl+C": interrupt,
}


@pytest.mark.parametrize("tidies_up", [False, True], ids=["torch 2.7", "the newest"])
@pytest.mark.parametrize("fault", BREAKS.values(), ids=BREAKS)
def test_a_broken_capture_leaves_nothing_behind(x, fault, tidies_up, monkeypatch):
    monkeypatch.setattr(streams.state, "tidies_up", tidies_up)
    graphs.capture(CARD, lambda: [x + 1], [x]), graphs.release()
    before = torch.cuda.memory_reserved()
    graphs.capture(CARD, lambda: [x + 1], [x])
    with pytest.raises((RuntimeError, KeyboardInterrupt)):
        graphs.capture(CARD, lambda: [fault(x * 2)], [x])
    assert (torch.cuda.memory_reserved(), torch.cuda.current_stream().cuda_stream, graphs.count()) == (before, 0, 0)
    assert torch.randn(3, device=CARD).isfinite().all()
    assert torch.equal(*graphs.capture(CARD, lambda: [x + 1], [x]).replay([x]), x + 1)


def test_the_simulated_gpu_shows_each_step_of_the_recovery_to_be_needed(x, monkeypatch):
    simulated_gpu.require()
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="during capture"):  # noqa: PT012
        patch.setattr(graphs, "_recover", lambda *_: None)
        patch.setattr(torch_compat, "stop_allocating_to", lambda *_: None)
        graphs.capture(CARD, lambda: [(x * 2).sum().item()], [x])
    pool = graphs._pools[0]
    with pytest.raises(RuntimeError, match="outside graph capture"):
        torch.randn(3, device=CARD)
    with pytest.raises(RuntimeError, match="captures_underway"):
        torch.cuda.empty_cache()
    torch_compat.stop_allocating_to(0, pool.handle)
    graphs.release()
    assert simulated_gpu.card.idle.value > 0
    graphs._recover(pool, None)
    assert simulated_gpu.card.idle.value == 0


def test_the_simulated_gpu_catches_planted_faults(x):
    simulated_gpu.require()
    weight = torch.randn(8, 8, 3, 3, device=CARD)
    (first, _), (second, _) = captured(x, weight), captured(x, weight)
    assert first.outputs[0].isnan().all(), "a capture computes nothing"
    first.replay([x])
    assert first.outputs[0].isfinite().all()
    second.replay([x])
    assert first.outputs[0].isnan().all(), "the next replay overwrites a result that was not copied out"
    weight.data = weight.data.clone()
    with pytest.raises(RuntimeError, match="illegal memory access"):
        first.replay([x])
