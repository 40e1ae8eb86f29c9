"""A replayed step has the bits of a usual one, whatever changes between steps. It needs a real or simulated GPU."""

import contextlib
import copy
import gc
import pickle
import random
import sys
import threading
import weakref
from types import MethodType, SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional

from lib_patch import apply, remove
from lib_patch.patching import filters, replay
from lib_patch.patching.replay import captured_call, guard, pace, regions
from lib_patch.runtime import notices, torch_compat
from lib_patch.runtime.cuda import graphs
from lib_patch.runtime.cuda.errors import CudaError
from lib_patch.self_checks import on_card
from support import a1111_code, models, simulated_gpu, streams

pytestmark = [pytest.mark.gpu, pytest.mark.small_layers, pytest.mark.usefixtures("no_grad")]
CARD, WHOLE = torch.device("cuda", 0), "the whole step"
SETTLED = 4
"""The step that is the first to be replayed."""


@pytest.fixture(autouse=True)
def as_a1111(monkeypatch):
    for cls, forward in a1111_code.stand_ins_for_loras(monkeypatch, are_known=True).items():
        monkeypatch.setattr(cls, "forward", forward)
    attention = models.library("ldm", "attention").CrossAttention
    monkeypatch.setattr(attention, "forward", a1111_code.stand_in_for_sdp(monkeypatch))
    monkeypatch.setattr(a1111_code, "loaded_networks", [])
    yield
    graphs.release()


@pytest.fixture
def captures(monkeypatch):
    """Return a list that gets an entry for each capture."""
    made, capture = [], graphs.capture
    monkeypatch.setattr(graphs, "capture", lambda *args: made.append(None) or capture(*args))
    return made


class Twins:
    """A UNet that is replayed, and a copy that is not. ldm's makes its timestep's frequencies on the CPU."""

    def __init__(self, setting=True):
        model, _ = models.unet(model_channels=32, channel_mult=(1, 1), attention_resolutions=(2,))
        for block in model.modules():
            vars(block).update({"checkpoint": False} if hasattr(block, "checkpoint") else {})
        self.replayed, self.usual = self.both = [copy.deepcopy(model).to(CARD) for _ in range(2)]
        self.size, self.tokens, self.contexts, self.kept = (2, 4), 5, [], []
        apply(self.replayed, channels_last=True, replay=setting)
        apply(self.usual, channels_last=True, replay=False)

    def step(self, times=1):
        """Return how much of the last step was replayed."""
        for _ in range(times):
            inputs = [torch.randn(shape).to(CARD) for shape in ((1, 4, *self.size), 1, (1, self.tokens, 16))]
            with contextlib.ExitStack() as stack:
                for context in self.contexts:
                    stack.enter_context(context())
                self.kept.append([model(*inputs) for model in self.both])
            for ours, usual in self.kept[-3:]:
                assert (ours.dtype, ours.stride(), torch.equal(ours, usual)) == (usual.dtype, usual.stride(), True)
        return replay.describe(self.replayed)

    def change(self, edit, name=""):
        for model in self.both:
            edit(model.get_submodule(name))


@pytest.fixture
def twins():
    return Twins()


BLOCK, CONV = "middle_block.1.transformer_blocks.0", "middle_block.0.in_layers.2"


def on(name, edit):
    return lambda twins, _: twins.change(edit, name)


def other_filters(conv):
    return conv.weight.flip(0).contiguous()


def with_a_lora(twins, _):
    """The LoRA is merged only when each layer next runs."""
    loaded = a1111_code.loaded_networks
    if loaded:
        loaded[0].multiplier += 0.01
    else:
        loaded.append(SimpleNamespace(multiplier=1.02))


def reordered(block):
    block._modules["1"] = block._modules.pop("1")


def renamed(block):
    """The module's values stay the same objects in the same order."""
    block.spare = torch.tanh
    yield
    block.forward = vars(block).pop("spare")


def toggled(context):
    return lambda twins, _: (twins.contexts.remove if context in twins.contexts else twins.contexts.append)(context)


def doubled(owner, name):
    return lambda _, patch: patch.setattr(owner(), name, models.doubled(getattr(owner(), name)))


def hypernetwork(_, patch):
    patch.setattr(a1111_code.hypernetwork, "apply_hypernetworks", lambda _, x: (x * 2, x))
    a1111_code.shared.loaded_hypernetworks.append("one")


def global_hook():
    return nn.modules.module.register_module_forward_hook(
        lambda layer, _, y: y * 1.01 if type(y) is torch.Tensor else y
    )


CHANGES = {  # each kind of thing that known code reads
    "a write to a weight": on(f"{BLOCK}.attn1.to_q", lambda layer: layer.weight.data.mul_(1.1)),
    "a write to a filter": on(CONV, lambda conv: conv.weight.mul_(1.1)),
    "a weight's data": on(f"{BLOCK}.ff.net.2", lambda layer: setattr(layer.weight, "data", layer.weight.flip(0))),
    "a weight's strides": on(f"{BLOCK}.attn1.to_v", lambda layer: setattr(layer.weight, "data", layer.weight.data.T)),
    "a new parameter": on(CONV, lambda conv: setattr(conv, "weight", nn.Parameter(other_filters(conv)))),
    "a new bias": on(f"{BLOCK}.attn2.to_v", lambda layer: setattr(layer, "bias", nn.Parameter(layer.weight[:, 0] + 1))),
    "a tied weight": on(f"{BLOCK}.attn1", lambda attention: setattr(attention.to_k, "weight", attention.to_q.weight)),
    "a look at the weights": on("", lambda model: model.state_dict()),
    "a trip to RAM": on("", lambda model: model.cpu().cuda()),
    "a LoRA": with_a_lora,
    "eps": on("out.0", lambda norm: setattr(norm, "eps", norm.eps * 30)),
    "padding": on(CONV, lambda conv: setattr(conv, "padding_mode", "circular")),
    "heads": on(f"{BLOCK}.attn1", lambda attention: setattr(attention, "heads", 6 - attention.heads)),
    "a hook": on(f"{BLOCK}.attn2", models.EDITS["hook"]),
    "a hook before": on(f"{BLOCK}.attn1.to_out.0", models.EDITS["pre-hook"]),
    "a hook on the time": on("time_embed", models.EDITS["hook"]),
    "a forward": on(f"{BLOCK}.ff", models.EDITS["forward"]),
    "a child": on("out", lambda out: out.__setitem__(1, nn.Tanh())),
    "a class": on("time_embed.1", lambda layer: setattr(layer, "__class__", nn.Sigmoid)),
    "the children's order": on("middle_block", reordered),
    "a class's method": doubled(lambda: nn.SiLU, "forward"),
    "a function of torch's": doubled(lambda: functional, "scaled_dot_product_attention"),
    "a function that a rule skips": doubled(lambda: functional, "gelu"),
    "a method of tensors": doubled(lambda: torch.Tensor, "float"),
    "a global name": doubled(lambda: models.library("ldm", "diffusionmodules.openaimodel"), "timestep_embedding"),
    "a function's defaults": lambda _, patch: patch.setattr(
        models.library("ldm", "diffusionmodules.util").timestep_embedding, "__defaults__", (100, False)
    ),
    "a hypernetwork": hypernetwork,
    "a hook on every module": toggled(global_hook),
    "autocast": toggled(lambda: torch.autocast("cuda")),
    "inference mode": toggled(torch.inference_mode),
    "the picture's size": lambda twins, _: setattr(twins, "size", twins.size[::-1]),
    "the prompt's length": lambda twins, _: setattr(twins, "tokens", 12 - twins.tokens),
    "the memory is needed": lambda *_: graphs.release(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_reaches_the_next_step(name, twins, monkeypatch):
    assert twins.step(SETTLED) == WHOLE
    CHANGES[name](twins, monkeypatch)
    twins.step()
    assert not notices.standing()


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(2, 30))])
def test_random_changes_between_steps(seed, twins, monkeypatch):
    monkeypatch.setattr(regions, "LONGEST_PAUSE", 2)
    chance, replayed = random.Random(seed), 0
    for _ in range(4):
        with pytest.MonkeyPatch.context() as patch:
            for name in chance.sample(sorted(CHANGES), 2):
                CHANGES[name](twins, patch)
                for _ in range(chance.choice((1, 5))):
                    replayed += not twins.step().startswith("none")
        a1111_code.shared.loaded_hypernetworks.clear()
        twins.contexts.clear()
    assert replayed or seed > 1
    assert not notices.standing()


FAULTS = {  # what is left out, and the change that then goes unseen
    "the objects": (guard.Guard, "_objects_hold", "a hook"),
    "the LoRAs": (guard.Guard, "_objects_hold", "a LoRA"),
    "the weights": (guard.Guard, "_tensors_hold", "a weight's data"),
}


@pytest.mark.parametrize(("owner", "part", "change"), FAULTS.values(), ids=FAULTS)
def test_a_guard_that_is_left_out_is_caught(owner, part, change, twins, monkeypatch):
    simulated_gpu.require()  # a real card would read freed memory
    monkeypatch.setattr(owner, part, lambda *_: True)
    assert twins.step(SETTLED) == WHOLE
    CHANGES[change](twins, monkeypatch)
    with pytest.raises((AssertionError, RuntimeError), match=r"False|illegal memory access"):
        twins.step()


def test_a_result_that_is_not_copied_out_is_caught(twins, monkeypatch):
    twins.change(lambda model: setattr(model, "forward", MethodType(controlled, model)))
    twins.step(SETTLED - 1)
    own = graphs.Graph.replay
    monkeypatch.setattr(graphs.Graph, "replay", lambda graph, tensors: own(graph, tensors) and graph.outputs)
    with pytest.raises(AssertionError):
        twins.step()


def test_a_layers_new_state_reaches_the_next_step(twins):
    assert twins.step(SETTLED) == WHOLE
    for model in twins.both:
        apply(model.out[0], backend="naive")  # which changes nothing on the norm but its state
    assert twins.step() != WHOLE


def test_a_renamed_attribute_and_an_option_of_the_host(twins):
    steps = [renamed(model.time_embed[1]) for model in twins.both]
    [next(each) for each in steps]
    assert twins.step(SETTLED) == WHOLE
    [next(each, None) for each in steps]
    assert twins.step(SETTLED + 1) == WHOLE
    a1111_code.shared.opts.lora_functional = True
    assert twins.step().startswith("none")


def test_each_of_torchs_settings_has_its_own_graph(twins):
    assert twins.step(SETTLED) == WHOLE
    backends = torch.backends
    for owner, name in (
        (backends.cudnn, "allow_tf32"),
        (backends.cuda.matmul, "allow_fp16_reduced_precision_reduction"),
    ):
        setattr(owner, name, not getattr(owner, name))
        try:
            assert twins.step().startswith("none")
        finally:
            setattr(owner, name, not getattr(owner, name))
    assert twins.step() == WHOLE


def test_a_replay_runs_no_python_of_the_models(twins, captures):
    twins.step(SETTLED)
    twins.change(lambda norm: setattr(norm, "eps", float(str(norm.eps))), "out.0")  # an equal number is no change
    files, inputs = set(), [torch.zeros(shape, device=CARD) for shape in ((1, 4, 2, 4), 1, (1, 5, 16))]
    sys.settrace(lambda frame, *_: files.add(frame.f_globals["__name__"]))
    try:
        twins.replayed(*inputs)
    finally:
        sys.settrace(None)
    assert (len(captures), [name for name in files if name.startswith("ldm") or ".rules." in name]) == (1, [])


def controlled(self, x, steps, context):
    """This imitates the ControlNet extension's forward, which also writes to a block's result."""
    embedding, skips = self.time_embed(steps[:, None].expand(-1, 32)), []
    for block in self.input_blocks:
        skips.append(x := block(x, embedding, context))
    x = self.middle_block(x, embedding, context).add_(1)
    for block in self.output_blocks:
        x = block(torch.cat([x, skips.pop()], 1), embedding, context)
    return self.out(x)


def test_blocks_are_replayed_under_another_forward_and_beside_a_hook(twins):
    twins.change(lambda model: setattr(model, "forward", MethodType(controlled, model)))
    assert twins.step(SETTLED).startswith("9 of 9 blocks")
    seen = []
    twins.replayed.get_submodule(f"{BLOCK}.attn1").register_forward_hook(lambda *_: seen.append(None))
    assert twins.step(SETTLED) == f"8 of 9 blocks, because FastNorm does not know <lambda> in {__name__}"
    assert len(seen) == SETTLED


def test_what_changes_at_every_step_is_never_captured(twins, captures):
    for step in range(14):
        twins.change(lambda norm: setattr(norm, "eps", 1 / (10 + step)), "middle_block.1.norm")  # noqa: B023
        said = twins.step()
    assert (said, len(captures)) == ("8 of 9 blocks, because something that it reads keeps changing", 8)


def test_memory_that_is_needed_at_every_step_is_seldom_taken(twins, captures):
    totals = {(twins.step(), graphs.release(), len(captures))[2] for _ in range(24)}
    assert len(totals) <= 8


def test_a_graph_that_has_paid_is_captured_again_at_once(twins, monkeypatch):
    monkeypatch.setattr(regions, "PAID_AFTER", 1)
    twins.step(SETTLED), graphs.release()
    assert twins.step(2) == WHOLE


def test_two_prompts_a_step_and_a_weight_that_is_looked_at(twins, captures):
    """diffusers' `model.dtype` looks at the first filter."""
    for _ in range(SETTLED + 1):
        for twins.tokens in (5, 7):
            assert next(twins.replayed.input_blocks.parameters()).is_contiguous()
            said = twins.step()
    assert (said, len(captures), filters.peek(twins.replayed.out[2]).is_contiguous()) == (WHOLE, 2, False)


def test_fp8_weights_are_replayed_and_offloaded_ones_are_not(twins):
    twins.contexts.append(lambda: torch.autocast("cuda"))
    twins.change(lambda conv: conv.to(torch.float8_e4m3fn), CONV)
    assert twins.step(SETTLED) == WHOLE
    for model in twins.both:
        model.time_embed.cpu().register_forward_pre_hook(lambda layer, _: layer.cuda() and None)
        model.time_embed.register_forward_hook(lambda layer, *_: layer.cpu() and None)
    assert twins.step(3).endswith("because some of its weights are offloaded")


ENDS = {
    "the toggle": remove,
    "replay=False": lambda model: apply(model, replay=False),
    "a move": lambda model: nn.Sequential(model).cpu(),
    "its last reference": lambda model: None,
}


@pytest.mark.parametrize("end", ENDS)
def test_the_memory_is_given_back_at_once(end, twins):
    twins.step(SETTLED)
    assert graphs.held(CARD) > 0
    with graphs.without_collector():
        ENDS[end](twins.replayed)
        if "reference" in end:
            weight = weakref.ref(twins.replayed.out[0].weight)
            twins.replayed = twins.both = None
            assert weight() is None
        assert graphs.held(CARD) == 0


def test_memory_is_flat(twins, monkeypatch):
    simulated_gpu.require()
    monkeypatch.setattr(regions, "PAID_AFTER", 1)
    used = []
    for _ in range(3):
        twins.change(lambda conv: setattr(conv, "weight", nn.Parameter(other_filters(conv))), CONV)
        assert twins.step(SETTLED) == WHOLE
        twins.kept.clear(), gc.collect()
        used.append((simulated_gpu.card.used.value, graphs.count()))
    assert used[1:] == used[:-1]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model.cpu())).cuda()])
def test_a_copy_replays_its_own_weights(clone, twins):
    twins.step(SETTLED)
    twins.replayed, _ = twins.both = clone(twins.replayed), twins.usual
    twins.change(lambda norm: norm.weight.mul_(2), "out.0")
    assert twins.step(SETTLED) == WHOLE


DOUBTS = {
    "other bits": (captured_call, "_bits", lambda x: torch.rand(3), "did not give the bits"),
    "a broken capture": (
        captured_call.Uploads,
        "__torch_function__",
        lambda _, f, __, a=(), k=None: f(*a, **k or {}),
        "capture",
    ),
}


@pytest.mark.parametrize(("owner", "name", "fault", "words"), DOUBTS.values(), ids=DOUBTS)
def test_a_doubt_turns_replay_off_with_one_line(owner, name, fault, words, twins, monkeypatch, caplog):
    monkeypatch.setattr(owner, name, fault)
    said = twins.step(SETTLED + 1)
    (line,) = caplog.messages
    assert (words in said, words in line, said.startswith("none"), graphs.count()) == (True, True, True, 0)


def test_a_full_card_and_ctrl_c_in_a_capture(twins, monkeypatch):
    def failing(error):
        def clone(x):
            if torch.cuda.is_current_stream_capturing():
                raise error
            return own(x)

        return clone

    own = captured_call._tensors_among
    monkeypatch.setattr(regions, "LONGEST_PAUSE", 0)
    twins.step(2)
    with monkeypatch.context() as patch:
        patch.setattr(captured_call, "_tensors_among", failing(KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            twins.step()
        patch.setattr(captured_call, "_tensors_among", failing(torch.cuda.OutOfMemoryError))
        assert twins.step() == "none, because the card has no memory to spare"
    assert (twins.step(3), notices.standing()) == (WHOLE, {})


def test_another_thread_may_look_and_release_at_any_time(twins, monkeypatch):
    def disturb():
        while not is_done.wait(0.03):
            twins.replayed.out.state_dict(), graphs.release()

    monkeypatch.setattr(regions, "LONGEST_PAUSE", 1)
    is_done, other = threading.Event(), threading.Thread(target=disturb)
    other.start()
    try:
        twins.step(10)
    finally:
        is_done.set(), other.join()
    assert not notices.standing()


@pytest.mark.parametrize(
    ("card", "replayed", "free", "verdict"),
    [
        (1.0, 0.5, 2**33, WHOLE),
        (2.0, 0.5, 2**33, "none, because the card does not wait for the processor"),
        (1.0, 1.0, 2**33, "none, because replaying was no faster on this card"),
        (1.0, 0.5, 2**28, "none, because the card has no memory to spare"),
    ],
)
def test_auto(card, replayed, free, verdict, monkeypatch):
    """The host takes a second for a usual step."""

    def timed(step):
        result, _, _ = own(step)
        return (result, 0.1, replayed) if graphs.count() else (result, 1.0, card)

    own, twins = pace._timed, Twins(None)
    monkeypatch.setattr(pace, "_timed", timed)
    monkeypatch.setattr(graphs, "free_memory", lambda _: free)
    assert twins.step(SETTLED + pace.SAMPLES + 2) == verdict
    assert graphs.count() == (verdict == WHOLE)


def test_what_replay_steps_aside_for(twins):
    for context, words in (
        (torch.enable_grad, "gradients"),
        (lambda: torch.device("cpu"), "following"),
        (lambda: on_a_stream(torch.cuda.Stream()), "stream"),
    ):
        twins.contexts = [context]
        assert words in twins.step()
    twins.contexts = []
    twins.replayed.middle_block[0].out_layers[2].train().p = 1e-30
    assert "training mode" in twins.step(2)


@contextlib.contextmanager
def on_a_stream(stream):
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        yield
    stream.synchronize()


def test_the_self_check_fails_where_torch_does_not_recover(monkeypatch):
    on_card.compare(CARD, replay.CHECK)
    simulated_gpu.require()
    with monkeypatch.context() as patch, pytest.raises(CudaError, match="not given back"):  # noqa: PT012
        patch.setattr(torch_compat, "has_idle_memory", lambda _: False)
        on_card.compare(CARD, replay.CHECK)
    for pool in [*streams._users]:
        torch_compat.release_pool(0, pool)
    torch.cuda.empty_cache()


@pytest.mark.parametrize("with_lora", [False, True])
def test_diffusers(with_lora, monkeypatch):
    from diffusers import UNet2DConditionModel
    from peft import LoraConfig

    monkeypatch.undo()
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    usual = UNet2DConditionModel(block_out_channels=[32], layers_per_block=1, cross_attention_dim=16, **blocks)
    if with_lora:
        usual.add_adapter(LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))
    ours = copy.deepcopy(usual.to(CARD, torch.half).eval())
    apply(ours, replay=True), apply(usual, replay=False)

    def steps(count, timestep=lambda n: torch.tensor(n, device=CARD), **options):
        for n in range(count):
            x, context = (torch.randn(shape).to(CARD, ours.dtype) for shape in ((1, 4, 2, 2), (1, 3, 16)))
            first, second = (model(x, timestep(n), context, **options) for model in (ours, usual))
            assert (type(first), torch.equal(first[0], second[0])) == (type(second), True)
        return replay.describe(ours)

    assert steps(SETTLED + 3) == WHOLE
    if with_lora:
        assert steps(SETTLED, cross_attention_kwargs={"scale": 0.5}, return_dict=False) == WHOLE
        ours.disable_adapters(), usual.disable_adapters()
        assert steps(1).startswith("none")
    else:
        assert steps(2 * SETTLED, timestep=float).startswith("3 of 3 blocks")
