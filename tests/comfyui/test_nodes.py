"""The nodes and the switch, on a stand-in for ComfyUI. tests/host runs them in a real one."""

import copy
import functools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lib_patch import runner
from lib_patch.ops.group_norm import GROUP_NORM
from lib_patch.patching import walk
from support import fake_comfy, models
from support.fake_comfy import Upscaler

close = functools.partial(assert_close, atol=1e-4, rtol=1e-4)


@pytest.fixture
def unstarted(monkeypatch, tmp_path):
    with fake_comfy.installed(monkeypatch, tmp_path) as host:
        yield host


@pytest.fixture
def comfy(unstarted):
    unstarted.start()
    return unstarted


class EditsItsInput(nn.Module):
    """Like RCAN, which also looks at the whole picture."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 3, padding=1)

    def forward(self, x):
        x *= 255
        return self.conv(x) / 255 + 0 * x.median()


def upscale(comfy, upscaler, image, seamless=False):
    return comfy.node("FastNormUpscale", upscale_model=upscaler, image=image, seamless=seamless)


class TestUpscale:
    def test_only_its_patcher_moves_an_upscaler(self, comfy):
        upscaler, image = Upscaler(), torch.rand(1, 9, 12, 3)
        upscaler.to = upscaler.model.to = mock.Mock(side_effect=AssertionError)
        close(upscale(comfy, upscaler, image), comfy.Upscale.execute(upscaler, image)[0])
        assert [call.args[0] for call in comfy.management.load_models_gpu.call_args_list] == [[upscaler.patcher]] * 2
        assert comfy.line() == "36 x 27, with no tiles"

    @pytest.mark.parametrize(("count", "channels"), [(2, 1), (0, 3)])
    def test_the_result_has_stocks_form(self, comfy, count, channels):
        comfy.management.intermediate_dtype.return_value = torch.float16
        upscaler = Upscaler(nn.Conv2d(channels, channels, 3, padding=1), 1, channels)
        y = upscale(comfy, upscaler, torch.rand(count, 5, 6, channels))
        assert (y.shape, y.dtype) == ((count, 5, 6, 3), torch.float16)

    def test_alpha_is_resized_and_other_channels_are_refused(self, comfy):
        upscaler, image = Upscaler(), torch.rand(1, 5, 6, 4)
        alpha = nn.functional.interpolate(image[None, ..., 3], scale_factor=3, mode="bilinear")[0, ..., None]
        colours = upscale(comfy, upscaler, image[..., :3])
        close(upscale(comfy, upscaler, image), torch.cat([colours, alpha], -1))
        assert "takes 3 channels, so the 4th, alpha, was only resized" in comfy.line()
        with pytest.raises(ValueError, match="with 3 channels, but got 1"):
            upscale(comfy, upscaler, image[..., :1])

    @pytest.mark.parametrize("seamless", [False, True])
    def test_in_tiles_the_input_is_kept_and_a_texture_wraps(self, comfy, seamless):
        upscaler, image = Upscaler(EditsItsInput(), 1), torch.rand(1, 5, 6, 3)
        y = upscale(comfy, upscaler, given := image.clone(), seamless)
        assert torch.equal(given, image)
        assert comfy.line().startswith(f"6 x 5, in ComfyUI's tiles{', nearly seamless' * seamless}, as ")
        upscaler.model.conv.padding_mode = "circular" if seamless else "zeros"
        close(y, upscaler(image.movedim(-1, 1)).movedim(1, -1))


@pytest.mark.parametrize("kind", ["upscale", "run_vae"])
def test_weights_that_dynamic_vram_can_evict_count_as_room(comfy, monkeypatch, kind):
    monkeypatch.setattr(runner, kind, spy := mock.Mock(wraps=getattr(runner, kind)))
    if kind == "upscale":
        upscale(comfy, model := Upscaler(), torch.rand(1, 5, 6, 3))
        reclaimable = spy.call_args.kwargs["reclaimable"]
    else:
        comfy.node("FastNormVAE", vae=(model := comfy.VAE()), strips="auto").decode(torch.randn(1, 4, 4, 4))
        with spy.call_args.args[2]() as options:
            reclaimable = options.reclaimable
    comfy.management.get_free_memory.return_value, model.patcher.get_free_memory = 256e6, lambda _: 6256e6
    assert reclaimable(torch.device("cuda")) == 6e9


class TestVae:
    @pytest.fixture
    def vaes(self, comfy):
        stock = comfy.VAE()
        return stock, comfy.node("FastNormVAE", vae=stock, strips="auto"), torch.randn(1, 4, 4, 6)

    def test_it_is_what_it_was_given(self, comfy, vaes):
        stock, ours, z = vaes
        before, expected = dict(vars(stock.first_stage_model)), stock.decode(z)
        assert not comfy.line()
        assert (type(ours), ours.first_stage_model) == (comfy.VAE, stock.first_stage_model)
        for each in (ours, copy.copy(ours), copy.deepcopy(ours), ours.clone()):
            comfy.begin_run(nodes=()), comfy.begin_run()
            close(each.decode(z), expected)
            assert comfy.line().startswith("Last decode: 12 x 8, whole, float32")
        assert vars(stock.first_stage_model) == before
        assert torch.equal(stock.decode(z), expected)

    def test_a_change_to_a_copy_holds_through_our_node(self, comfy, vaes):
        stock, ours, z = vaes
        changed = copy.deepcopy(ours)
        changed.first_stage_model.decoder = nn.Sequential(changed.first_stage_model.decoder, nn.Tanh())
        close(comfy.node("FastNormVAE", vae=changed, strips="on").decode(z), stock.decode(z).tanh())

    def test_the_bar_rises_once_over_a_batch(self, comfy, vaes):
        vaes[1].decode(torch.randn(3, 4, 4, 6))
        assert comfy.bar == sorted(set(comfy.bar))
        assert (comfy.bar[0] < 33, comfy.bar[-1]) == (True, 100)
        assert "3 pictures of 12 x 8" in comfy.line()

    def test_a_first_batch_gets_stocks_room(self, comfy, vaes):
        for _ in range(2):
            vaes[1].decode(torch.randn(2, 4, 4, 6))
        first, *_, last = (call.args[1] for call in comfy.management.load_models_gpu.call_args_list)
        assert last < first == 4e9

    def test_tiles_are_named(self, comfy, vaes):
        stock, ours, z = vaes
        close(ours.decode_tiled(z), tiled := stock.decode_tiled(z))
        assert comfy.line().startswith("Last decode: 12 x 8, in ComfyUI's tiles, float32")

        def refuse_the_whole(_, inputs):
            if inputs[0].shape == z.shape:
                raise torch.cuda.OutOfMemoryError

        ours.first_stage_model.decoder.register_forward_pre_hook(refuse_the_whole)
        close(ours.decode(z), tiled)
        assert comfy.line().startswith("Last decode: 12 x 8, in ComfyUI's tiles, as memory ran out")

    def test_a_cancelled_run(self, comfy, vaes):
        comfy.is_interrupted = True
        with pytest.raises(fake_comfy.InterruptProcessingException):
            vaes[1].decode(vaes[2])
        assert comfy.line() == "Last decode: stopped"


def test_a_line_belongs_to_its_workflow(comfy):
    upscale(comfy, Upscaler(), torch.rand(1, 2, 2, 3))
    comfy.begin_run("another", nodes=("1", "2"))
    comfy.begin_run("saved as")
    assert (comfy.line("saved as"), comfy.line("another")) == (comfy.line(), None) == ("6 x 6, with no tiles", None)
    comfy.begin_run(nodes=("2",))  # ours is bypassed
    assert comfy.line() is None


def model_of(unet):
    model = SimpleNamespace(diffusion_model=unet, manual_cast_dtype=None, get_dtype_inference=lambda: torch.float32)
    return fake_comfy.Patcher(model)


class TestModel:
    def test_the_unet_is_patched_for_one_sampling(self, comfy):
        unet, inputs = models.unet()
        stock, expected = model_of(unet), unet(*inputs)
        ours = comfy.node("FastNormModel", model=stock).clone()
        norms, y = comfy.sample(ours, lambda: (walk.count_norms(unet), unet(*inputs)))
        close(y, expected)
        assert comfy.line().startswith(f"Last sampling: fused {norms} of {norms} norms and 8 of 8 blocks")
        assert torch.equal(comfy.sample(stock, lambda: unet(*inputs)), expected)
        comfy.is_interrupted = True
        with pytest.raises(fake_comfy.InterruptProcessingException):
            comfy.sample(ours, comfy.management.throw_exception_if_processing_interrupted)
        assert (walk.count_norms(unet), comfy.line()) == (0, "Last sampling: stopped")

    def test_force_fp16_holds_on_a_cpu_in_steps_with_no_patch(self, comfy):
        ours = comfy.node("FastNormModel", model=model_of(unet := models.unet()[0]))
        unet.dtype, ours.model.manual_cast_dtype = torch.float16, torch.float32
        executor = mock.Mock(class_obj=ours.model, side_effect=lambda _: ours.model.manual_cast_dtype)

        def two_steps():
            *_, wrapper = comfy.options.values()
            return [wrapper(executor, comfy.options | more) for more in ({}, {"patches": {"attn2_patch": [print]}})]

        assert comfy.sample(ours, two_steps) == [None, torch.float32]

    @pytest.mark.parametrize("reason", ["own kind", "too short", "offloaded"])
    def test_where_it_cannot_gain_it_says_why(self, comfy, monkeypatch, reason):
        ours = comfy.node("FastNormModel", model=model_of(unet := models.unet()[0]))
        ours.load_device, ours.model.model_lowvram = torch.device("cuda"), reason == "offloaded"
        comfy.management.NUM_STREAMS = 2
        monkeypatch.setattr(GROUP_NORM, "obstacle", lambda *_: None)
        for layer in unet.modules() if reason == "own kind" else ():
            if isinstance(layer, nn.GroupNorm):
                layer.__class__ = type("Quantized", (nn.GroupNorm,), {})
        assert comfy.sample(ours, lambda: walk.count_norms(unet)) == 0
        assert reason in comfy.line()

    @pytest.mark.parametrize(
        "patch",
        [
            {"patches": {"attn2_patch": [print]}},
            {"patches_replace": {"attn2": {("middle", 0): print}}},
            {"optimized_attention_override": print},
        ],
    )
    def test_an_attention_patch_is_left_to_comfyui_on_a_card_only(self, comfy, monkeypatch, patch):
        ours = comfy.node("FastNormModel", model=model_of(unet := models.unet()[0]))
        monkeypatch.setattr(GROUP_NORM, "obstacle", lambda *_: None)
        assert comfy.sample(ours, lambda: walk.count_norms(unet), patch) > 0
        ours.load_device, ours.model.model_lowvram = torch.device("cuda"), False
        assert comfy.sample(ours, lambda: walk.count_norms(unet), patch) == 0
        assert "not by FastNorm, as another node patches its attention" in comfy.line()

    def test_another_model_is_passed_on_with_a_word(self, comfy):
        assert comfy.node("FastNormModel", model=(model := model_of(nn.Linear(1, 1)))) is model
        assert "is passed on" in comfy.line()


class TestSwitch:
    def test_it_reaches_stocks_nodes_and_leaves_no_trace(self, comfy, caplog):
        def state():
            return [dict(vars(each)) for each in (comfy.VAE, comfy.Upscale, comfy.helpers)]

        def lines_of_a_run():
            caplog.clear()
            with caplog.at_level("INFO"):
                comfy.sample(model, lambda: None)
                comfy.VAE().decode(torch.randn(1, 4, 4, 4))
                comfy.Upscale().upscale(Upscaler(), torch.rand(1, 2, 2, 3))
            return [line.partition(":")[0] for line in caplog.messages]

        before, model = state(), model_of(models.unet()[0])
        comfy.turn(True)
        assert lines_of_a_run() == ["FastNorm Model", "FastNorm VAE", "FastNorm Upscale"]
        comfy.turn(True)
        comfy.turn(False)
        assert (lines_of_a_run(), state()) == ([], before)
        assert comfy.server.prompt_queue.set_flag.call_count == 2

    @pytest.mark.parametrize(("stored", "is_on"), [('{"FastNorm.EveryWorkflow": true}', True), ("{", False)])
    def test_it_is_read_at_the_start(self, unstarted, stored, is_on):
        unstarted.settings.write_text(stored)
        decode = unstarted.VAE.decode
        unstarted.start()
        assert (unstarted.VAE.decode is not decode) == is_on
