"""The manual's Python examples run as pasted, and its links lead somewhere."""

import re
import runpy

import pytest

from support import ROOT

PAGES = {
    page: page.read_text(encoding="utf-8") for page in (*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")))
}
EXAMPLES = [
    pytest.param(code, id=f"{page.name} {number}")
    for page, text in PAGES.items()
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", text, re.DOTALL), 1)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example(code, tmp_path):
    (file := tmp_path / "example.py").write_text(code, encoding="utf-8")
    runpy.run_path(str(file), run_name="__main__")


def anchors(text):
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"^#+ (.+)", text, re.M)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / file).resolve() if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(PAGES[target]), f"{file}#{anchor}"
