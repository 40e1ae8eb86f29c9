"""The package's layers import only from those beneath them."""

import ast
import importlib.util
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = ["notices", "layout", "operands", "fir", "timing", "peak", "cuda", "cpu", "ops", "pictures", "patching"]
LAYERS += ["machine", "diagnosis", "webui", "cli"]
FILES = [file.relative_to(ROOT) for file in sorted(ROOT.glob("lib_patch/**/*.py"))]


def imports(file):
    for node in ast.walk(ast.parse((ROOT / file).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), ".".join(file.parent.parts))
            yield from ([*source.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("file", [file for file in FILES if not file.parts[1].startswith("__")], ids=str)
def test_imports(file):
    layer = file.parts[1].removesuffix(".py")
    for package, *inside in imports(file):
        assert package not in ("ldm", "sgm"), "these are used only if the host has imported them"
        assert package != "modules" or layer == "webui"
        assert package != "lib_patch" or LAYERS.index(inside[0]) <= LAYERS.index(layer)


def test_scripts_is_not_a_package():
    assert not (ROOT / "scripts/__init__.py").exists(), "it would hide every other extension's scripts"
