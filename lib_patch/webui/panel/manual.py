"""Serve the manual that was installed with the extension, for the panel's links."""

import itertools
import re
from pathlib import Path

from fastapi import HTTPException
from fastapi.responses import FileResponse, HTMLResponse, Response

_ROOT = Path(__file__).parents[3]
_FILES = ("*.md", "docs/*.md", "docs/*.png")
_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><title>FastNorm</title>
<meta name="viewport" content="width=device-width"><meta name="color-scheme" content="light dark">
<style>
body { max-width: 56em; margin: 2em auto; padding: 0 1em; font: 16px/1.5 system-ui, sans-serif; }
table { border-collapse: collapse; }
th, td { padding: 0.3em 0.7em; border: 1px solid #8886; text-align: left; vertical-align: top; }
pre { overflow: auto; }
img { max-width: 100%; }
</style>
"""


def page(name: str) -> Response:
    """Return a page or a picture of the manual, given its path from the extension's folder."""
    files = {file.relative_to(_ROOT).as_posix(): file for pattern in _FILES for file in _ROOT.glob(pattern)}
    if name not in files:
        raise HTTPException(404, "the manual has no such page")
    if name.endswith(".png"):
        return FileResponse(files[name])
    return HTMLResponse(_HEAD + _as_html(files[name].read_text(encoding="utf-8")))


def _as_html(text: str) -> str:
    """Render a page of the manual as HTML.

    Each heading gets the anchor that GitHub would give it, since the pages link to those.
    """
    try:
        from markdown_it import MarkdownIt
    except ImportError:
        raise HTTPException(501, "install markdown-it-py, or read the manual in the extension's folder docs") from None
    markdown = MarkdownIt().enable("table")
    tokens = markdown.parse(text)
    for opening, title in itertools.pairwise(tokens):
        if opening.type == "heading_open":
            opening.attrSet("id", re.sub(r"[^\w -]", "", title.content).lower().replace(" ", "-"))
    return markdown.renderer.render(tokens, markdown.options, {})
