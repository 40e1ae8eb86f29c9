"""Settings as people type them, in a real A1111: through its API, and in its page in Chromium."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from playwright.sync_api import expect

from support import browser

from .webui import SMALL, only_on, plot_of, running, without_a_card

pytestmark = only_on("a1111")
RELEASES = sorted((Path(__file__).parents[1] / "webui/releases").glob("*.json"))


@pytest.fixture(scope="module")
def host(data):
    """It starts on a config.json with a former backend, and with what an earlier release let the API store."""
    with running(data, "--force-fp16", options={"fastnorm_backend": "cuda", "fastnorm_vae": "true"}) as webui:
        yield webui


def stored(host, key):
    """In the running WebUI, and in config.json."""
    return host.call("GET", "/probe/options")[key], json.loads(host.log_file.with_name("config.json").read_text())[key]


def refusal(host, route="txt2img", **request):
    reply = host.client.post(f"/sdapi/v1/{route}", json=request)
    assert reply.status_code == 422
    return reply.json()["errors"]


def test_the_api_reads_words_and_stores_what_they_mean(host):
    host.generate(steps=1, override_settings={"fastnorm_enabled": "false"})
    assert "FastNorm: False" in host.infotext
    host.generate(steps=1, override_settings={"fastnorm_low_memory": True})
    assert "FastNorm: True, FastNorm low memory: on" in host.infotext
    host.generate(infotext="a fox\nSteps: 1, Seed: 1, FastNorm: off")
    assert "FastNorm: False" in host.infotext
    with host.options(fastnorm_enabled="Off"):
        assert (stored(host, "fastnorm_enabled"), host.status()["norms"]["unet"]) == ((False, False), 0)
    assert (stored(host, "fastnorm_backend"), stored(host, "fastnorm_vae")) == (("auto", "auto"), (True, True))
    assert host.panel()["advice"] == []


def test_the_api_refuses_nonsense(host):
    assert {
        refusal(host, override_settings={"fastnorm_vae": "perhaps"}, **SMALL),
        refusal(host, infotext="a fox\nSteps: 1, Seed: 1, FastNorm VAE: perhaps"),
        refusal(host, "options", fastnorm_vae="perhaps"),
        refusal(host, **plot_of(host, "FastNorm VAE", "on, perhaps")),
    } == {"“FastNorm VAE” (fastnorm_vae) takes on or off, but not 'perhaps'."}
    assert host.status()["norms"]["vae"] > 0


@pytest.mark.parametrize("release", RELEASES, ids=lambda file: file.stem)
def test_a_releases_infotexts_give_their_settings(host, release):
    for made in json.loads(release.read_text()).values():
        pasted = host.call("GET", "/probe/paste", params={"infotext": made["infotext"]})
        usual = {"fastnorm_enabled": True, "fastnorm_vae": True, "fastnorm_channels_last": "auto"}
        usual |= {"fastnorm_attention": True, "fastnorm_untiled": True}
        assert pasted == {key: value for key, value in made["config"].items() if usual.get(key, value) != value}


@without_a_card("a card may have the less exact sums")
def test_a_plot_of_a_setting_that_changes_nothing_is_refused(host):
    assert "--force-fp16 keeps it on" in refusal(host, **plot_of(host, "FastNorm half mode", "on, off"))
    assert "need an NVIDIA card" in refusal(host, **plot_of(host, "FastNorm fp16 sums", "on, off"))
    assert "all its values mean on" in refusal(host, **plot_of(host, "FastNorm", "on, on"))


def test_turning_it_off_during_a_plot_of_that_setting(host):
    host.generate(steps=1)
    request = plot_of(host, "FastNorm", "on, off, on") | {"steps": 30}
    with host.options(fastnorm_enabled=True), ThreadPoolExecutor(1) as thread:
        plot = thread.submit(host.call, "POST", "/sdapi/v1/txt2img", json=request)
        while not (plot.done() or host.call("GET", "/sdapi/v1/progress")["state"]["sampling_step"] > 1):
            time.sleep(0.01)
        host.set(fastnorm_enabled=False)
        assert not plot.done()
        cells = json.loads(plot.result()["info"])["infotexts"][-3:]
        assert ["FastNorm: True" in text for text in cells] == [True, False, True]
        host.generate(steps=1)
        assert ("FastNorm: False" in host.infotext, stored(host, "fastnorm_enabled")) == (True, (False, False))


@pytest.fixture
def page(host):
    with browser.page_at(str(host.client.base_url)) as opened:
        load(opened)
        yield opened
        assert browser.errors_of_ours(opened) == []


def load(page):
    page.wait_for_function("typeof opts === 'object' && Object.keys(opts).length > 0")
    for name, value in SMALL.items():
        page.locator(f"#txt2img_{name} input[type=number]").fill(str(value))


def choose(page, dropdown, option):
    page.locator(f"{dropdown} input").first.click()
    page.locator(f"{dropdown} li[data-value='{option}']").click()


def generate(page, words):
    page.locator("#txt2img_generate").click()
    expect(page.locator("#txt2img_results_panel")).to_contain_text(words)
    expect(page.locator("#txt2img_interrupt")).to_be_hidden()


def test_a_plot_is_typed_refused_when_empty_and_sent_back_from_png_info(host, page, tmp_path):
    values = page.locator("#script_txt2img_xyz_plot_x_values textarea")
    choose(page, "#txt2img_script_container #script_list", "X/Y/Z plot")
    choose(page, "#script_txt2img_xyz_plot_x_type", "FastNorm")
    generate(page, "“FastNorm” cannot be plotted, as it has no values")
    values.fill("on, off")
    generate(page, "FastNorm: True")  # the first cell's infotext
    grid = host.client.get(page.locator("#txt2img_gallery img").first.get_attribute("src")).content
    (file := tmp_path / "grid.png").write_bytes(grid)

    page.reload()
    load(page)
    page.locator("#tabs > .tab-nav > button", has_text="PNG Info").click()
    page.locator("#pnginfo_image input[type=file]").set_input_files(file)
    expect(page.locator("#tab_pnginfo")).to_contain_text('X Type: FastNorm, X Values: "on, off"')
    page.locator("#tab_pnginfo").get_by_role("button", name="Send to txt2img").click()
    expect(values).to_have_value("on, off")
    generate(page, "FastNorm: True")  # the first cell's infotext
    assert host.client.get(page.locator("#txt2img_gallery img").first.get_attribute("src")).content == grid


def test_the_flag_is_named_beside_the_box_and_in_the_panel(page):
    page.locator("#tabs > .tab-nav > button", has_text="Settings").click()
    page.locator("#settings > .tab-nav > button", has_text="FastNorm").click()
    expect(page.get_by_text("the flag --force-fp16 keeps it on")).to_be_visible()
    expect(page.locator("#fastnorm-panel")).to_contain_text("on, by the flag --force-fp16")


def test_a_pasted_setting_stays_until_it_is_cleared_as_the_manual_says(page):
    overrides = page.locator("#txt2img_override_settings")
    page.locator("#txt2img_prompt textarea").fill("a fox\nSteps: 1, Size: 64x64, FastNorm: off, FastNorm VAE: perhaps")
    page.locator("#txt2img_tools #paste").click()
    expect(page.locator(".toast-body")).to_contain_text("but not 'perhaps'. That setting was not pasted.")
    expect(overrides).to_contain_text("FastNorm: False")
    for seed in ("11", "12", "13"):
        if seed == "13":
            overrides.locator(".token", has_text="FastNorm: False").locator(".token-remove").click()
        page.locator("#txt2img_seed input").fill(seed)
        generate(page, f"Seed: {seed},")
        expect(page.locator("#html_info_txt2img").last).to_contain_text(f"FastNorm: {seed == '13'}")
