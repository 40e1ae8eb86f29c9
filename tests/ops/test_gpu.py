"""What only a real card can show. test_group_norm.py runs the group norm cases there too."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lib_patch
from lib_patch.cli.bench import group_norm as bench_norm
from lib_patch.measure import peak
from support import models
from support.reference import LAYOUTS, assert_near, channels_last, check_huge_tensor, reference

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_grad")]
norm = functools.partial(lib_patch.ops.group_norm, backend="cuda")
each_path = pytest.mark.parametrize("shape", [(2, 1280, 8, 8), (2, 320, 64, 64)], ids=["whole", "split"])


def sample(shape, device="cuda"):
    return channels_last(torch.randn(shape, device=device, dtype=torch.float16))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", bench_norm.SHAPES, ids=str)
def test_sd_shapes(layout, shape):
    x, add = layout(sample(shape) + 3), sample(shape[:2])
    y = norm(x, 32, add[0], add[-1], add=add, act="silu")
    assert_near(y, reference(x, 32, add[0], add[-1], add=add, act="silu"))
    assert all(torch.equal(norm(x, 32, add[0], add[-1], add=add, act="silu"), y) for _ in range(20))


@each_path
def test_follows_the_current_stream_without_waiting(shape):
    x, late = sample(shape), sample(shape)
    expected = norm(late, 32)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        norm(x, 32)  # fills this stream's memory pool
        torch.cuda._sleep(10**9)
        y = norm(x.copy_(late), 32)
        assert not stream.query()
    stream.synchronize()
    assert torch.equal(y, expected)


@each_path
def test_cuda_graph(shape):
    x, other = sample(shape), sample(shape)
    expected = norm(other, 32)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = norm(x, 32)
    x.copy_(other)
    graph.replay()
    assert torch.equal(y, expected)


@each_path
def test_new_threads(shape):
    x = sample(shape)
    expected = norm(x, 32)
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(y, expected) for y in pool.map(lambda _: norm(x, 32), range(20)))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
def test_second_card():
    x = sample((2, 320, 64, 64), "cuda:1")
    assert_near(norm(x, 32), reference(x, 32))
    assert torch.cuda.current_device() == 0


@models.each_model
def test_models_under_autocast(build):
    model, inputs = build()
    expected = model(*inputs)
    model, inputs = model.cuda().half(), [tensor.cuda() for tensor in inputs]
    with torch.autocast("cuda"):
        stock = model(*inputs)
        lib_patch.apply(model, backend="cuda")
        ours = model(*inputs)
    assert ours.dtype == stock.dtype
    assert (ours.cpu() - expected).norm() < 1.5 * (stock.cpu() - expected).norm()


def test_peak_memory_is_little_more_than_the_output():
    x = sample((2, 320, 64, 64))
    assert x.nbytes <= peak.on_device(lambda: norm(x, 32), x.device) < 1.25 * x.nbytes


@pytest.mark.full
@pytest.mark.parametrize("layout", LAYOUTS)
def test_more_than_2_to_the_31_elements(layout):
    if torch.cuda.get_device_properties(0).total_memory < 11e9:
        pytest.skip("needs a card with 12 GB")
    with torch.device("cuda"):
        check_huge_tensor(norm, layout)
