"""Replay beside a WebUI's features: each picture has the bits of one without. test_card_modes.py has the modes."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from .replaying import STEPS, WHOLE, replayed
from .test_card_modes import USUAL_CARD
from .test_neighbours import FOLDERS, control_net
from .webui import INSTALL, KIND, PICTURE, has_card, only_on, running, without_a_card

pytestmark = only_on("a1111", "forge", "reforge")
IS_A1111 = KIND == "a1111"
MODEL = "sd1" if IS_A1111 else "sd15"
LORA = "sd1-conv" if IS_A1111 else "sd15-lora"
CARD = None if not INSTALL or has_card() else USUAL_CARD
LONG = {"steps": 2 * STEPS}
PREVIEW = "Full" if IS_A1111 else "Approx cheap"  # the forks have no full previews


@pytest.fixture(scope="module")
def host(request):
    data = request.getfixturevalue("data" if IS_A1111 else "full_data")
    with running(data, card=CARD, checkpoint=MODEL) as webui:
        yield webui
        assert "Traceback" not in webui.log().partition("Startup time")[2]


def graphs(host):
    return host.call("GET", "/probe/graphs")


def test_a_lora_that_changes_between_pictures(host):
    prompts = [f"a red fox{lora}" for lora in (f"<lora:{LORA}:0.5>", f"<lora:{LORA}:0.8>", "")]
    assert replayed(host, *({"prompt": prompt, "steps": 12 if IS_A1111 else 5} for prompt in prompts))[0] == WHOLE


def test_the_next_picture_is_replayed_from_its_first_step(host):
    with host.options(fastnorm_replay="on"):
        host.generate(steps=4)
        before = graphs(host)
        host.generate(steps=1, prompt="a blue hen", seed=2)
        assert (host.status()["replay"], graphs(host)) == (WHOLE, before)


def test_prompt_editing_and_prompts_of_unequal_length(host):
    requests = {"prompt": "a [red:blue:4] [fox|hen]"}, {"prompt": "a red fox, " * 30, "steps": 5}
    assert replayed(host, *requests) == [WHOLE] * 2


def test_a_hires_fix(host):
    hires = {"enable_hr": True, "hr_scale": 1.5, "denoising_strength": 0.6, "steps": 4, "hr_second_pass_steps": 4}
    assert replayed(host, hires | ({"hr_additional_modules": []} if KIND == "forge" else {})) == [WHOLE]


@only_on("a1111")  # Forge has no refiner
def test_a_refiner(host):
    assert replayed(host, {"refiner_checkpoint": "sd1-other.safetensors", "refiner_switch_at": 0.5, **LONG}) == [WHOLE]


def test_live_previews(host):
    def watch():
        previews = set()
        while not is_done.wait(0.02):
            previews.add(host.call("GET", "/sdapi/v1/progress")["current_image"])
        return previews - {None}

    is_done = threading.Event()
    previews = {"live_previews_enable": True, "show_progress_every_n_steps": 1, "show_progress_type": PREVIEW}
    with host.options(**previews), ThreadPoolExecutor(1) as pool:
        seen = pool.submit(watch)
        try:
            assert replayed(host, LONG if IS_A1111 else {}) == [WHOLE]
        finally:
            is_done.set()
    assert len(seen.result()) > 1


def test_interrupt(host):
    with host.options(fastnorm_replay="on", interrupt_after_current=False), ThreadPoolExecutor(1) as pool:
        expected, job = host.generate(steps=4), pool.submit(host.generate, steps=150)
        while host.call("GET", "/sdapi/v1/progress")["state"]["sampling_step"] not in range(1, 3) and not job.done():
            time.sleep(0.01)
        host.call("POST", "/sdapi/v1/interrupt")
        job.result()
        assert host.call("GET", "/sdapi/v1/progress")["state"]["sampling_step"] < 149
        assert ((host.generate(steps=4) == expected).all(), host.status()["replay"]) == (True, WHOLE)


@only_on("forge", "reforge")
def test_built_in_controlnet_and_freeu(host):
    model = host.call("GET", "/controlnet/model_list")["model_list"][-1]
    unit = {"enabled": True, "model": model, "module": "None", "image": PICTURE}
    control = {"ControlNet": {"args": [unit | {"save_detected_map": False}]}}  # Neo's API cannot send that map
    freeu = {"FreeU Integrated" + " (SD 1.x, SD 2.x, SDXL)" * (KIND == "forge"): {"args": [True, 2, 2, 0.2, 0.2]}}
    said = replayed(host, {"alwayson_scripts": control, "steps": 4}, {"alwayson_scripts": freeu, "width": 128})
    assert said[0] == WHOLE
    assert "blocks, each by itself, because FastNorm does not know output_block_patch" in said[1]


def test_measure_has_a_row_with_replay(host):
    host.call("PUT", "/fastnorm/panel/measurement", params={"size": 128})
    while (measurement := host.panel()["measurement"])["phase"] in ("waiting", "running"):
        time.sleep(1)
    rows = {row["name"]: row for row in measurement["results"][0]["rows"]}
    assert rows["On, with replay"]["note"] == f"it replayed {WHOLE}"
    assert rows["On, with replay"]["difference"] == rows["FastNorm on"]["difference"]
    report = host.call("GET", "/fastnorm/panel/report")
    assert all(words in report for words in ("| On, with replay |", "| FastNorm on |", "**Replay:**"))


@without_a_card("it fills the simulated GPU")
def test_graphs_go_when_the_host_needs_the_room_and_with_the_toggle(host):
    with host.options(fastnorm_replay="on"):
        expected = host.generate(steps=4)
        host.call("POST", "/probe/leave-free", params={"megabytes": 8 * graphs(host)["bytes"] / 2**20})
        host.call("POST", "/probe/ask-for-room")
        host.call("POST", "/probe/leave-free", params={"megabytes": 8000})
        assert graphs(host)["count"] == 0
        assert ((host.generate(steps=4) == expected).all(), host.generate().any(), graphs(host)["count"]) == (1, 1, 1)
        with host.options(fastnorm_enabled=False):
            assert (host.status()["replay"], graphs(host)["count"]) == ("off", 0)


@only_on("a1111")
@without_a_card("it reads the simulated GPU's counter")
def test_memory_is_flat_over_200_rounds(host):
    """Each round changes the size, the LoRA or the toggle, so every twelve rounds repeat."""
    readings, pictures = [], {}
    with host.options(fastnorm_replay="on"):
        for number in range(204):
            width, lora = 16 + 8 * (number % 3), f"<lora:{LORA}:0.5>" * (number % 12 >= 6)
            if number % 12 == 0:
                host.set(fastnorm_enabled=False), host.status(), host.set(fastnorm_enabled=True)
            picture = host.generate(steps=5, width=width, height=16, prompt=f"a red fox{lora}")
            assert (pictures.setdefault((width, lora), picture) == picture).all(), number
            if number % 12 == 11:
                readings.append(graphs(host) | host.call("GET", "/probe/memory"))
    print(readings)
    assert {(each["count"], each["card"]) for each in readings[1:]} == {(readings[1]["count"], readings[1]["card"])}
    assert (readings[-1]["count"] > 0, readings[-1]["resident"] < 1.05 * readings[2]["resident"]) == (True, True)


@only_on("a1111")
def test_hypertile(host):
    """It draws new tiles at each call, and stays on the model's attentions until that is loaded again."""
    tiles = {"hypertile_max_tile_unet": 128, "hypertile_swap_size_unet": 2, "hypertile_max_depth_unet": 3}
    with host.options(hypertile_enable_unet=True, **tiles):
        (said,) = replayed(host, {"width": 256, "height": 128})
    assert " blocks, because FastNorm does not know wrapper in hypertile" in said


@only_on("a1111")
def test_the_controlnet_extension(request):
    """It takes the place of the UNet's forward, and needs SD 1.5 at full size."""
    unit, data = control_net(model="control_sd15_seeded"), request.getfixturevalue("full_data")
    with running(data, card=CARD, checkpoint="sd15", neighbours=[FOLDERS["ControlNet"]]) as host:
        (said,) = replayed(host, unit | {"steps": 4})
    assert said.startswith("25 of 25 blocks")
