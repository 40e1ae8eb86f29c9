"""The choice between whole, strips, parking and a refusal, and what each of them takes."""

import dataclasses
import gc
import math
import random

import pytest
import torch

from lib_patch import apply, record, remove, runner
from lib_patch.record import ladder
from lib_patch.record.plan import execution
from lib_patch.runtime import parking, shortage, torch_compat
from support import device as doubles
from support import models, simulated_gpu, vaes

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("ignore")]
WHOLE, BY_SAMPLES, STRIPS, PARKED, THIN = ladder.RUNGS
THIN_ON_A_CPU = dataclasses.replace(THIN, parks=False)


def tall(device="cpu", samples=1, part="Decoder", rows=64):
    model = models.vae(part, ch_mult=(1, 2, 2, 2))[0].to(device)
    shape = (4, rows, 2) if part == "Decoder" else (3, 8 * rows, 16)
    return model, torch.randn(samples, *shape, device=device)


@pytest.fixture
def tried(monkeypatch):
    """The rung of each plan that began to run."""

    def run(self, *arguments, own=execution.Execution.run):
        found.append(self._plan.nodes[-1].options.rung)
        return own(self, *arguments)

    found = []
    monkeypatch.setattr(execution.Execution, "run", run)
    return found


def leave(monkeypatch, free, most=math.inf, ram=math.inf, device="cpu"):
    rooms = {"cpu": shortage.Room(ram, ram, "the RAM"), device: shortage.Room(free, most, "the limit")}
    monkeypatch.setattr(shortage, "room", lambda place: rooms[place.type])


def run_out_unless_recorded(*_):
    if not torch_compat.in_recorder():
        raise MemoryError


def fail(monkeypatch, error, when):
    def make(self, step, *rest, own=execution.Execution._make):
        if step.node.inputs and when(step.node.options.rung):
            raise error
        return own(self, step, *rest)

    monkeypatch.setattr(execution.Execution, "_make", make)


@pytest.mark.parametrize(("share", "rung"), [(1.3, WHOLE), (1.2, BY_SAMPLES), (0.6, STRIPS), (0, THIN_ON_A_CPU)])
def test_the_fastest_rung_that_fits_is_the_only_one_tried(share, rung, tried, monkeypatch):
    model, x = tall(samples=2, rows=32)
    apply(model)
    expected = model(x)
    leave(monkeypatch, share * runner.last_run(model).bytes)
    models.assert_same(model(x), expected)
    assert tried == [WHOLE, rung]


@pytest.mark.parametrize("limit", ["MOST_ELEMENTS", "MOST_BYTES"])
def test_a_huge_tensor_means_strips_whatever_is_free(limit, tried, monkeypatch):
    model, x = tall(rows=16)
    apply(model)
    monkeypatch.setattr(ladder, limit, 64 * 128 * 16 * (4 if limit == "MOST_BYTES" else 1) - 1)
    model(x)
    assert tried == [STRIPS]


def test_after_running_out_it_steps_down_one_rung_and_in_the_end_gives_the_cause(tried, monkeypatch):
    model, x = tall(rows=8)
    expected, failing = model(x), {0}
    apply(model)
    fail(monkeypatch, RuntimeError("std::bad_alloc"), lambda rung: rung.rows in failing)
    models.assert_same(model(x), expected)
    failing.add(32)
    models.assert_same(model(x), expected)
    failing.add(8)
    models.assert_same(model(x), expected)
    assert [rung.rows for rung in tried] == [0, 32, 0, 32, 8, 0, 32, 8]
    assert runner.last_run(model).why_not == "the record ran out of memory"
    model.conv_out.register_forward_hook(run_out_unless_recorded)
    with pytest.raises(torch.cuda.OutOfMemoryError, match=r"at 16 x 64, even in strips .*bad_alloc.* \d+ MB free"):
        model(x)
    assert "out of memory" in runner.last_run(model).why_not
    apply(model, low_memory=False)
    with pytest.raises(RuntimeError, match=r"^std::bad_alloc"):
        model(x)


def test_an_error_that_only_may_mean_memory_ends_in_stocks_steps(tried, monkeypatch):
    model, x = tall(rows=8)
    apply(model)
    fail(monkeypatch, RuntimeError("GET was unable to find an engine to execute this computation"), lambda _: True)
    models.assert_as_stock(model, [x])
    assert [rung.rows for rung in tried[:3]] == [0, 32, 8]


@pytest.mark.parametrize("rows", [64, 20000])
def test_what_cannot_fit_is_refused_before_any_work(rows, tried, monkeypatch):
    model, x = tall(rows=rows)
    apply(model)
    leave(monkeypatch, 2e6, 2e6)
    planned = []
    monkeypatch.setattr(ladder, "Plan", lambda *a, own=ladder.Plan: planned.append(a[1].rows) or own(*a))
    with pytest.raises(torch.cuda.OutOfMemoryError, match=rf"16 x {8 * rows}.* \d+ MB, and the limit has 2 MB free"):
        model(x)
    assert (tried, any(planned)) == ([], False)


def test_the_host_makes_room_before_a_refusal(monkeypatch):
    model, x = tall(rows=8)
    expected = model(x)
    apply(model)
    leave(monkeypatch, 1, 1)
    runner.state_of(model).make_room = lambda _: leave(monkeypatch, math.inf)
    models.assert_same(model(x), expected)


def test_the_host_is_asked_only_if_no_strips_fit_and_only_for_what_they_need(tried, monkeypatch):
    (model, x), asked = tall(rows=32), []
    apply(model)
    runner.state_of(model).make_room = lambda size: [asked.append(size), leave(monkeypatch, math.inf)]
    leave(monkeypatch, 1)
    model(x)
    leave(monkeypatch, *asked)
    model(x)
    assert (asked, tried) == ([ladder.MARGIN * runner.last_run(model).bytes], [WHOLE, THIN_ON_A_CPU])


def test_a_batch_that_only_our_estimate_let_through_goes_by_samples(monkeypatch):
    (model, x), batches = tall(samples=3, rows=4), []
    expected = model(x)
    apply(model)
    runner.state_of(model).make_room = lambda _: None
    fail(monkeypatch, RuntimeError("a fault of ours"), lambda _: True)
    model.conv_in.register_forward_pre_hook(
        lambda _, x: None if torch_compat.in_recorder() else batches.append(len(x[0]))
    )
    models.assert_same(model(x), expected)
    assert batches == [1, 1, 1]


def test_progress_rises_once_although_a_hook_asks_for_values():
    (model, x), seen = tall(rows=8), []
    model.mid.attn_1.register_forward_hook(lambda _, __, y: y.roll(0))
    apply(model, progress=seen.append)
    model(x)
    assert (seen == sorted(seen), seen.count(1), len(seen) > 20) == (True, 1, True)


@pytest.mark.parametrize("low_memory", [False, True])
def test_progress_rises_to_one_and_its_error_stops_the_decode(low_memory):
    def stop(done):
        seen.append(done)
        if done > 0.5:
            raise RuntimeError("out of memory, or of patience")

    (model, x), seen = tall(samples=2, rows=8), []
    apply(model, low_memory=low_memory, progress=seen.append)
    model(x)
    assert seen == sorted(seen)
    assert (len(seen) > 20, seen[-1]) == (True, 1)
    seen.clear()
    apply(model, low_memory=low_memory, progress=stop)
    with pytest.raises(RuntimeError, match=r"^out of memory, or of patience"):
        model(x)
    assert (seen == sorted(seen), seen[-2] <= 0.5) == (True, True)
    remove(model)
    assert runner.state_of(model).progress is None
    with pytest.raises(TypeError, match="progress"):
        apply(model, progress=True)


@pytest.mark.parametrize("part", ["encoder", "decoder"])
@pytest.mark.parametrize("name", ["none", "PEFT's adapters", "fused QKV"])
def test_attention_is_parked_too(part, name):
    vae, peaks = vaes.in_diffusers((1,)), []
    vaes.CHANGES[name](vae)
    model = getattr(vae, part)
    for rows in (48, 96):
        x, outcome = torch.randn(1, model.conv_in.in_channels, rows, 6), record.Outcome()
        y = record.run(lambda: model(x), record.Options(rung=record.Rung(rows=2, parks=True)), outcome)  # noqa: B023
        models.assert_same(y, model(x))
        peaks.append(outcome.bytes - y.nbytes)
    assert peaks[1] <= peaks[0] * 1.05


@pytest.mark.gpu
@pytest.mark.parametrize("part", ["Encoder", "Decoder"])
@pytest.mark.parametrize("mode", ["zeros", "circular"])
@pytest.mark.parametrize("backend_name", ["auto", "naive"])
def test_a_card_parks_only_what_does_not_fit(part, mode, backend_name, tried, monkeypatch):
    model, x = tall("cuda", part=part, rows=48)
    x, parked = x.repeat(1, 1, 1, 4), []
    models.pad_with(model, mode)
    monkeypatch.setattr(parking, "BLOCK", 2**19 + 256)  # so that strips lie across blocks
    monkeypatch.setattr(parking, "MOST_PINNED", 2**21)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = model(x)
        apply(model, low_memory=True, backend=backend_name)
        model(x)
        in_strips = runner.last_run(model).bytes
        for share in (0.9, 0.1):
            leave(monkeypatch, expected.nbytes + ladder.MARGIN * (share * in_strips - expected.nbytes), device="cuda")
            assert (model(x) - expected).abs().max() < 0.01 * vaes.LEVEL
            run = runner.last_run(model)
            assert (run.rung, run.bytes <= 0.9 * in_strips, doubles.pinned) == ("parked", True, {})
            parked.append(run.parked)
    assert tried == [STRIPS, PARKED, THIN]
    assert 2 * parked[0] < parked[1] < in_strips
    leave(monkeypatch, 1, 0.3 * in_strips, ram=1000, device="cuda")
    with pytest.raises(torch.cuda.OutOfMemoryError, match="the RAM has 0 MB free"):
        model(x)


@pytest.mark.gpu
@pytest.mark.parametrize("foreseen", [True, False])
def test_a_decode_that_stock_has_no_room_for(foreseen, monkeypatch):
    if not vars(simulated_gpu.card):
        pytest.skip("it fills the simulated GPU")
    model, x = tall("cuda", rows=32)
    model, x = model.half(), x.half().repeat(1, 1, 1, 4)
    gc.collect()  # or an earlier test's error could free its tensors in the middle of this one
    expected, before = model(x), simulated_gpu.card.used.value
    monkeypatch.setattr(simulated_gpu.card.cap, "value", before + 250 * expected[0, 0].numel())
    with pytest.raises(torch.cuda.OutOfMemoryError):
        model(x)
    apply(model)
    if not foreseen:
        leave(monkeypatch, math.inf, device="cuda")
    for bytes_a_pixel, rungs in ((250, ("strips", "parked")), (100, ("parked",))):
        simulated_gpu.card.cap.value = before + bytes_a_pixel * expected[0, 0].numel()
        assert (model(x).cpu() - expected.cpu()).abs().float().mean() < 0.2 * vaes.LEVEL
        assert runner.last_run(model).rung in rungs
    simulated_gpu.card.cap.value = before + 5 * expected[0, 0].numel()
    with pytest.raises(torch.cuda.OutOfMemoryError, match="at 64 x 256, even in strips"):
        model(x)
    assert simulated_gpu.card.used.value < before + 1000


class Products(torch_compat.TorchDispatchMode):
    """The names of the products that a card is given, and the shapes of their inputs."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if (name := function.overloadpacket.__name__) in ("convolution", "conv2d", "addmm", "mm", "linear"):
            self.seen.add((name, args[0].shape))
        return function(*args, **(kwargs or {}))


@pytest.mark.gpu
def test_an_upscaler_gives_a_card_that_tunes_the_same_shapes_for_all_pictures(monkeypatch):
    model, shapes = torch.nn.Conv2d(3, 4, 3, padding=1).cuda(), []
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    for size in ((20, 30), (45, 41)):
        with Products() as products:
            runner.upscale(model, model, torch.rand(1, 3, *size, device="cuda"))
        shapes.append({shape for _, shape in products.seen if shape[1] == 3})
    assert (shapes[0], len(shapes[0])) == (shapes[1], 1)


@pytest.mark.gpu
@pytest.mark.skipif(torch.__version__ < "2.7", reason="this torch has no such switch")
@pytest.mark.parametrize("sums_in_fp16", [False, True])
def test_a_convolution_is_no_matrix_product_where_those_sum_in_fp16(sums_in_fp16, request):
    """ComfyUI's --fast turns that on, and stock's convolutions still sum in float32."""
    model, x = torch.nn.Conv2d(8, 8, 1).cuda().half(), torch.rand(1, 8, 4, 4, device="cuda").half()
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False))
    torch.backends.cuda.matmul.allow_fp16_accumulation = sums_in_fp16
    with Products() as products:
        record.run(lambda: model(x), record.Options(channels_last=True))
    assert {name.startswith("conv") for name, _ in products.seen} == {sums_in_fp16}


@pytest.mark.gpu
def test_the_ram_does_not_crumble_as_strips_of_many_sizes_come_and_go(monkeypatch):
    monkeypatch.setattr(parking, "BLOCK", 2**16)
    lot, pick = parking.StreamedLot(torch.device("cuda", 0), 2**20, 0), random.Random(0)
    for key in range(600):
        lot.store(key, torch.full((pick.randrange(1, 3000),), float(key), device="cuda"))
        lot.wait(key)
        if len(lot.stored) > 20:
            x = lot.load(old := pick.choice([*lot.stored]))
            lot.wait(old)
            assert x.unique().tolist() == [old]
            lot.forget(old)
    assert sum(len(spans) for _, spans in lot.stored.values()) < 40
    lot.close()


@pytest.mark.gpu
def test_a_strip_is_not_read_or_overwritten_while_its_copy_is_queued():
    if vars(simulated_gpu.card):
        pytest.skip("tests/runtime/test_parking.py has this for the simulated GPU")
    lot, strips = parking.StreamedLot(torch.device("cuda", 0), 2**25, 2**40), []
    for key in range(8):
        torch.cuda._sleep(10**7)
        lot.store(key, torch.full((2**23,), key, device="cuda", dtype=torch.float32))
        lot.wait(key)
        torch.full((2**23,), -1.0, device="cuda")
        strips.append(lot.load(key))
        lot.wait(key)
        strips[-1] = strips[-1].mean()
        lot.forget(key)
    (block,) = lot._pinned
    assert block.is_pinned()
    lot.close()
    assert (torch.stack(strips).tolist(), block.is_pinned()) == ([*range(8)], False)
