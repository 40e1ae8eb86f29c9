"""The panel and its JavaScript, on a plain gradio app around the stand-in host."""

import importlib
import os
import re
import threading

import pytest
import torch
from fastapi.testclient import TestClient
from playwright.sync_api import expect

from support import browser
from support.fake_host import ROOT

os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
gr = importlib.import_module("gradio")
MARKUP = "<img src=x onerror=window.injected=1><b>bold"


@pytest.fixture
def page(host):
    def apply_settings(enabled):
        host.options["fastnorm_enabled"] = enabled
        host.labels["fastnorm_enabled"].onchange()

    host.load_scripts()
    host.load_model()
    importlib.import_module("lib_patch.webui.panel.comparison")._TURN_SECONDS = 1e-9
    with gr.Blocks(analytics_enabled=False) as demo:
        with gr.Tab("Settings"):
            toggle, place = (
                gr.Checkbox(True, label="Use FastNorm", elem_id="setting_fastnorm_enabled"),
                host.labels["fastnorm_panel"],
            )
            gr.Checkbox(True, label="In the VAE too", elem_id="setting_fastnorm_vae", interactive=True)
            gr.Button("Apply settings").click(apply_settings, toggle)
            place.component(label=place.label, value=place.default)
        with gr.Tab("Elsewhere"):
            gr.Markdown("Nothing here")
    app, url, _ = demo.launch(server_name="127.0.0.1", prevent_thread_lock=True, quiet=True)
    try:
        host.fire("app_started", demo, app)
        host.client = TestClient(app)
        with browser.page_at(url) as opened:
            add_our_files(opened)
            opened.panel = opened.locator("#fastnorm-panel")
            expect(opened.panel).to_contain_text("24 norms swapped, float32")
            yield opened
            assert browser.errors_of_ours(opened) == []
    finally:
        demo.close()


def add_our_files(page):
    page.add_style_tag(path=ROOT / "style.css")
    page.add_script_tag(path=ROOT / "javascript/fastnorm.js")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_it_follows_the_toggle_and_the_model(host, page):
    expect(page.panel.locator("h3")).to_have_text("On")
    page.get_by_label("Use FastNorm").uncheck()
    press(page, "Apply settings")
    expect(page.panel.locator("h3")).to_have_text("Off")
    expect(page.panel).not_to_contain_text("24 norms")
    host.flags.no_half = True
    host.load_model(name="other.safetensors")
    expect(page.panel).to_contain_text("other.safetensors")
    expect(page.panel.locator(".fastnorm-advice:visible")).to_contain_text("replace --no-half")


def test_it_shows_the_fast_paths_and_the_last_decode(host, page):
    host.options["fastnorm_low_memory"] = "on"
    host.generate(torch.randn(1, 4, 16, 8))
    expect(page.panel).to_contain_text(re.compile(r"16 \u00d7 32, in (1 strip|\d+ strips), float32, in about"))
    page.panel.get_by_text("Fast paths: all in use").click()
    expect(page.panel.get_by_text("UNet block: 8 of 8")).to_be_visible()
    host.vae.forward = lambda z: z
    expect(page.panel.get_by_text("VAE decoder: 0 of 1; another extension has hooked")).to_be_visible()

    state = host.panel()
    state["status"] |= {"attention": "sdp", "half_mode": True, "half_mode_flag": "--force-fp16"}
    state["status"]["last_decode"] = {"why_not": "it was stopped", "stopped": True}
    state["status"]["last_upscale"] = {"architecture": "ESRGAN", "why_not": None, "wraps": False, "stopped": True}
    page.route("**/panel/state", lambda route: route.fulfill(json=state))
    expect(page.panel.locator("dd")).to_contain_text(["on, by the flag --force-fp16", "stopped", "ESRGAN, stopped"])
    expect(page.panel).not_to_contain_text("not by FastNorm")
    for term in ("norms", "channels-last", "sdp"):
        expect(link := page.panel.get_by_role("link", name=term).first).to_have_attribute("title", re.compile(r"\w"))
    with page.expect_popup() as manual:
        link.click()
    expect(manual.value.locator("h2:target")).to_have_text("Attention")


def test_measuring_waits_then_draws_a_chart(host, page):
    page.get_by_label("Picture size to measure").select_option("128")
    with host.queue_lock:
        press(page, "Measure on this machine")
        expect(page.panel).to_contain_text("Waiting for the WebUI")
        expect(page.get_by_role("button", name="Measure")).to_be_disabled()
    expect(page.panel).to_contain_text("Measured on model.safetensors at 128")
    results = host.panel()["measurement"]["results"]
    expect(page.panel.locator(".fastnorm-verdict")).to_have_text(host.panel()["measurement"]["recommendation"])
    expect(page.panel.locator("caption")).to_have_text(["A shorter bar is better."] * 2)
    widths = page.panel.locator("td:nth-child(2) .fastnorm-bar").evaluate_all("bars => bars.map(b => b.offsetWidth)")
    tables = [[row["seconds"] for row in result["rows"]] for result in results]
    assert widths == pytest.approx([max(widths) * each / max(times) for times in tables for each in times], abs=2)
    assert (len(widths), max(widths) > 50) == (6, True)

    for width in (390, 600, 800):
        page.set_viewport_size({"width": width, "height": 800})
        edges = page.panel.locator(".fastnorm-figure").evaluate_all(
            "all => all.map(f => f.getBoundingClientRect().right)"
        )
        assert 0 < min(edges) <= max(edges) <= width


def test_applying_the_recommendation(host, page, monkeypatch):
    choice = importlib.import_module("lib_patch.webui.panel.choice")
    monkeypatch.setattr(choice, "recommend", lambda *_: choice.Recommendation("Off", choice.Settings(enabled=False)))
    page.get_by_label("Picture size to measure").select_option("128")
    press(page, "Measure on this machine")
    page.get_by_label("In the VAE too").uncheck()  # an edit that is not saved
    press(page, "Apply the recommendation")
    expect(page.panel.locator("h3")).to_have_text("Off")
    expect(page.get_by_label("Use FastNorm")).not_to_be_checked()
    expect(page.get_by_label("In the VAE too")).not_to_be_checked()
    expect(page.panel.locator(".fastnorm-verdict")).to_contain_text("Applied: turn “Use FastNorm” off.")
    assert host.shared.opts.save.called


def test_a_reload_a_failed_request_and_a_restart_during_a_measurement(host, page):
    page.route("**/panel/report", lambda route: route.abort())
    page.get_by_label("Picture size to measure").select_option("128")
    with host.queue_lock:
        press(page, "Measure on this machine")
        expect(page.panel).to_contain_text("Waiting for the WebUI")
        page.reload()
        add_our_files(page)
        expect(page.panel).to_contain_text("24 norms swapped")
        expect(page.get_by_label("Picture size to measure")).to_have_value("128")

        press(page, "Copy report")
        restarted = host.panel() | {"measurement": None}
        page.route("**/panel/state", lambda route: route.fulfill(json=restarted))
        expect(page.panel.locator("progress")).to_be_hidden()
        expect(page.panel).not_to_contain_text("Waiting")
        expect(page.panel.get_by_text("“Copy report” failed")).to_be_visible()
        host.client.delete("/fastnorm/panel/measurement")
    page.errors.clear()


def test_stop(host, page):
    pressed = threading.Event()
    host.vae.conv_in.register_forward_hook(lambda *_: pressed.wait() and None)
    press(page, "Measure on this machine")
    try:
        expect(page.panel.locator(".fastnorm-result")).to_have_count(1)
        assert 0 < page.panel.locator("progress").evaluate("bar => bar.value") < 1
        press(page, "Stop")
        expect(page.panel).to_contain_text("Stopping")
    finally:
        pressed.set()
    expect(page.panel).to_contain_text("Stopped")
    expect(page.panel.locator("progress")).to_be_hidden()
    expect(page.get_by_role("button", name="Measure")).to_be_enabled()


def test_names_and_errors_stay_text(host, page):
    def fail(*_):
        raise ValueError(MARKUP)

    host.load_model(name=MARKUP)
    host.unet.register_forward_pre_hook(fail)
    importlib.import_module("lib_patch.runtime.notices").post("planted", MARKUP)
    press(page, "Measure on this machine")
    for place in ("dd", ".fastnorm-advice:visible", ".fastnorm-message"):
        expect(page.panel.locator(place).first).to_contain_text(MARKUP)
    assert (page.panel.locator("img, b").count(), page.evaluate("window.injected")) == (0, None)


@pytest.mark.parametrize("secure", [True, False], ids=["localhost", "plain HTTP"])
def test_copy_report(page, secure):
    page.evaluate("window.clipboard = navigator.clipboard")
    if not secure:
        page.evaluate("Object.defineProperty(navigator, 'clipboard', {value: undefined}) && null")
    press(page, "Copy report")
    expect(page.get_by_label("Report")).to_be_visible()
    copied = browser.clipboard(page)
    assert copied == page.get_by_label("Report").input_value()
    assert "NVRTC" in copied


@pytest.mark.full
def test_both_themes_are_readable(page):
    backgrounds = set()
    for dark in (False, True):
        page.evaluate("dark => document.body.classList.toggle('dark', dark)", dark)
        backgrounds.add(page.panel.evaluate("panel => getComputedStyle(panel).backgroundColor"))
        assert all(browser.contrast(page.panel, name) > 7 for name in ("h3", "dd", "select"))
    assert len(backgrounds) == 2


def test_it_asks_nothing_out_of_sight_and_survives_a_lost_server(page):
    page.route("**/panel/state", lambda route: route.fulfill(body="the proxy's page"))
    expect(page.panel).to_contain_text("does not answer")
    page.unroute("**/panel/state")
    expect(page.panel.get_by_text("does not answer")).to_be_hidden()

    page.get_by_text("Elsewhere").last.click()
    expect(page.panel).to_be_hidden()
    page.evaluate("window.asked = 0; window.fetch = () => { asked += 1 }; null")
    page.wait_for_timeout(2000)
    assert page.evaluate("asked") == 0


@pytest.mark.full
def test_polling_backs_off_while_the_webui_restarts(page):
    page.clock.install()
    page.evaluate("window.asked = 0; window.fetch = async () => { asked += 1; throw new Error('down') }; null")
    expect(page.panel).to_contain_text("does not answer")
    for _ in range(60):
        page.clock.run_for(1000)
    assert 3 <= page.evaluate("asked") <= 7


@pytest.mark.full
def test_a_slow_report_shows_that_it_is_working(page):
    held = []
    page.route("**/panel/report", lambda route: held.append(route))
    press(page, "Copy report")
    expect(page.panel.get_by_text("Writing the report")).to_be_visible()
    held[0].fulfill(json="the report")
    expect(page.get_by_label("Report")).to_have_value("the report")
    expect(page.panel.get_by_text("Writing the report")).to_be_hidden()


@pytest.mark.full
def test_a_column_has_one_unit(host, page):
    rows = [{"name": "", "seconds": s, "peak_bytes": s * 1e9, "difference": 0} for s in (1.25, 0.8)]
    results = [{"title": "UNet step", "rows": rows[::-1]}, {"title": "VAE decode", "rows": rows}]
    state = host.panel() | {"measurement": {"phase": "stopped", "message": "Stopped", "results": results}}
    page.route("**/panel/state", lambda route: route.fulfill(json=state))
    figures = page.panel.locator("td:is(:nth-child(2), :nth-child(3)) .fastnorm-figure")
    expect(figures).to_have_text(
        ["800 ms, 1.25 it/s", "800 MB", "1250 ms, 0.800 it/s", "1250 MB", "1.25 s", "1.25 GB", "0.800 s", "0.800 GB"]
    )
