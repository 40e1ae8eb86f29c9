"""The panel in Chromium, in whichever real WebUI is at hand. Screenshots go into the test's temporary folder."""

import re

import pytest
from playwright.sync_api import expect

from support import browser

from .webui import IS_NEO, KIND, only_on, running

pytestmark = only_on("a1111", "forge", "reforge")
IS_SMALL = KIND == "a1111"


@pytest.fixture(scope="module")
def host(request):
    data = request.getfixturevalue("data" if IS_SMALL else "full_data")
    with running(data, *["--no-half"] * IS_SMALL, checkpoint="sd1" if IS_SMALL else "sd15") as webui:
        webui.generate(prompt="the user's last prompt", steps=1)
        yield webui
        assert "lib_patch" not in webui.log(), "a traceback passed through FastNorm"


@pytest.fixture(scope="module")
def page(host):
    with browser.page_at(str(host.client.base_url)) as opened:
        opened.wait_for_function("typeof opts === 'object' && Object.keys(opts).length > 0")
        opened.locator("#tabs > .tab-nav > button", has_text="Settings").click()
        opened.locator("#settings > .tab-nav > button", has_text="FastNorm").click()
        opened.panel = opened.locator("#fastnorm-panel")
        yield opened
        assert browser.errors_of_ours(opened) == []


def test_toggle(host, page):
    swapped = f"{host.status()['norms']['unet']} norms swapped"
    for enabled in (False, True):
        page.locator("#setting_fastnorm_enabled input").set_checked(enabled)
        page.locator("#settings_submit").click()
        expect(page.panel.locator("h3")).to_have_text("On" if enabled else "Off")
        expect(page.panel.locator("dd").nth(1)).to_have_text(re.compile(f"^{swapped if enabled else '0 norms'}"))
    assert "fastnorm_panel" not in (host.log_file.parent / "config.json").read_text()


@pytest.mark.skipif(not IS_SMALL, reason="the forks have one checkpoint here")
def test_model_change(page):
    page.locator("#setting_sd_model_checkpoint input").click()
    page.locator("#setting_sd_model_checkpoint li", has_text="sdxl.safetensors").click()
    expect(page.panel).to_contain_text("sdxl.safetensors")


def test_stop(page):
    page.get_by_role("button", name="Measure on this machine").click()
    expect(page.panel).to_contain_text("UNet step: ")
    page.panel.get_by_role("button", name="Stop").click()
    expect(page.panel).to_contain_text("Stopped")


def test_measurement(host, page, tmp_path):
    stored = [host.log_file.with_name(name) for name in ("params.txt", "config.json")]
    picture = host.generate(steps=1)
    before, hooks = [file.read_text() for file in stored], host.inspect()["hooks"]
    page.get_by_label("Picture size to measure").select_option("128")
    page.get_by_role("button", name="Measure on this machine").click()
    expect(page.panel).to_contain_text(re.compile("Measured on|failed"), timeout=900_000)
    assert "Measured on" in page.panel.inner_text()
    expect(page.panel.locator(".fastnorm-verdict")).to_have_text(re.compile("as fast|within the noise"))
    expect(page.panel.locator(".fastnorm-bar")).to_have_count(27 if IS_SMALL else 18)
    assert ([file.read_text() for file in stored], host.inspect()["hooks"]) == (before, hooks)
    assert host.status()["last_decode"]["width"] == 64
    assert (host.generate(steps=1) == picture).all()

    for theme in ("light", "dark"):
        page.evaluate("dark => document.body.classList.toggle('dark', dark)", theme == "dark")
        for width in (390, 1280):
            page.set_viewport_size({"width": width, "height": 1000})
            page.panel.screenshot(path=tmp_path / f"{theme}-{width}.png", animations="disabled")
        assert all(browser.contrast(page.panel, name) > 7 for name in ("h3", "dd", "th", "select"))


def test_a_term_leads_to_the_manual(page, tmp_path):
    with page.expect_popup() as manual:
        page.panel.get_by_role("link", name="norms").first.click()
    expect(manual.value.locator("h2:target")).to_have_text("What it shows")
    manual.value.screenshot(path=tmp_path / "manual.png")


def test_copy_report(page):
    page.get_by_role("button", name="Copy report").click()
    assert re.search(rf"WebUI:\*\* {KIND}{' Neo' * IS_NEO}", browser.clipboard(page), re.IGNORECASE)


def test_a_search_finds_the_whole_section(page):
    page.locator("#settings_search input").press_sequentially("FastNorm")
    expect(page.locator("#setting_samples_save")).to_be_hidden()
    for key in ("enabled", "backend", "vae", "channels_last", "pack", "attention", "half_mode", "fp16_sums"):
        expect(page.locator(f"#setting_fastnorm_{key}")).to_be_visible()
    expect(page.panel).to_be_visible()
