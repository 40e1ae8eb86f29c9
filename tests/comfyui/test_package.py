"""What ComfyUI, its page and its registry look for in the folder."""

import json
import re

import pytest

import lib_patch
from support import ROOT, fake_comfy, models


@pytest.fixture
def package(monkeypatch, tmp_path):
    with fake_comfy.installed(monkeypatch, tmp_path):
        yield models.imported(ROOT / "__init__.py", "fastnorm")


def test_the_registry_finds_the_version():
    file = re.search(r'\[tool.comfy.version\]\npath = "(.+)"', (ROOT / "pyproject.toml").read_text(encoding="utf-8"))[1]
    assert f'\n__version__ = "{lib_patch.__version__}"\n' in (ROOT / file).read_text(encoding="utf-8")


def test_each_node_has_a_line_and_help_on_each_input(package):
    web = ROOT / package.WEB_DIRECTORY
    for name, node in package.NODE_CLASS_MAPPINGS.items():
        page = (web / f"docs/{name}.md").read_text(encoding="utf-8")
        assert re.findall(r"^\| \*\*(\w+)", page, re.M) == [*node.INPUT_TYPES()["required"]]
        assert f'"{name}"' in (web / "fastnorm.js").read_text(encoding="utf-8")


def test_the_examples_have_a_picture_and_a_note_and_cover_the_nodes(package):
    used = set()
    for file in ROOT.glob("example_workflows/*.json"):
        kinds = {node["type"] for node in json.loads(file.read_bytes())["nodes"]}
        assert file.with_suffix(".jpg").exists()
        assert "MarkdownNote" in kinds
        used |= kinds
    assert used >= package.NODE_CLASS_MAPPINGS.keys()
