"""Drive the Chromium on PATH, or in CHROMIUM, through Playwright."""

import contextlib
import os
import shutil

import pytest

PROGRAM = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)


@contextlib.contextmanager
def page_at(url, **context):
    """The page's `errors` holds what its console reports, each with the file that it came from."""
    if not PROGRAM:
        assert not os.environ.get("FASTNORM_REQUIRE_CHROMIUM"), "there is no Chromium"
        pytest.skip("needs Chromium on PATH, or in CHROMIUM")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=PROGRAM) as chromium:
        options = {"viewport": {"width": 1280, "height": 1000}, "permissions": ["clipboard-read", "clipboard-write"]}
        page = chromium.new_context(**options | context).new_page()
        page.set_default_timeout(120_000)
        page.route(lambda address: not address.startswith(url), lambda route: route.abort())  # gradio's web fonts
        page.errors = []
        page.on("pageerror", lambda error: page.errors.append(error.stack))
        page.on("console", lambda line: line.type == "error" and page.errors.append(f"{line.text} {line.location}"))
        page.goto(url)
        yield page


def errors_of_ours(page):
    return [error for error in page.errors if "fastnorm" in error.lower()]


def clipboard(page):
    """Its text, once it has any."""
    for _ in range(600):
        if text := page.evaluate("(window.clipboard ?? navigator.clipboard).readText()"):
            return text
        page.wait_for_timeout(200)
    raise AssertionError("nothing was copied")


def contrast(panel, selector):
    """Between an element's text and the panel behind it, as WCAG defines it. In one call, as a redraw replaces it."""
    colours = panel.evaluate(
        "(p, selector) => [getComputedStyle(p.querySelector(selector)).color, getComputedStyle(p).backgroundColor]",
        selector,
    )

    def luminance(colour):
        channels = [float(part) / 255 for part in colour.partition("(")[2].rstrip(")").split(",")[:3]]
        linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
        return sum(share * c for share, c in zip((0.2126, 0.7152, 0.0722), linear, strict=True))

    darker, lighter = sorted(map(luminance, colours))
    return (lighter + 0.05) / (darker + 0.05)
