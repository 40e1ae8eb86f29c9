"""The VAE's and the upscaler's nodes in the real ComfyUI in COMFYUI_DIR, with seeded VAEs of full size."""

import functools
import re
import time

import numpy as np
import pytest

from .comfyui import saving, started

TILES = "retrying with tiled"
VAES = ("sd", "flux", "flux2", "wan", "overflowing")


def there_and_back(vae, strips=None, picture="small.png", weights="", megabytes=0, frames=1):
    """A picture through the VAE and back. With no `strips`, the workflow lacks our node."""
    source = ["ours" if strips else "serve", 0]
    return saving(
        "decode",
        picture=("LoadImage", {"image": picture}),
        batch=("reshape", {"picture": ["picture", 0], "frames": frames, "channels": 3}),
        load=("VAELoader", {"vae_name": f"{vae}.safetensors"}),
        serve=("serve_vae", {"vae": ["load", 0], "weights": weights, "megabytes": megabytes}),
        ours=("FastNormVAE", {"vae": ["serve", 0], "strips": strips or "auto"}),
        encode=("VAEEncode", {"pixels": ["batch", 0], "vae": source}),
        decode=("VAEDecode", {"samples": ["encode", 0], "vae": source}),
    )


def upscaling(model, node="FastNormUpscale", picture="odd.png", frames=1, channels=3):
    inputs = {"upscale_model": ["load", 0], "image": ["batch", 0]} | ({"seamless": False} if "FastNorm" in node else {})
    return saving(
        "described",
        picture=("LoadImage", {"image": picture}),
        batch=("reshape", {"picture": ["picture", 0], "frames": frames, "channels": channels}),
        load=("UpscaleModelLoader", {"model_name": f"{model}.safetensors"}),
        upscale=(node, inputs),
        described=("describe", {"image": ["upscale", 0]}),
    )


@pytest.fixture(scope="module")
def in_fp32(comfy_folder):
    with started(comfy_folder, "--cpu") as comfy:
        pictures = {name: comfy.run(there_and_back(name)) for name in VAES}
        return pictures | {"video": comfy.run(there_and_back("wan", frames=9))}


@pytest.fixture(scope="class")
def card(comfy_folder, in_fp32):
    with started(comfy_folder, "--fp16-vae") as comfy:
        yield comfy
        assert "FastNorm: the" not in comfy.log()
        assert "not by FastNorm" not in comfy.log()


@pytest.fixture(scope="class")
def cpu(comfy_folder):
    with started(comfy_folder, "--cpu", "--fp16-intermediates") as comfy:
        yield comfy


class TestOnACard:
    @pytest.mark.parametrize("strips", ["off", "on"])
    @pytest.mark.parametrize("name", VAES)
    def test_in_fp16(self, card, in_fp32, match, name, strips):
        match(card.run(there_and_back(name, strips)), in_fp32[name], 0.5, 8)

    @pytest.mark.parametrize("strips", ["off", "on"])
    def test_a_video(self, card, in_fp32, match, strips):
        match(card.run(there_and_back("wan", strips, frames=9)), in_fp32["video"], 0.5, 8)
        assert "Last encode: 9 frames of 64 x 64" in card.news
        assert "Last decode: 9 frames of 64 x 64" in card.news
        assert "in 1 strips" not in card.news

    @pytest.mark.parametrize(("name", "frames", "strips"), [("sd", 1, "off"), ("sd", 3, "on"), ("wan", 9, "auto")])
    def test_the_bar_follows_the_work(self, card, name, frames, strips):
        card.run(there_and_back(name, strips, frames=frames))
        for part in card.news.split("FastNorm VAE: Last")[:2]:
            values, work = np.array(re.findall(r"Progress (\d+) after convolution (\d+)", part), float).T
            assert (np.diff(values) > 0).all()
            assert values[-1] == 100
            assert np.abs(values / 100 - (work - work[0]) / np.ptp(work)).max() < 0.55

    @pytest.mark.parametrize("model", ["ESRGAN", "Real-ESRGAN", "Compact", "SPAN"])
    def test_an_upscaler_is_untiled(self, card, match, model):
        match(card.run(upscaling(model, "upscale_whole")), card.run(upscaling(model)), 0.01, 1)
        assert "with no tiles" in card.news

    def test_stocks_upscale_and_ours_take_turns(self, card, match):
        nodes = ("ImageUpscaleWithModel", "FastNormUpscale", "ImageUpscaleWithModel")
        first, ours, last = (card.run(upscaling("Compact", node, "small.png")) for node in nodes)
        match(ours, first, 0.01, 1)
        assert np.array_equal(first, last)

    def test_the_switch_mends_a_black_picture_and_leaves_no_trace(self, card, in_fp32, match):
        assert card.run(there_and_back("overflowing")).std() == 0
        with card.switched_on():
            match(card.run(there_and_back("overflowing")), in_fp32["overflowing"], 0.5, 8)
        assert card.run(there_and_back("overflowing")).std() == 0

    def test_where_comfyui_tiles_we_give_the_untiled_picture(self, card, match):
        workflow = functools.partial(there_and_back, "sd", picture="tall.png")
        untiled = card.run(workflow())
        match(card.run(workflow("auto", megabytes=45)), untiled, 0.5, 8)
        assert TILES not in card.news
        card.result(card.queue(workflow(megabytes=45)))
        assert TILES in card.log()

    @pytest.mark.parametrize("weights", ["cast", "offloaded", "patched", "FP8"])
    @pytest.mark.parametrize(("name", "frames"), [("flux", 1), ("wan", 5)])
    def test_weights_as_comfyui_serves_them(self, card, match, weights, name, frames):
        workflows = (there_and_back(name, strips, weights=weights, frames=frames) for strips in ("on", None))
        match(*map(card.run, workflows), 0.5, 8)


def test_a_vae_under_dynamic_vram(comfy_folder, in_fp32, match):
    with started(comfy_folder, "--fp16-vae", pages=True) as comfy:
        match(comfy.run(there_and_back("overflowing", "auto")), in_fp32["overflowing"], 0.5, 8)
        assert "prepared for dynamic VRAM" in comfy.news


def test_taehv_is_recorded_on_a_card_only_where_memory_is_short(comfy_folder, match):
    workflow = functools.partial(there_and_back, "tiny-video", picture="example.png", frames=9)
    with started(comfy_folder, "--fp16-vae") as comfy:
        stock = comfy.run(workflow())
        match(comfy.run(workflow("auto")), stock, 1e-9, 0)
        assert comfy.news.count("this small VAE is faster as it is") == 2
        for ours in (workflow("on"), workflow("auto", megabytes=60)):
            match(comfy.run(ours), stock, 0.5, 8)
            assert re.search(r"Last decode: 9 frames of 192 x 192, (whole|in \d+ strips)", comfy.news)


class TestBesideOtherNodes:
    @pytest.mark.parametrize("how", ["copied", "circular", "assigned", "compiled", "output"])
    @pytest.mark.parametrize("is_ours_again", [False, True])
    def test_a_later_node_changes_our_vae(self, cpu, match, how, is_ours_again):
        def changed(strips):
            nodes = there_and_back("sd", strips)
            nodes["changed"] = "change_vae", {"vae": nodes["decode"][1]["vae"], "how": how}
            nodes["again"] = "FastNormVAE", {"vae": ["changed", 0], "strips": "on"}
            nodes["decode"][1]["vae"] = ["again" if strips and is_ours_again else "changed", 0]
            return cpu.run(nodes)

        match(changed(None), changed("auto"), 0.1, 2)
        assert ("Last decode: 64 x 64, not by FastNorm" in cpu.news) == (how == "compiled")
        assert "Last decode: 64 x 64" in cpu.news

    def test_tiles_that_were_asked_for_stay_tiles(self, cpu, match):
        nodes = there_and_back("sd", picture="odd.png")
        sizes = {"tile_size": 256, "overlap": 0, "temporal_size": 64, "temporal_overlap": 8}
        nodes["decode"] = "VAEDecodeTiled", nodes["decode"][1] | sizes
        stock = cpu.run(nodes)
        with cpu.switched_on():
            match(cpu.run(nodes), stock, 0.1, 2)
        assert "Last decode: 520 x 32, in ComfyUI's tiles, float32" in cpu.news

    def test_a_cancelled_run_says_that_it_was_stopped(self, cpu):
        before, job = len(cpu.log()), cpu.queue(there_and_back("sd", "on", picture="tall.png"))
        while "Last encode" not in cpu.log()[before:]:
            time.sleep(0.05)
        time.sleep(0.3)
        cpu.client.post("/interrupt")
        assert "execution_interrupted" in str(cpu.result(job)["status"]["messages"])
        assert "Last decode: stopped" in cpu.log()[before:]

    @pytest.mark.parametrize("node", ["ImageUpscaleWithModel", "upscale_by_import"])
    def test_the_switch_reaches_the_stock_upscaler(self, cpu, match, node):
        with cpu.switched_on():
            match(cpu.run(upscaling("Compact", node)), cpu.run(upscaling("Compact")), 1e-9, 0)
            cpu.run(upscaling("Compact", node))
            assert "with no tiles" in cpu.news
        cpu.run(upscaling("Compact", node))
        assert "FastNorm" not in cpu.news

    def test_a_model_that_edits_its_input_leaves_the_loaded_picture(self, cpu):
        nodes = upscaling("RCAN", picture="small.png")
        nodes["upscale"][1]["image"] = ["picture", 0]  # which ComfyUI keeps for the next run
        nodes["described"][1]["image"] = ["picture", 0]
        before = cpu.run(nodes)
        cpu.run(nodes | {"described": ("describe", {"image": ["upscale", 0]})})
        assert np.array_equal(cpu.run(nodes), before)

    def test_a_model_that_keeps_its_tiles_nearly_wraps_and_says_so(self, cpu):
        nodes = upscaling("SwinIR", picture="small.png")
        nodes["upscale"][1]["seamless"] = True
        assert cpu.run(nodes).shape == (256, 256, 3)
        assert "256 x 256, in ComfyUI's tiles, nearly seamless, as FastNorm" in cpu.news

    @pytest.mark.parametrize(
        ("model", "frames", "channels"), [("grey", 1, 1), ("Compact", 0, 3), ("RCAN", 2, 3), ("SwinIR", 1, 3)]
    )
    def test_an_upscale_has_stocks_form(self, cpu, match, model, frames, channels):
        results = []
        for node in ("ImageUpscaleWithModel", "FastNormUpscale"):
            results.append(cpu.run(upscaling(model, node, "small.png", frames, channels)))
            assert f"Got torch.float16 [{frames}, 256, 256, 3]" in cpu.news
        if frames:
            match(*results, 0.05, 1)
