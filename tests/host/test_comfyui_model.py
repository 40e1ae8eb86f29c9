"""Sampling in the real ComfyUI in COMFYUI_DIR, by the node and by the switch, with narrow seeded UNets."""

import functools

import numpy as np
import pytest

from .comfyui import saving, started

CHANGES = ["", "LoRA", "hook", "ControlNet", "attention patch", "attention override", "noise", "FP8", "offloaded, LoRA"]
IN_FP16 = "--fp16-unet", "--fp32-vae"
TAKEN, WHOLE = "FastNorm Model: Last sampling: fused", "Replayed: the whole step"
LEFT_ALONE = "Last sampling: not by FastNorm, as another node patches its attention"


def sampling(name, change="", node=False, steps=4):
    """Our node comes first, so that the others make copies of its MODEL."""
    file, model, changes = f"{name}.safetensors", ["changed", 0], change.split(", ")
    nodes = {
        "load": ("UNETLoader", {"unet_name": file, "weight_dtype": "fp8_e4m3fn" if "FP8" in changes else "default"}),
        "changed": ("change_model", {"model": ["ours" if node else "load", 0], "how": changes[0]}),
        "positive": ("prompt", {"model": ["load", 0], "seed": 1}),
        "negative": ("prompt", {"model": ["load", 0], "seed": 2}),
        "empty": ("EmptyLatentImage", {"width": 96, "height": 64, "batch_size": 1}),
        "check": ("assert_stock", {"samples": ["sample", 0], "model": ["load", 0]}),
        "vae": ("VAELoader", {"vae_name": "sd.safetensors"}),
        "decode": ("VAEDecode", {"samples": ["check", 0], "vae": ["vae", 0]}),
    }
    prompts = {"positive": ["positive", 0], "negative": ["negative", 0]}
    if node:
        nodes["ours"] = "FastNormModel", {"model": ["load", 0]}
    if "LoRA" in changes:
        nodes["lora"] = "LoraLoaderModelOnly", {"model": model, "lora_name": file, "strength_model": 1}
        model = ["lora", 0]
    if "hook" in changes:  # a LoRA for the positive prompt alone, so the weights change twice in each step
        nodes["hook"] = "CreateHookLora", {"lora_name": file, "strength_model": 0.5, "strength_clip": 0}
        inputs = {"cond_NEW": prompts["positive"], "strength": 1, "set_cond_area": "default", "hooks": ["hook", 0]}
        nodes["hooked"], prompts["positive"] = ("ConditioningSetProperties", inputs), ["hooked", 0]
    if "ControlNet" in changes:
        nodes |= {
            "net": ("ControlNetLoader", {"control_net_name": file}),
            "hint": ("LoadImage", {"image": "small.png"}),
        }
        inputs = {"control_net": ["net", 0], "image": ["hint", 0], "strength": 1, "start_percent": 0, "end_percent": 1}
        nodes["control"] = "ControlNetApplyAdvanced", prompts | inputs
        prompts = {"positive": ["control", 0], "negative": ["control", 1]}
    inputs = {"seed": 0, "steps": steps, "cfg": 3, "sampler_name": "euler", "scheduler": "normal", "denoise": 1}
    return saving(
        "decode", **nodes, sample=("KSampler", {"model": model, "latent_image": ["empty", 0]} | prompts | inputs)
    )


def assert_as_stock(comfy, match, name, change, line=TAKEN, steps=4):
    """Stock, ours and stock again take turns on one model."""
    workflow = functools.partial(sampling, name, steps=steps)
    stock = comfy.run(workflow(change))
    assert "FastNorm" not in comfy.news
    match(comfy.run(workflow(change, node=True)), stock, 0.5, 8)
    assert line in comfy.news
    assert np.array_equal(comfy.run(workflow(change)), stock)
    if change not in ("", "little room", "short", "reloaded"):
        assert np.abs(comfy.run(workflow()) - stock).mean() > 0.7, "the change must show"
    with comfy.switched_on():
        match(comfy.run(workflow(change)), stock, 0.5, 8)
        assert line in comfy.news
        assert "FastNorm VAE: Last decode: 96 x 64, whole" in comfy.news
    assert "slower code" not in comfy.log()


@pytest.fixture(scope="class", params=["cpu", "card"])
def place(request):
    return request.param


@pytest.fixture(scope="class")
def comfy(comfy_folder, place):
    with started(comfy_folder, *(["--cpu"] if place == "cpu" else IN_FP16)) as comfy:
        yield comfy


@pytest.fixture(scope="class")
def paging(comfy_folder):
    with started(comfy_folder, *IN_FP16, pages=True) as comfy:
        yield comfy
        assert "prepared for dynamic VRAM" in comfy.log()


class TestSampling:
    @pytest.mark.parametrize("change", CHANGES)
    @pytest.mark.parametrize("name", ["sd15", "sdxl"])
    def test_the_picture_is_stocks(self, comfy, place, match, name, change):
        is_left_alone = place == "card" and change.startswith("attention")
        assert_as_stock(comfy, match, name, change, LEFT_ALONE if is_left_alone else TAKEN)

    def test_sd2(self, comfy, match):
        assert_as_stock(comfy, match, "sd2", "")


@pytest.fixture(scope="class")
def card(comfy_folder):
    with started(comfy_folder, *IN_FP16) as comfy:
        yield comfy


class TestOnACard:
    @pytest.mark.parametrize("change", ["", "LoRA", "hook", "ControlNet", "FP8"])
    @pytest.mark.parametrize("name", ["sd15", "sdxl"])
    def test_whole_steps_are_replayed(self, card, match, name, change):
        assert_as_stock(card, match, name, change, WHOLE, steps=10)

    def test_a_long_sampling_with_an_attention_patch_is_left_alone_too(self, card, match):
        assert_as_stock(card, match, "sd15", "attention patch", LEFT_ALONE, steps=10)

    def test_a_short_sampling_is_left_alone(self, card, match):
        assert_as_stock(card, match, "sd15", "short", "not by FastNorm, as it is too short to gain")


class TestUnderDynamicVram:
    @pytest.mark.parametrize("change", ["", "LoRA", "ControlNet"])
    def test_weights_that_fit_are_pinned(self, paging, match, change):
        assert_as_stock(paging, match, "sd15", change, WHOLE, steps=10)

    def test_loading_another_copy_ends_the_pinning(self, paging, match):
        assert_as_stock(paging, match, "sd15", "reloaded", "not by FastNorm, as ComfyUI loaded the model again")

    @pytest.mark.parametrize("change", ["few pages, LoRA", "little room", "FP8"])
    def test_otherwise_we_step_aside(self, paging, match, change):
        assert_as_stock(paging, match, "sd15", change, "Last sampling: not by FastNorm, as ComfyUI pages")


def test_half_precision_on_the_cpu(comfy_folder, match):
    with started(comfy_folder, "--cpu", "--force-fp16") as comfy:
        for change in ("", "LoRA", "ControlNet", "attention patch"):
            assert_as_stock(comfy, match, "sd15", change)
            assert ("computes in torch.float16" in comfy.news) == (change != "attention patch")


def test_a_compiled_model_is_left_alone(comfy_folder):
    with started(comfy_folder, "--cpu") as comfy:
        comfy.run(sampling("sd15", "compiled", node=True, steps=1))
        assert "not by FastNorm, as the model is compiled" in comfy.news
